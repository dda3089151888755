"""JSON Lines files as shards: a line is a sample, and its object's keys are the fields.

A row of the index has a member for each key. The first holds the line's byte range and the others
are empty, so the line is fetched once, and all else treats the row as it does a tar's.
"""

from __future__ import annotations

import codecs
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from wdsray.common.field_names import own_fields
from wdsray.common.hashing import digest
from wdsray.common.limits import Limits
from wdsray.errors import DataError, SampleError, ShardError
from wdsray.index.shard_index import ShardIndex, index_rows, strings
from wdsray.index.tar.members import REPLACE
from wdsray.media.values import from_json
from wdsray.storage.shard_reader import ShardReader

_MEND = "mend or remove it: each line must be one JSON object, in UTF-8"
_READ_BYTES = 1 << 20
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_BLANK = b" \t\r\n\0\xef\xbb\xbf\xff\xfe"  # White space and byte-order marks, in either encoding.


def scan_lines(reader: ShardReader, stem: str, limits: Limits) -> ShardIndex:
    """Index a file of lines. A line without a `__key__` is keyed `STEM-TAG/NUMBER`.

    The tag is a hash of the first object. It tells en/train.jsonl from de/train.jsonl, as their
    folders would, but stays the same when they are moved.
    """
    keys, names = list[str](), list[str]()
    starts, offsets, sizes = list[int](), list[int](), list[int]()
    problems: list[DataError] = [ShardError(reader.damage, REPLACE)] if reader.damage else []
    content = hashlib.sha256()
    for number, offset, line in _lines(reader):
        try:
            record = _record(line, limits)
        except SampleError as error:
            if not (keys or problems) and _opens_document(line):
                problems.append(_not_lines())
                break
            if not (reader.damage and offset + len(line) == reader.size):  # That one is only cut.
                problem = f"line {number}: {error.problem}"
                problems.append(SampleError(problem, _MEND, key=f"{stem}/{number}"))
            continue
        if not keys:
            stem = f"{stem}-{digest(json.dumps(record), 4)}"
        key, fields = record.get("__key__"), own_fields(record)
        keys.append(f"{stem}/{number}" if key in (None, "") else str(key))
        starts.append(len(names))
        names += fields
        offsets += [offset] + [offset + len(line)] * (len(fields) - 1)
        sizes += [len(line)] + [0] * (len(fields) - 1)
        content.update(keys[-1].encode() + line)
    counts = dict(Counter(names))
    codes = {name: code for code, name in enumerate(counts)}
    rows = index_rows(
        strings(keys, np.arange(len(keys))),
        np.array(starts, np.int64),
        strings(list(counts), np.array([codes[name] for name in names], np.int64)),
        *(np.array(numbers, np.int64) for numbers in (offsets, sizes)),
        np.full(len(names), -1, np.int32),
    )
    return ShardIndex(rows, counts, tuple(problems), content.hexdigest(), facts={"lines": True})


def _opens_document(line: bytes) -> bool:
    """Whether a first line is that of an array, or of an object that is spread over lines."""
    text = line.strip(_BLANK)
    return text.startswith(b"[") or text == b"{"


def _not_lines() -> ShardError:
    fix = "save one object on each line, as pandas does with to_json(orient='records', lines=True)"
    return ShardError("is one JSON document, and not JSON Lines", fix)


def _record(line: bytes, limits: Limits) -> dict[str, Any]:
    limits.check("member_bytes", len(line), "its size")
    record = from_json(line, limits)
    if type(record) is not dict:
        raise SampleError(f"it holds a {type(record).__name__}, and not an object", None)
    key, fields = record.get("__key__"), own_fields(record)
    if not fields or type(key) not in (str, int, type(None)):
        raise SampleError("its __key__ is no text" if fields else "it has no fields", None)
    try:
        f"{key}{''.join(fields)}".encode()
    except UnicodeEncodeError:
        raise SampleError("a name in it is not valid Unicode", None) from None
    return record


def _lines(reader: ShardReader) -> Iterator[tuple[int, int, bytes]]:
    """The number, offset and bytes of each line that is not blank."""
    # Latin-1 maps bytes to characters one to one, so it finds the line ends of UTF-8 too.
    encoding, offset = _UTF_16.get(reader.pread(0, 2), "latin-1"), 0
    file = io.BufferedReader(_File(reader, encoding != "latin-1"), _READ_BYTES)
    for number, text in enumerate(io.TextIOWrapper(file, encoding, "surrogatepass", ""), 1):
        line = text.encode(encoding, "surrogatepass")
        if line.strip(_BLANK) or line.count(0) > len(line) // 2:  # Zeros alone are damage.
            yield number, offset, line
        offset += len(line)


class _File(io.RawIOBase):
    """A shard from its start. With `pairs`, an odd last byte is left out."""

    def __init__(self, reader: ShardReader, pairs: bool) -> None:
        self._pread, self._size, self._offset = reader.pread, reader.size & ~pairs, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pread(self._offset, min(len(buffer), self._size - self._offset))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
