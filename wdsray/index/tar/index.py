"""A shard's index: where each sample's bytes lie, and the file that stores it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any
from zlib import crc32

import numpy as np
import pyarrow as pa

from wdsray.errors import DataError, SampleError, ShardError
from wdsray.index.tar.grouping import group
from wdsray.index.tar.keys import KeyRule
from wdsray.index.tar.members import REPLACE, Pread, list_members
from wdsray.limits import Limits

FORMAT = 1
MEMBER = pa.struct(
    {"field": pa.string(), "offset": pa.int64(), "size": pa.int64(), "channel": pa.int32()}
)
SCHEMA = pa.schema({"key": pa.string(), "members": pa.list_(MEMBER)})
_ERRORS = {"shard": ShardError, "sample": SampleError}


@dataclasses.dataclass(frozen=True)
class ShardIndex:
    """The whole samples of one shard, and what was wrong with the rest.

    Attributes:
        rows: One row for each sample, in order of first appearance, with the columns of `SCHEMA`.
            Offsets are those of payloads in the unpacked tar.
        fields: For each field, the number of rows that have it.
        problems: A ShardError if the tar is damaged, then a SampleError for each withheld sample.
        digest: A hash of the rows and their header checksums. Moving or compressing the shard
            leaves it as it is.
        ignored: The number of files whose names give no key and field, such as `README`.
        facts: JSON values of the caller's, stored as they are.
    """

    rows: pa.RecordBatch
    fields: dict[str, int]
    problems: tuple[DataError, ...]
    digest: str
    ignored: int = 0
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    _rows_crc: int | None = dataclasses.field(default=None, init=False, repr=False, compare=False)

    def to_bytes(self) -> bytes:
        """The index as an Arrow IPC file. Equal indexes give equal bytes."""
        problems = [
            ["shard" if isinstance(error, ShardError) else "sample", *error.args]
            for error in self.problems
        ]
        summary = {"fields": self.fields, "problems": problems, "digest": self.digest}
        about = json.dumps({**summary, "ignored": self.ignored, "facts": self.facts}).encode()
        metadata = {
            "wdsray.format": str(FORMAT),
            "wdsray.about": about,
            "wdsray.about_crc": str(crc32(about)),
            "wdsray.rows_crc": str(_crc(self.rows)),
        }
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, SCHEMA.with_metadata(metadata)) as writer:
            writer.write_batch(self.rows)
        return sink.getvalue().to_pybytes()

    @classmethod
    def from_buffer(cls, buffer: bytes | memoryview | pa.Buffer) -> ShardIndex:
        """Open an index without copying or reading its rows; `validate` checks those.

        Raises ValueError if the file is damaged or has another version of the format.
        """
        try:
            reader = pa.ipc.open_file(pa.py_buffer(buffer))
            schema = reader.schema
            metadata = schema.metadata
            if (version := int(metadata[b"wdsray.format"])) != FORMAT:
                raise ValueError(f"it has format version {version}, and we read {FORMAT}")
            about = metadata[b"wdsray.about"]
            if crc32(about) != int(metadata[b"wdsray.about_crc"]) or not schema.equals(SCHEMA):
                raise ValueError("its description is damaged")
            rows = reader.get_batch(0).replace_schema_metadata()
            rows.validate()
            values = json.loads(about)
            problems = tuple(_ERRORS[kind](*args) for kind, *args in values.pop("problems"))
            index = cls(rows, problems=problems, **values)
            object.__setattr__(index, "_rows_crc", int(metadata[b"wdsray.rows_crc"]))
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"not a usable wdsray index: {error}") from error
        return index

    def validate(self) -> None:
        """Read every row, and raise ValueError if any is malformed or has changed since written."""
        try:
            self.rows.validate(full=True)
            members = self.rows["members"].flatten()
            _, offset, size, channel = parts = members.flatten()
            if any(array.null_count for array in (*self.rows.columns, *parts)):
                raise ValueError("it has missing values")
            if self._rows_crc not in (None, _crc(self.rows)):
                raise ValueError("its rows are damaged")
            for array, least in ((offset, 0), (size, 0), (channel, -1)):
                if (_numbers(array) < least).any():
                    raise ValueError("it has a negative offset, size or channel")
        except (pa.ArrowException, ValueError) as error:
            raise ValueError(f"not a usable wdsray index: {error}") from error


def scan(
    pread: Pread, size: int, *, rule: KeyRule, limits: Limits, damage: str | None = None
) -> ShardIndex:
    """Index a tar of `size` bytes. Bad data is never raised: it goes into `problems`.

    Args:
        pread: Gives up to `n` bytes of the unpacked tar for `(offset, n)`. Offsets only rise.
        damage: A fault that the decompressor found at the end of the data.
    """
    tar = list_members(pread, size, limits)
    if damage is not None:
        found = f"; the tar inside {tar.damage.problem}" if tar.damage else ""
        tar.damage = ShardError(damage + found, REPLACE)
    grouping = group(tar, rule, limits)

    served = grouping.served()
    position, sample = grouping.position[served], grouping.sample[served]
    field, channel = grouping.field[served], grouping.channel[served]
    starts = np.flatnonzero(np.diff(sample, prepend=-1))
    members = [
        _strings(grouping.fields, field),
        _array(np.fromiter(tar.offsets, np.int64)[position]),
        _array(np.fromiter(tar.sizes, np.int64)[position]),
        _array(channel),
    ]
    bounds = _array(np.append(starts, len(served)).astype(np.int32))
    lists = pa.ListArray.from_arrays(bounds, pa.StructArray.from_arrays(members, fields=MEMBER))
    rows = pa.RecordBatch.from_arrays(
        [_strings(grouping.keys, sample[starts]), lists], schema=SCHEMA
    )

    counts = np.bincount(field[channel <= 0], minlength=len(grouping.fields)).tolist()
    fields = {name: count for name, count in zip(grouping.fields, counts, strict=True) if count}
    digest = hashlib.sha256(np.frombuffer(b"".join(tar.checksums), "<u8")[position].tobytes())
    for piece in _content(rows):
        digest.update(piece)
    withheld = [error for _, error in sorted(grouping.withheld.items())]
    problems = (tar.damage, *withheld) if tar.damage else tuple(withheld)
    return ShardIndex(rows, fields, problems, digest.hexdigest(), grouping.ignored)


# pa.array and Array.to_numpy import pandas, which would cost every indexing worker half a second.
def _array(values: np.ndarray) -> pa.Array:
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def _numbers(array: pa.Array) -> np.ndarray:
    return np.from_dlpack(array)


def _strings(values: list[str], picks: np.ndarray) -> pa.Array:
    encoded = list(map(str.encode, values))
    bounds = pa.py_buffer(np.fromiter(map(len, [b"", *encoded]), np.int32).cumsum(dtype=np.int32))
    array = pa.StringArray.from_buffers(len(values), bounds, pa.py_buffer(b"".join(encoded)))
    return array.take(_array(picks))


def _content(rows: pa.RecordBatch) -> Iterator[bytes]:
    """The values in `rows`, as bytes that do not depend on how Arrow pads or slices them."""
    field, *numbers = rows["members"].flatten().flatten()
    yield np.diff(_numbers(rows["members"].offsets)).tobytes() if len(rows) else b""
    for strings in filter(len, (rows["key"], field)):
        _, offsets, data = strings.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(strings) + 1, strings.offset * 4)
        yield np.diff(bounds).tobytes()
        yield data[int(bounds[0]) : int(bounds[-1])].to_pybytes()
    for array in numbers:
        yield _numbers(array).tobytes()


def _crc(rows: pa.RecordBatch) -> int:
    return crc32(b"".join(_content(rows)))
