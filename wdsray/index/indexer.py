"""Builds one shard's index and columns, in any worker.

The index comes from the shard's sidecar, the hidden file that `write` put beside it, or else from
a scan of the tar's headers.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from wdsray.common import arrow
from wdsray.common.caching import cached_property
from wdsray.errors import DataError, ShardError
from wdsray.index import column_parts
from wdsray.index.folder import IndexFolder
from wdsray.index.lines import scan_lines
from wdsray.index.shard_index import ShardIndex, index_listing, scan
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.headers import BLOCK, written_header
from wdsray.index.tar.keys import KeyRule
from wdsray.index.tar.members import Listing, list_members
from wdsray.storage import urls
from wdsray.storage.ranges import fetch
from wdsray.storage.shard_reader import ShardReader
from wdsray.storage.store import Shard

_EDGE = 16 << 10  # A sidecar holds a hash of this much of each end of its shard.
_SCANS_AT_A_TIME = 4


@dataclass(frozen=True)
class IndexJob:
    """A shard to index, and the columns to extract while it is open."""

    shard: Shard
    columns: tuple[str, ...]
    keep: bool = False  # Whether its samples are about to be read, so that its bytes are cached.


def build(shards: ShardSet, job: IndexJob) -> dict[str, bytes] | ShardError:
    """The files that the job asks for, by name, or why the shard cannot be read."""
    folder, shard = IndexFolder(shards), job.shard
    try:
        index = sidecar_index(shards, shard)
        if index and not column_parts.needs_payloads(job.columns, index.fields):
            parts = column_parts.extract(index, job.columns, lambda *_: b"", shards.limits)
        else:
            # Columns need a second pass over the shard, so download it into the cache once.
            whole = job.keep or (bool(job.columns) and not _needs_only_audio_headers(shards, job))
            with shards.storage.reader(shard, whole=whole) as reader:
                index = index or scan_shard(shards, shard, reader)
                parts = column_parts.extract(index, job.columns, reader.pread, shards.limits)
    except ShardError as error:
        return error.at(shard=shard.name)
    if shard.url.startswith(urls.PIPE):
        index = replace(index, problems=tuple(map(_with_pipe_advice, index.problems)))
    files = {folder.index_name(shard): index.to_bytes()}
    for column, part in zip(job.columns, parts, strict=True):
        files[folder.column_name(shard, column)] = part.to_bytes()
    for name, data in files.items():
        folder.publish(name, data, quietly=True)  # The caller warns, once, when it publishes too.
    return files


def kept_index(folder: IndexFolder, shard: Shard) -> ShardIndex | None:
    """The shard's index, if the folder has it undamaged."""
    with suppress(ValueError):
        index = ShardIndex.from_buffer(folder.read(folder.index_name(shard)) or b"")
        index.validate()
        return index
    return None


def index_once(shards: ShardSet, folder: IndexFolder, shard: Shard) -> ShardIndex | ShardError:
    """The index of a shard that is about to be read. One process on a node builds it."""
    with shards.storage.cache().lock(shard.id, "index"):
        if index := kept_index(folder, shard):
            return index
        files, name = build(shards, IndexJob(shard, (), keep=True)), folder.index_name(shard)
        if isinstance(files, ShardError):
            return files
        folder.save(name, files[name])
        return kept_index(folder, shard) or ShardIndex.from_buffer(files[name])


class BackgroundScans:
    """Runs `index_once` on a few shards at a time. Whoever needs one later meets its errors."""

    def __init__(self) -> None:
        self._waiting: set[str] = set()

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_SCANS_AT_A_TIME, "wdsray-scan")

    def start(self, shards: ShardSet, upcoming: Sequence[Shard]) -> None:
        for shard in upcoming:
            if shard.id not in self._waiting:  # Every rank asks for the same ones.
                self._waiting.add(shard.id)
                self._threads.submit(self._scan, shards, shard)

    def _scan(self, shards: ShardSet, shard: Shard) -> None:
        try:
            index_once(shards, IndexFolder(shards), shard)
        finally:
            self._waiting.discard(shard.id)


def _needs_only_audio_headers(shards: ShardSet, job: IndexJob) -> bool:
    """Whether all columns are facts of recordings, and a remote shard begins with a long one."""
    fields = [name.rpartition(".")[0].strip() for c in job.columns for name in c.split(";")]
    if shards.storage.is_local(job.shard.url) or not all(map(column_parts.is_audio, fields)):
        return False
    with shards.storage.reader(job.shard) as reader:
        sizes = list_members(reader.pread, min(reader.size, 4 * _EDGE), shards.limits).sizes
    return max(sizes, default=0) > column_parts.LONG_MEMBER


def _with_pipe_advice(error: DataError) -> DataError:
    """A command's output is cached, so the fix must also say how to run it again."""
    fix = (
        "see that the command prints a whole tar, and fails when it cannot (curl needs -f). Then "
        "change it, if only by a comment such as ' # v2', so that it runs again"
    )
    return ShardError(error.problem, fix) if isinstance(error, ShardError) else error


def scan_shard(shards: ShardSet, shard: Shard, reader: ShardReader) -> ShardIndex:
    """The index of an open shard, from its headers or its lines."""
    if shard.has_lines:
        index = scan_lines(reader, urls.stem(shard.url), shards.limits)
    else:
        rule, limits = shards.rule, shards.limits
        index = scan(reader.pread, reader.size, rule=rule, limits=limits, damage=reader.damage)
    return replace(index, facts={**index.facts, "packed": reader.compressed})


def edge_ranges(size: int) -> list[tuple[int, int]]:
    """The (offset, length) of the bytes by which a sidecar recognises its shard."""
    return [(0, min(_EDGE, size)), (max(size - _EDGE, 0), min(_EDGE, size))]


def sidecar_facts(size: int, edges: list[bytes]) -> dict[str, object]:
    """What a sidecar records of the plain tar that it was written with."""
    return {"packed": False, "size": size, "edges": hashlib.sha256(b"".join(edges)).hexdigest()}


def sidecar_index(shards: ShardSet, shard: Shard) -> ShardIndex | None:
    """The index that was written beside the shard, if it is undamaged and matches the shard."""
    if not shard.sidecar or shard.compressed or shard.has_lines or shards.rule.key != KeyRule().key:
        return None
    if (data := shards.storage.read_sidecar(shard)) is None:
        return None
    try:
        index = ShardIndex.from_buffer(data)
        index.validate()
    except ValueError:
        return None  # It is damaged, of another version or another tool's, so the shard is scanned.
    sizes = arrow.numbers(index.rows["members"].values.field("size"))
    if index.facts.get("size") != shard.size or sizes.max(initial=0) > shards.limits.member_bytes:
        return None
    offsets, lengths = np.array(edge_ranges(shard.size)).T
    edges = fetch(shards.storage, [shard], np.zeros(2, np.int64), offsets, lengths)
    found = sidecar_facts(shard.size, [edge for edge in edges if isinstance(edge, bytes)])
    if not found.items() <= index.facts.items():
        return None
    return index if shards.rule == KeyRule() else _regrouped(index, shards)


def _regrouped(sidecar: ShardIndex, shards: ShardSet) -> ShardIndex:
    """What scanning a written shard would give under `channels=`, without reading it."""
    tar = Listing()
    for row in sidecar.rows.to_pylist():
        for member in row["members"]:
            name = f"{row['key']}.{member['field']}"
            tar.names.append(name)
            tar.offsets.append(member["offset"])
            tar.sizes.append(member["size"])
            tar.checksums.append(written_header(name, member["size"])[-BLOCK:][148:156])
    return replace(index_listing(tar, shards.rule, shards.limits), facts=sidecar.facts)
