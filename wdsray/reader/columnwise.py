"""Runs the content steps once for a whole batch, where all they do is parse and rearrange.

For small samples, the steps' own Python costs far more than the parsing. So one stand-in goes
through them, whose values stand for whole columns. This changes no result and reports no error:
a batch that is in any way uneven is left to `apply`, sample by sample.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from wdsray.common.field_names import PLACE
from wdsray.media.decoder import FieldDecoder
from wdsray.media.values import kind_of, label, text
from wdsray.reader.collate import Columns
from wdsray.reader.context import Channels, Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.steps import AddColumns, ContentStep, Rename, Select, ToTuple

_PARSED = {"text", "label", "json", "msgpack", "npy", None}  # None of them draws or adds a field.
_SPECIAL = {type(None), bytes, Channels}  # Steps treat a value of these types in its own way.
_OF_LINES = {str, int, float, bool, list, dict}


class _Uneven(Exception):
    """The steps might not treat all samples alike."""


@dataclass(frozen=True)
class _Column:
    """Values that no step looks into."""

    values: list[Any]


def _checked(values: list[Any]) -> _Column:
    if not _SPECIAL.isdisjoint(map(type, values)):
        raise _Uneven
    return _Column(values)


def is_plain(steps: Sequence[ContentStep]) -> bool:
    rearranging = (Select, Rename, ToTuple, AddColumns)
    return all(
        type(s) in rearranging or (type(s) is Decode and not s.decoder.codecs) for s in steps
    )


def apply_to_all(
    steps: Sequence[ContentStep],
    fields: Mapping[str, list[Any]],
    joined: Mapping[str, list[Any]],
) -> Columns | None:
    """What `apply` would make of each sample, or None. The steps must be `is_plain`."""
    stored: dict[bytes, list[bytes]] = {}  # The stand-in's bytes name these columns.
    stand_in: Any = {}
    try:
        for name, values in fields.items():
            if name in PLACE:
                stand_in[name] = _Column(values)
            elif (kinds := set(map(type, values))) == {bytes}:
                stand_in[name] = token = name.encode()
                stored[token] = values
            elif kinds == {type(None)}:
                stand_in[name] = None
            elif kinds <= _OF_LINES:
                stand_in[name] = _Column(values)
            else:
                return None
        context = Context(0, {name: _checked(values) for name, values in joined.items()}, {})
        for step in steps:
            if isinstance(step, Decode):
                context.transformed = _decoded(step, stand_in, context, stored)
            stand_in = step(stand_in, context)
    except Exception:
        return None

    def column(value: Any) -> list[Any]:
        if value is None:
            return [None] * len(fields["__key__"])
        return list(stored[value] if type(value) is bytes else value.values)

    return Columns(type(stand_in), {name: column(value) for name, value in _items(stand_in)})


def _items(stand_in: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(stand_in) if type(stand_in) is tuple else stand_in.items()


def _decoded(
    step: Decode, stand_in: Any, context: Context, stored: Mapping[bytes, list[bytes]]
) -> dict[Any, _Column]:
    fields = [
        (name, context.stored_as.get(name) or str(name), token)
        for name, token in _items(stand_in)
        if type(token) is bytes
    ]
    for name, field, _ in fields:
        if kind_of(field) not in _PARSED or step.decoder.cropper_for(field, name):
            raise _Uneven
    return {
        name: _parsed(decode, stored[token])
        for name, field, token in fields
        if (decode := step.decoder.for_field(field, name))
    }


def _parsed(decode: FieldDecoder, files: list[bytes]) -> _Column:
    """Sound text and labels need no Python call for each."""
    if decode is text:
        return _Column(list(map(bytes.decode, files)))
    if decode is label and b"".join(files).isdigit():
        return _Column(list(map(int, files)))
    return _checked(list(map(decode, files, repeat(0))))
