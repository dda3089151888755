"""Samples as tar entries."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from wdsray.columns.indexed import ShardSource
from wdsray.errors import WdsrayError, wrap_error
from wdsray.reader.result import BatchResult
from wdsray.reader.steps import Context, Decode, Map
from wdsray.writer import tar
from wdsray.writer.fields import files

POSITION = "__position__"  # A joined value: the sample's place in the input.


class Entry(NamedTuple):
    """A sample's tar entries, and its place in the source."""

    key: str
    position: int
    data: bytes


def entry(
    sample: Any, position: int, stored_as: Mapping[Any, str], undot: bool = False, **options: Any
) -> Entry:
    if not isinstance(sample, Mapping):
        raise WdsrayError(
            f"write() needs dicts, whose names become the files' extensions, but got a "
            f"{type(sample).__name__}.\nFix: use select() in place of to_tuple(), and return "
            "dicts from map()"
        )
    key = sample.get("__key__")
    key = tar.check_key(tar.without_dots(key) if undot and isinstance(key, str) else key)
    try:
        return Entry(key, position, tar.entries(files(key, sample, stored_as, **options)))
    except Exception as error:
        wrapped = wrap_error(error, "encoding")
        raise wrapped.at(key=key) if hasattr(wrapped, "at") else wrapped from None


class Encoded(NamedTuple):
    """Some samples' entries.

    Attributes:
        account: Its batch has the key, the position and the size of each.
        data: The entries, joined: bytes, or something that gives them when it is sliced.
    """

    account: BatchResult
    data: Any

    @classmethod
    def of(cls, result: BatchResult) -> Encoded:
        """From a batch of `Entry`s."""
        entries = result.batch or []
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
