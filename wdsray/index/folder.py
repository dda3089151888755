"""Where index files are kept."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import astuple
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from wdsray.index.shardset import ShardSet
from wdsray.storage import urls
from wdsray.storage.access import Shard, Storage, cache_root
from wdsray.storage.store import digest

_LOCAL = Storage()


class IndexFolder:
    """Files named by digests of all that they depend on, so that none is ever stale.

    With an `index_dir` on object storage, files are published there and mirrored on each node.
    """

    def __init__(self, shards: ShardSet) -> None:
        folder, storage = shards.index_dir, shards.storage
        self._options = ":".join(map(str, (*astuple(shards.rule), *astuple(shards.limits))))
        self._shared = folder if folder and not _LOCAL.is_local(folder) else None
        self._storage = storage
        if folder and not self._shared:
            self._path = Path(urls.local_path(folder))
        else:
            self._path = Path(storage.cache_dir or cache_root()).expanduser() / "index"

    def index_name(self, shard: Shard) -> str:
        return f"{digest(shard.id + self._options)}.index"

    def column_name(self, shard: Shard, column: str) -> str:
        return f"{digest(shard.id + self._options)}-{digest(column, 8)}.column"

    def summary_name(self, shards: list[Shard]) -> str:
        # The place counts too: a mirrored summary says that the files are published there.
        place = urls.location(self._shared) if self._shared else ""
        return f"{digest(''.join(shard.id for shard in shards) + self._options + place)}.json"

    @cached_property
    def _published(self) -> set[str]:
        return self._storage.names(self._shared) if self._shared else set()

    def has(self, name: str) -> bool:
        """Whether the file is where the team looks for it."""
        return name in self._published if self._shared else os.path.exists(self._path / name)

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def mirror(self, name: str) -> None:
        """Copy a published file to this node, unless it is here."""
        if self._shared and not os.path.exists(self._path / name):
            data = self._storage.read_file(urls.join(self._shared, name))
            if data is not None:
                self.keep(name, data)

    def read(self, name: str) -> pa.Buffer | None:
        """The file, mapped into memory, or None if it is absent."""
        self.mirror(name)
        with suppress(FileNotFoundError), pa.memory_map(str(self._path / name)) as file:
            return file.read_buffer()
        return None

    def keep(self, name: str, data: bytes) -> None:
        """Store a file on this node."""
        _LOCAL.write_file(str(self._path / name), data)

    def publish(self, name: str, data: bytes) -> None:
        """Store a file for the team, if there is a place for that."""
        if self._shared:
            self._storage.write_file(urls.join(self._shared, name), data)

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Let one process on this node build at a time, so that the others find the work done."""
        with ExitStack() as stack:
            with suppress(OSError):  # A read-only folder, or one without locks.
                self._path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self._path / f".{name}.lock", "w"))
                fcntl.flock(file, fcntl.LOCK_EX)
            self.__dict__.pop("_published", None)
            yield
