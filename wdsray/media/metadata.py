"""Column values: a small field, a path into one, or a fact from a payload's header."""

from __future__ import annotations

from typing import Any

from wdsray.common.field_names import FieldName, counted
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, WdsrayError, examples
from wdsray.media import array_files, values
from wdsray.media.audio_video import audio, sound_track, video
from wdsray.media.audio_video.demuxing import NoPicture, NoSound
from wdsray.media.imaging import images

_FACTS = {
    "image": ("width", "height", "channels"),
    "audio": ("duration", "frames", "channels", "rate"),
    "video": (*video.Header._fields, "channels", "rate"),
    "npy": ("length", "height", "width"),
}
_ABSENT = object()


def extract(field: str, data: bytes, path: tuple[str, ...], limits: Limits) -> Any:
    """The value of the column `field` + `path` for one sample. No large payload is decoded.

    A path that a JSON or MessagePack value lacks gives None. A fact that the field's type does
    not have raises `WdsrayError`, since no sample could supply it.
    """
    name = field.lower()
    while name.endswith(".gz"):
        name, data = name[:-3], values.gunzip(data, limits)
    kind = values.KINDS.get(name.rpartition(".")[2], "")
    if kind in ("json", "msgpack"):
        parse = values.from_json if kind == "json" else values.from_msgpack
        found = _follow(parse(data, limits), path)
        return None if found is _ABSENT else found
    if not path and kind in ("text", "label"):
        try:
            return values.text(data) if kind == "text" else values.label(data)
        except SampleError as error:  # Its advice is a codec, which columns do not use.
            fix = "mend the file, or put the values in a table and join() that"
            raise SampleError(error.problem, fix) from None
    facts = _FACTS.get(kind, ())
    if len(path) == 1 and path[0] in facts:
        if kind == "video":
            return _video_fact(path[0], data, limits)
        if kind == "npy" and path[0] != "length":
            sides = array_files.image_shape(array_files.npy_header(data)[0])
            return sides[facts.index(path[0]) - 1] if len(sides) == 2 else None
        return _header(kind, data)[facts.index(path[0])]
    known = examples(f"{field}.{fact}" for fact in (*facts, "nbytes"))
    if not path:
        raise SampleError(f"{field!r} has no small value to use as a column", f"use one of {known}")
    raise WdsrayError(f"There is no column {'.'.join((field, *path))!r}. Use one of {known}.")


def of_record(record: dict[str, Any], column: str) -> Any:
    """A column's value for a line of JSON: a path into it, or the size of what is there."""
    if pattern := counted(column):
        return sum(map(pattern.matches, record))
    for name in FieldName(column).spellings:
        *parent, fact = path = tuple(name.split("."))
        if (found := _follow(record, path)) is not _ABSENT and found is not None:
            return found
        whole = _follow(record, tuple(parent))
        if fact == "length" and isinstance(whole, str | list):
            return len(whole)
        if fact == "nbytes" and isinstance(whole, str):
            return len(whole.encode(errors="replace"))
    return None


def is_column(field: str, path: tuple[str, ...]) -> bool:
    """Whether this is a path into a JSON or MessagePack field, or a fact from a field's header."""
    kind = values.kind_of(field) or ""
    return kind in ("json", "msgpack") or (len(path) == 1 and path[0] in _FACTS.get(kind, ()))


def _header(kind: str, data: bytes) -> tuple[Any, ...]:
    """The kind's facts, in the order of `_FACTS`."""
    if kind == "image":
        return images.header(data)
    if kind == "audio":
        frames, channels, rate = audio.header(data)
        return frames / rate, frames, channels, rate
    shape = array_files.npy_header(data)[0]
    if not shape:
        raise SampleError("the array is a single number, with no length", "save it with an axis")
    return shape


def _video_fact(fact: str, data: bytes, limits: Limits) -> Any:
    """`channels` and `rate` are the sound's. A file with only sound has a recording's facts."""
    if fact in video.Header._fields:
        try:
            return getattr(video.header(data, limits), fact)
        except NoPicture:
            return dict(zip(_FACTS["audio"], _header("audio", data), strict=True)).get(fact)
    try:
        with sound_track.recording(data) as sound:
            return getattr(sound, fact)
    except NoSound:
        return 0 if fact == "channels" else None


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    """Keys may contain dots. Where both readings exist, the nested one wins."""
    if not path:
        return value
    if isinstance(value, list):
        index = _integer(path[0])
        inside = index is not None and -len(value) <= index < len(value)
        return _follow(value[index], path[1:]) if index is not None and inside else _ABSENT
    if isinstance(value, dict):
        for end in range(1, len(path) + 1):
            name = ".".join(path[:end])
            key = name if name in value or _integer(name) is None else _integer(name)
            if key in value and (found := _follow(value[key], path[end:])) is not _ABSENT:
                return found
    return _ABSENT


def _integer(text: str) -> int | None:
    return int(text) if text.removeprefix("-").isdecimal() else None
