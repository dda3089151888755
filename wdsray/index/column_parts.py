"""Extracts one shard's part of a column, and stores it."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from zlib import crc32

import pyarrow as pa

from wdsray.common import arrow
from wdsray.common.field_names import counted
from wdsray.common.limits import Limits
from wdsray.errors import DataError, SampleError, ShardError, wrap_error
from wdsray.index.shard_index import ShardIndex
from wdsray.media import metadata
from wdsray.media.audio_video.lazy_bytes import Data, LazyBytes
from wdsray.media.values import kind_of

FORMAT = 3
_MAGIC = b"WDSC"  # It ends the file, after a CRC-32 of the Arrow file before that.
_TRAILER = 8
LONG_MEMBER = 4 << 20  # Of a longer recording, only the parts that hold its facts are read.
_SIZE, _COUNT = ("nbytes",), ("count",)

Reading = tuple[str, tuple[str, ...]]  # A field, and a path into its value.


@dataclass(frozen=True)
class ColumnPart:
    """A value for each row of a shard's index, and an error for each row that has a bad one."""

    values: pa.Array
    errors: dict[int, DataError]

    def to_bytes(self) -> bytes:
        errors = json.dumps({row: error.args for row, error in self.errors.items()})
        metadata = {"wdsray.format": str(FORMAT), "wdsray.errors": errors}
        rows = pa.record_batch([self.values], names=["value"], metadata=metadata)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write_batch(rows)
        content = sink.getvalue().to_pybytes()
        return content + _trailer(content)

    @classmethod
    def from_buffer(cls, buffer: bytes | pa.Buffer, *, checked: bool = False) -> ColumnPart:
        """Raises ValueError if the file is damaged or has another version of the format.

        Args:
            checked: Whether this file's checksum has been verified already.
        """
        try:
            file = pa.py_buffer(buffer)
            content, trailer = file[:-_TRAILER], file[-_TRAILER:].to_pybytes()
            if not checked and trailer != _trailer(content):
                raise ValueError("it is damaged")
            reader = pa.ipc.open_file(content)
            if int(reader.schema.metadata[b"wdsray.format"]) != FORMAT:
                raise ValueError("it has another format version")
            stored = json.loads(reader.schema.metadata[b"wdsray.errors"]).items()
            errors: dict[int, DataError] = {int(row): SampleError(*args) for row, args in stored}
            array = reader.get_batch(0)["value"]
            array.validate()
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise ValueError(f"not a usable column: {error}") from error
        return cls(array, errors)


def _trailer(content: bytes | pa.Buffer) -> bytes:
    return crc32(content).to_bytes(4, "little") + _MAGIC


def readings(column: str, fields: Collection[str]) -> list[Reading]:
    """The ways to read a column's name as one of `fields` and a path into it, best first."""
    if pattern := counted(column):
        return [(field, _COUNT) for field in fields if pattern.matches(field)]
    found = []
    for alternative in column.split(";"):
        parts = alternative.strip().split(".")
        for end in range(len(parts), 0, -1):
            name = ".".join(parts[:end])  # The keys of JSON Lines keep their capitals.
            if (field := name if name in fields else name.lower()) in fields:
                found.append((field, tuple(parts[end:])))
    return found


def needs_payloads(columns: Sequence[str], fields: Collection[str]) -> bool:
    """Whether the index alone cannot give the columns."""
    stored = (column for column in columns if not counted(column))
    return any(path != _SIZE for column in stored for _, path in readings(column, fields))


def extract(
    index: ShardIndex, columns: Sequence[str], pread: Callable[[int, int], bytes], limits: Limits
) -> list[ColumnPart]:
    """The columns of one shard. Members are read in the order they lie, each once."""
    lists = index.rows["members"]
    bounds = lists.offsets.to_pylist()
    fields, offsets, sizes, _ = (array.to_pylist() for array in lists.values.flatten())
    if index.facts.get("lines"):
        records = (json.loads(pread(offsets[first], sizes[first])) for first in bounds[:-1])
        rows = [[metadata.of_record(record, column) for column in columns] for record in records]
        return [ColumnPart(_compact([row[n] for row in rows]), {}) for n in range(len(columns))]
    found: list[list[Any]] = [[None] * len(lists) for _ in columns]
    ranks: dict[tuple[int, int], int] = {}

    def offer(number: int, row: int, rank: int, value: Any) -> None:
        """Of a column's `;` alternatives, the first that has a value wins."""
        if value is not None and rank <= ranks.get((number, row), rank):
            found[number][row], ranks[number, row] = value, rank

    wanted = []
    for number, column in enumerate(columns):
        if counted(column):
            names = {field for field, _ in readings(column, index.fields)}
            found[number] = [len(names.intersection(fields[a:b])) for a, b in pairwise(bounds)]
            continue
        for rank, alternative in enumerate(column.split(";")):
            options = readings(alternative, index.fields)
            for row in range(len(lists)):
                own = fields[bounds[row] : bounds[row + 1]]
                for field, path in options:
                    if field in own:
                        member = bounds[row] + own.index(field)
                        if path == _SIZE:
                            offer(number, row, rank, sum(sizes[member : member + own.count(field)]))
                        else:
                            wanted.append((offsets[member], member, number, row, rank, path))
                        break

    errors: list[dict[int, DataError]] = [{} for _ in columns]
    last = -1
    data: Any = b""
    for offset, member, number, row, rank, path in sorted(wanted):
        if member != last:
            last, data = member, _payload(fields[member], offset, sizes[member], pread)
        try:
            offer(number, row, rank, metadata.extract(fields[member], data, path, limits))
        except ShardError:  # Reading more of a long member failed.
            raise
        except Exception as raised:
            if not isinstance(
                error := wrap_error(raised, "reading a column", fields[member]), DataError
            ):
                raise error from None
            errors[number][row] = error.at(key=index.rows["key"][row].as_py())
    return [ColumnPart(_compact(v), e) for v, e in zip(found, errors, strict=True)]


def is_audio(field: str) -> bool:
    """Whether it is a recording, whose facts are found without reading it through."""
    return kind_of(field) == "audio" and not field.endswith(".gz")


def _payload(field: str, offset: int, size: int, pread: Callable[[int, int], bytes]) -> Data:
    if size > LONG_MEMBER and is_audio(field):
        return LazyBytes(size, lambda start, stop: pread(offset + start, stop - start))
    return pread(offset, size)


def _compact(found: list[Any]) -> pa.Array:
    """Text as codes, which are far smaller and quicker to gather and to group."""
    array = arrow.from_python(found)
    return array.dictionary_encode() if pa.types.is_large_string(array.type) else array
