"""Runs the content steps once for a whole batch, where all they do is parse and rearrange.

For small samples, the steps' own Python costs far more than the parsing. So one stand-in goes
through them, whose values stand for whole columns. This changes no result and reports no error:
a batch that is in any way uneven is left to `apply`, sample by sample.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from wdsray.codecs.values import kind_of
from wdsray.transforms.fields import PLACE
from wdsray.transforms.steps import (
    AddColumns,
    Channels,
    ContentStep,
    Context,
    Decode,
    Rename,
    Select,
    ToTuple,
)

_PARSED = {"text", "label", "json", "msgpack", "npy", None}  # None of them draws or adds a field.
_SPECIAL = {type(None), bytes, Channels}  # Steps treat a value of these types in its own way.


class _Uneven(Exception):
    """The steps might not treat all samples alike."""


@dataclass(frozen=True)
class _Column:
    """Values that no step looks into."""

    values: Sequence[Any]

    def __post_init__(self) -> None:
        if not _SPECIAL.isdisjoint(map(type, self.values)):
            raise _Uneven


def is_plain(steps: Sequence[ContentStep]) -> bool:
    rearranging = (Select, Rename, ToTuple, AddColumns)
    return all(
        type(s) in rearranging or (type(s) is Decode and not s.decoder.codecs) for s in steps
    )


def apply_to_all(
    steps: Sequence[ContentStep], samples: list[Any], joined: Mapping[str, Sequence[Any]]
) -> list[Any] | None:
    """What `apply` would make of each sample, or None. The steps must be `is_plain`."""
    try:
        [names] = set(map(tuple, samples))
        stored: dict[bytes, Sequence[bytes]] = {}  # The stand-in's bytes name these columns.
        stand_in: Any = {}
        for name, values in zip(names, zip(*map(dict.values, samples), strict=True), strict=True):
            if name in PLACE:
                stand_in[name] = _Column(values)
            elif (kinds := set(map(type, values))) == {bytes}:
                stand_in[name] = token = name.encode()
                stored[token] = values
            elif kinds == {type(None)}:
                stand_in[name] = None
            else:
                return None
        context = Context(0, {name: _Column(values) for name, values in joined.items()}, {})
        for step in steps:
            if isinstance(step, Decode):
                context.transformed = _decoded(step, stand_in, context, stored)
            stand_in = step(stand_in, context)
    except Exception:
        return None

    def column(value: Any) -> Sequence[Any]:
        if value is None:
            return [None] * len(samples)
        return stored[value] if type(value) is bytes else value.values

    if type(stand_in) is tuple:
        return list(zip(*map(column, stand_in), strict=True))
    rows = zip(*map(column, stand_in.values()), strict=True)
    return list(map(dict, map(zip, repeat(stand_in), rows)))


def _decoded(
    step: Decode, stand_in: Any, context: Context, stored: Mapping[bytes, Sequence[bytes]]
) -> dict[Any, _Column]:
    items = enumerate(stand_in) if type(stand_in) is tuple else stand_in.items()
    fields = [(n, context.stored_as.get(n) or str(n), v) for n, v in items if type(v) is bytes]
    if any(kind_of(field) not in _PARSED for _, field, _ in fields):
        raise _Uneven
    return {
        name: _Column(list(map(decode, stored[token], repeat(0))))
        for name, field, token in fields
        if (decode := step.decoder.for_field(field, name))
    }
