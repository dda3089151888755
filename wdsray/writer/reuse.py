"""Checks that finished shards are still what the job would write."""

from __future__ import annotations

import io
import tarfile
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from wdsray.common import recheck
from wdsray.common.arrays import Ints
from wdsray.errors import DataError, ShardError
from wdsray.media.decoder import Decoder
from wdsray.media.values import kind_of
from wdsray.writer.inputs import Stretch
from wdsray.writer.output import Output
from wdsray.writer.tar import END


def check(
    output: Output, records: Mapping[int, dict[str, Any]], at: Callable[[Ints], Stretch]
) -> None:
    """Make a few of the shards' samples again, and raise if they come out otherwise."""
    known = [(number, *one) for number in sorted(records) for one in records[number]["checks"]]
    samples = sum(record["samples"] for record in records.values())
    chosen = [known[place] for place in recheck.some_of(len(known), samples)]
    positions = [position for _, position, _, _ in chosen]
    kept = [_values(output.read(number, offset, size)) for number, _, offset, size in chosen]

    def compute() -> list[Any]:
        fresh = {}
        with closing(at(np.array(positions))) as stream:
            for account, data in filter(None, stream):
                unreadable = (error for _, error in account.errors if isinstance(error, ShardError))
                if error := account.fatal or next(unreadable, None):
                    raise error
                offset = 0
                for _, position, size in account.batch:
                    fresh[position] = _values(bytes(data[offset : offset + size]))
                    offset += size
        return [fresh.get(position, {}) for position in positions]

    if change := recheck.first_change(kept, compute):
        place, path = change
        key = kept[place].get("__key__")
        what = f"the sample {key!r}" if key else "a sample that was left out"
        where = f" in {path[0]!r}" if key and path and path[0] != "__key__" else ""
        raise output.conflict(
            [chosen[place][0]],
            f"but {what} now comes out otherwise{where}: something that your functions read, such "
            "as a file, has changed",
        )


def _values(entries: bytes) -> dict[str, Any]:
    """One sample's files. Those that may hold floats are decoded, so that rounding is no change."""
    values: dict[str, Any] = {}
    with tarfile.open(fileobj=io.BytesIO(entries + END), mode="r:") as tar:
        for member in tar:
            folder, slash, name = member.name.rpartition("/")
            stem, _, field = name.partition(".")
            values.setdefault("__key__", folder + slash + stem)
            value = entries[member.offset_data : member.offset_data + member.size]
            if kind_of(field) not in ("image", "audio", "video"):
                with suppress(DataError, ValueError):
                    value = decode(value, 0) if (decode := Decoder().for_field(field)) else value
            values[name if field in values else field] = value  # Channels share a field.
    return values
