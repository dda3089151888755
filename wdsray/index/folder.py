"""Where index files are kept."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from wdsray.common.caching import cached_property
from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError, warn
from wdsray.index.shardset import ShardSet
from wdsray.storage import urls
from wdsray.storage.access import Storage
from wdsray.storage.cache import cache_root
from wdsray.storage.disk import AtomicFile, locked
from wdsray.storage.store import Shard

_LOCAL = Storage()
_SMALL = 64 << 10  # Files up to this size are read, not mapped.


class IndexFolder:
    """Index files, named by digests of all that they depend on, so that none is ever stale.

    An `index_dir` on object storage is shared: files are published there, and each node downloads
    those that it needs. A file that a local `index_dir` refuses goes to a fallback folder in the
    node's cache, or failing that stays in memory. Either gives a warning, and the run goes on.
    """

    def __init__(self, shards: ShardSet) -> None:
        folder, storage = shards.index_dir, shards.storage
        self._options = repr((shards.rule, shards.limits))
        self._shared = folder if folder and not _LOCAL.is_local(folder) else None
        self._storage = storage
        self._path = Path(storage.cache_dir or cache_root()).expanduser() / "index"
        self._fallback: Path | None = None
        if folder and not self._shared:
            self._path, self._fallback = Path(urls.local_path(folder)), self._path / digest(folder)
        self._has_fallback = self._fallback is not None and os.path.isdir(self._fallback)
        self._memory: dict[str, bytes] = {}
        self._warned = False

    def index_name(self, shard: Shard) -> str:
        return f"{digest(shard.id + self._options)}.index"

    def column_name(self, shard: Shard, column: str) -> str:
        return f"{digest(shard.id + self._options)}-{digest(column, 8)}.column"

    def summary_name(self, shards: list[Shard]) -> str:
        # A summary says that its files are published, so each shared folder has its own.
        place = urls.location(self._shared) if self._shared else ""
        return f"{digest(''.join(shard.id for shard in shards) + self._options + place)}.json"

    @cached_property
    def _published(self) -> set[str]:
        return self._storage.names(self._shared) if self._shared else set()

    def _places(self, name: str) -> list[Path]:
        fallback = [self._fallback / name] if self._fallback and self._has_fallback else []
        return [*fallback, self._path / name]

    def _is_here(self, name: str) -> bool:
        return name in self._memory or any(map(os.path.exists, self._places(name)))

    def has_index(self, shard: Shard) -> bool:
        """Whether the shard's index is on this node."""
        return self._is_here(self.index_name(shard))

    def has(self, name: str) -> bool:
        """Whether the shared folder has the file or, if there is none, this node."""
        return name in self._published if self._shared else self._is_here(name)

    @property
    def is_shared(self) -> bool:
        return self._shared is not None

    def download(self, name: str, *, again: bool = False) -> None:
        """Copy a published file to this node, unless it is here."""
        if self._shared and (again or not self._is_here(name)):
            data = self._storage.read_file(urls.join(self._shared, name))
            if data is not None:
                self.save(name, data)

    def read(self, name: str) -> pa.Buffer | None:
        """The file, mapped into memory if large, or None if it is absent or does not open."""
        self.download(name)
        if name in self._memory:
            return pa.py_buffer(self._memory[name])
        for path in self._places(name):
            with suppress(OSError), pa.memory_map(str(path)) as file:
                return file.read_buffer() if file.size() > _SMALL else pa.py_buffer(file.read())
        return None

    def save(self, name: str, data: bytes) -> None:
        """Store a file on this node, wherever there is room."""
        try:
            self._write_or_raise(name, data)
            return
        except WdsrayError as error:
            self._warn(error)
        if self._fallback:
            with suppress(OSError):
                _write(self._fallback / name, data)
                self._has_fallback = True
                self._memory.pop(name, None)
                return
        self._memory[name] = data

    def publish(self, name: str, data: bytes, *, quietly: bool = False) -> None:
        """Upload a file to the shared folder, if there is one. A failure is only a warning."""
        if self._shared:
            try:
                self._storage.write_file(urls.join(self._shared, name), data)
            except WdsrayError as error:
                if not quietly:
                    self._warn(error)

    def store(self, name: str) -> None:
        """Copy a file to `index_dir` if it is only on this node or in memory, or raise."""
        if self._shared:
            if name not in self._published:
                self._storage.write_file(urls.join(self._shared, name), self._bytes(name))
        elif name in self._memory or (self._fallback and os.path.exists(self._fallback / name)):
            self._write_or_raise(name, self._bytes(name))

    def refresh(self) -> None:
        """Look again for what other processes have stored."""
        self._has_fallback = self._fallback is not None and os.path.isdir(self._fallback)
        self.__dict__.pop("_published", None)

    def _bytes(self, name: str) -> bytes:
        return bytes(self.read(name) or b"")

    def _write_or_raise(self, name: str, data: bytes) -> None:
        try:
            _write(self._path / name, data)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise WdsrayError(
                f"The index folder {str(self._path)!r} cannot be written: {error.strerror}.\nFix: "
                f"{'free some space there' if is_full else 'make it a writable folder'}, or name "
                "another with index_dir= (--index-dir)"
            ) from None
        self._memory.pop(name, None)
        if self._fallback and self._has_fallback:
            with suppress(OSError):
                os.unlink(self._fallback / name)

    def _warn(self, error: WdsrayError) -> None:
        if not self._warned:
            self._warned = True
            warn(f"Index files are not being saved, so other runs may build them again. {error}")

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Let one process on this node build at a time, so that the others find the work done."""
        with ExitStack() as stack:
            for folder in filter(None, (self._path, self._fallback)):
                with suppress(OSError):  # A read-only folder, or one without locks.
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(locked(folder / f".{name}.lock"))
                    break
            self.refresh()
            yield


def _write(path: Path, data: bytes) -> None:
    """Whole or not at all. It needs no fsync, since what a power cut damages is built again."""
    with AtomicFile(str(path.parent)) as draft:
        draft.file.write(data)
        draft.publish(str(path))
