"""What a write's tasks make of samples: tar entries, in blocks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
from ray import cloudpickle

from wdsray.errors import WdsrayError, wrap_error
from wdsray.reader.read import BatchResult
from wdsray.writer import tar
from wdsray.writer.fields import files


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


def block(outcome: BatchResult) -> pa.Table:
    """One row: the entries joined, and apart from them an account that has only their sizes."""
    made = outcome.batch or []
    account = replace(outcome, batch=[(key, position, len(data)) for key, position, data in made])
    cells = {"account": cloudpickle.dumps(account), "tar": b"".join(one.data for one in made)}
    return pa.table({name: pa.array([cell], pa.large_binary()) for name, cell in cells.items()})


def attempt(entries: Iterable[Entry]) -> pa.Table:
    """A block of the entries. An error goes as a value, to arrive without Ray's frames."""
    try:
        return block(BatchResult(list(entries)))
    except Exception as error:
        return block(BatchResult(fatal=wrap_error(error, "reading a sample", skippable=False)))
