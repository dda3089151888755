"""Encodes samples: names a file for each field, and joins the files as tar entries."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID

from wdsray.columns.indexed import ShardSource
from wdsray.common.arrays import is_tensor
from wdsray.common.field_names import PLACE
from wdsray.errors import DataError, WdsrayError, wrap_error
from wdsray.media.encoder import encode, needs_other_extension
from wdsray.media.values import kind_of
from wdsray.reader.context import Channels, Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.result import BatchResult
from wdsray.reader.steps import Map
from wdsray.storage.urls import LINES_SUFFIX
from wdsray.writer import tar

POSITION = "__position__"  # A joined value: the sample's place in the input.

_BYTES = bytes | bytearray | memoryview
_NOT_IN_NAMES = re.compile(r"[/\x00-\x1f\x7f]")


class NamedChannels(Channels):
    """Channels whose files keep their own endings of the key, such as `_w1`."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        super().__init__(files.values())
        self.endings = list(files)


class Entry(NamedTuple):
    """A sample's tar entries, and its place in the source."""

    key: str
    position: int
    data: bytes


def entry(
    sample: Any, position: int, stored_as: Mapping[Any, str], undot: bool = False, **options: Any
) -> Entry:
    """Encode one sample. `undot` replaces the dots in its key, and `options` go to `_files`."""
    if not isinstance(sample, Mapping):
        raise WdsrayError(
            f"write() needs dicts, whose names become the files' extensions, but got a "
            f"{type(sample).__name__}.\nFix: use select() in place of to_tuple(), and return "
            "dicts from map()"
        )
    key = sample.get("__key__")
    key = tar.check_key(tar.without_dots(key) if undot and isinstance(key, str) else key)
    try:
        return Entry(key, position, tar.entries(_files(key, sample, stored_as, **options)))
    except Exception as error:
        wrapped = wrap_error(error, "encoding")
        raise wrapped.at(key=key) if hasattr(wrapped, "at") else wrapped from None


class Encoded(NamedTuple):
    """Some samples' entries.

    Attributes:
        account: The errors, and as its batch each sample's key, position and size in bytes.
            A bad sample is listed with a size of 0.
        data: The entries, joined: bytes, or something that gives them when it is sliced.
    """

    account: BatchResult
    data: Any

    @classmethod
    def of(cls, result: BatchResult, skipped: Iterable[int] = ()) -> Encoded:
        """From a batch of `Entry`s, and the positions of the bad samples."""
        bad = (Entry("", position, b"") for position in skipped)
        entries = sorted([*bad, *(result.batch or ())], key=attrgetter("position"))
        sizes = [(key, position, len(data)) for key, position, data in entries]
        return cls(replace(result, batch=sizes), b"".join(one.data for one in entries))


class _Encode(Map):
    def __call__(self, sample: Any, context: Context) -> Entry:
        encode: Any = self.function
        return encode(sample, context.joined[POSITION], context.stored_as)


def with_encoding(leaf: ShardSource, undot: bool) -> ShardSource:
    """The leaf with `entry` as its last content step, whose errors then follow `on_error`."""
    recipe = leaf.recipe
    verbatim = not any(type(step) in (Decode, Map) for step in recipe.steps)
    step = _Encode(partial(entry, undot=undot, columns=recipe.joined, verbatim=verbatim))
    return replace(leaf, recipe=replace(recipe, steps=(*recipe.steps, step), collate=None))


def _files(
    key: str,
    sample: Mapping[Any, Any],
    stored_as: Mapping[Any, str],
    columns: Collection[str] = (),
    verbatim: bool = False,
) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key, field and payload.

    Args:
        stored_as: The former names of renamed fields.
        columns: Fields that came from a table, where "id" or "class" is a name and not a type.
            So it is for the texts in a line of JSON.
        verbatim: Whether all bytes are as they were stored, and so need no compressing.
    """
    named, is_line = {}, LINES_SUFFIX.search(str(sample.get("__url__")))
    sample, stored_as = _without_lists(sample, stored_as)
    for name, value in sample.items():
        if value is None or name in PLACE:
            continue
        field, was = str(name), stored_as.get(name, "")
        is_text = is_line and type(value) is str and kind_of(field) not in ("text", "json")
        if is_column := is_text or name in columns:
            field, value = _NOT_IN_NAMES.sub("_", field), _cell(value)
        rate = sample.get(f"{name}.rate")
        is_typed = _has_type(field) and not needs_other_extension(field, value, rate)
        if not (_is_label_or_text(field, value) if is_column else is_typed):
            field += _extension(value, was, rate)
        elif was and isinstance(value, _BYTES | Channels):
            field = _typed_like(was, field)
        named[name] = field, value
    in_audio = {f"{name}.rate" for name, (field, _) in named.items() if kind_of(field) == "audio"}
    for name, (field, value) in named.items():
        if name in in_audio and not isinstance(value, _BYTES):
            continue
        if isinstance(value, Channels):
            numbered = (f"_c{n}" for n in range(len(value)))
            endings = value.endings if isinstance(value, NamedChannels) else numbered
            yield from ((key + end, field, data) for end, data in zip(endings, value, strict=True))
        elif verbatim and type(value) is bytes:
            yield key, field, value
        else:
            try:
                yield (
                    key,
                    field,
                    encode(field, _widened(field, value), rate=sample.get(f"{name}.rate")),
                )
            except DataError as error:
                raise error.at(field=str(name)) from None


def _without_lists(
    sample: Mapping[Any, Any], stored_as: Mapping[Any, str]
) -> tuple[Mapping[Any, Any], Mapping[Any, str]]:
    """With a field for each item of a list of files: `images` becomes `images.0` and so on."""
    patterns = {name: was for name, was in stored_as.items() if "*" in was}
    if not (lists := [name for name in patterns if isinstance(sample.get(name), list)]):
        return sample, stored_as
    fields, types = dict(sample), dict(stored_as)
    for name in lists:
        items, rates = fields.pop(name), fields.pop(f"{name}.rate", None) or repeat(None)
        stored = chain(getattr(items, "fields", ()), repeat(patterns[name].partition(";")[0]))
        for number, (item, rate, was) in enumerate(zip(items, rates, stored, strict=False)):
            own = str(number) if "*" in name else f"{name}.{number}"
            fields |= {own: item, f"{own}.rate": rate}
            types[own] = ".".join(was.split(".")[-2 if was.endswith(".gz") else -1 :])
    return fields, types


def _widened(field: str, value: Any) -> Any:
    """A bfloat16 or float8 tensor as float32, which holds it exactly, if the format needs that."""
    if kind_of(field) in ("pth", "safetensors", "pickle"):
        return value
    if kind_of(field) == "npz" and isinstance(value, Mapping):
        return {name: _widened(field, inner) for name, inner in value.items()}
    is_narrow = is_tensor(value) and str(value.dtype).startswith(("torch.bfloat", "torch.float8"))
    return value.float() if is_narrow else value


def _has_type(field: str) -> bool:
    return bool(kind_of(field)) or field.lower().rpartition(".")[2] == "gz"


def _is_label_or_text(column: str, value: Any) -> bool:
    if column.lower() == "cls":
        return value.isdecimal() if isinstance(value, str) else not isinstance(value, float)
    return column.lower() == "txt" and isinstance(value, str | _BYTES)


def _cell(value: Any) -> Any:
    """A table's value, with text for what JSON lacks."""
    if isinstance(value, dict):
        return {name: _cell(inner) for name, inner in value.items()}
    if type(value) in (list, tuple):
        return list(map(_cell, value))
    return str(value) if isinstance(value, date | time | timedelta | Decimal | UUID) else value


def _typed_like(was: str, field: str) -> str:
    """The field's name, with the extension that bytes once stored as `was` need to read back."""
    name, old = field.lower().removesuffix(".gz"), was.lower().removesuffix(".gz")
    if kind_of(old) not in (None, kind_of(name)):
        name = name[: name.rfind(".") + 1] + old.rpartition(".")[2]
    return name + was[len(old) :]


def _extension(value: Any, was: str, rate: Any) -> str:
    """An extension under which the value reads back."""
    if isinstance(value, _BYTES | Channels):
        return f".{was}" if _has_type(was) else ""
    if isinstance(value, str):
        return ".txt"
    if rate is not None:
        return ".wav"
    if type(value).__module__.startswith("PIL."):
        return ".png"
    return ".npy" if getattr(value, "ndim", 0) else ".json"
