"""The node's cache of payloads: bounded, least recently used first, shared by its processes.

    data/<shard id>/<start>-<stop>   an extent: those bytes of the shard
    data/<shard id>/extents          their bounds, which are quicker to load than a listing
    data/<shard id>/tar.<ending>     a compressed shard, decompressed
    data/.<shard id>.link            the signed URL that the Hub gave for the shard
    data/.used                       the bytes held; its lock guards every addition and removal

Files appear whole and never change, so readers take no lock, and a file that is evicted while open
stays readable. A download holds its own lock, and takes that of `.used` last. Nothing is locked
under `.used`, so no two locks can wait for each other.

A kill or damage can leave `.used` too high or `extents` out of date, which costs only an early
recount or a miss. Payloads end in a checksum for each block, and a read verifies those it touches.
"""

from __future__ import annotations

import io
import os
import re
import shutil
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_digest, xxh32_intdigest

from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError, warn
from wdsray.storage.disk import AtomicFile, locked, pread

_DISK_BLOCK = 4096  # What a small file takes on disk.
_BLOCK = 16384  # Bytes under one checksum. A file's last block is shorter, and may be empty.
_SUM = 8  # Bytes of one checksum.
_SHARD_ID = re.compile(r"[0-9a-f]{32}")
_PAYLOAD = re.compile(r"(\d+)-(\d+)|tar(\.\w+)?")
_LEFTOVER = re.compile(r"\.[0-9a-f]{32}(\.tmp|\.link|-[\w-]+\.lock)")


def cache_root() -> Path:
    """This node's cache folder: $WDSRAY_CACHE_DIR, or wdsray in $XDG_CACHE_HOME or ~/.cache."""
    if chosen := os.environ.get("WDSRAY_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return cache_home() / "wdsray"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


class Cache:
    """The files under `root`, within `size` bytes. None stands for the default of either.

    With a `size` of 0 it keeps no extents, but only shards that must be read whole.
    """

    def __init__(self, root: str | os.PathLike[str] | None, size: int | None) -> None:
        self.folder = str((Path(root).expanduser() if root else cache_root()) / "data")
        if size is None and (text := os.environ.get("WDSRAY_CACHE_BYTES", "").strip()):
            if not text.isdecimal():
                raise WdsrayError(f"WDSRAY_CACHE_BYTES is {text!r}: give a whole number of bytes")
            size = int(text)
        self._size = size
        self.keeps_ranges = size != 0

    @cached_property
    def limit(self) -> int:
        """The size asked for, or else half of the room on the disk, up to 100 GiB."""
        if self._size:
            return self._size
        with suppress(OSError):
            self._make_folder()
            with open(f"{self.folder}/.used", "a+b") as counter:  # No lock: `publish` may hold it.
                room = shutil.disk_usage(self.folder).free + self._used(counter.fileno())
            return min(room // 2, 100 << 30)
        return 100 << 30  # Writing will fail too, and say why.

    def open(self, shard: str, name: str) -> CheckedFile | None:
        """The file, for the caller to close, or None on a miss. Counts as a use."""
        try:
            file = CheckedFile(f"{self.folder}/{shard}/{name}")
        except (OSError, CorruptFile):
            return None
        _touch(file.fileno())
        return file

    def extents(self, shard: str) -> np.ndarray:
        """The (start, stop) of this shard's extents. Any of them may be gone by now."""
        data = b""
        with suppress(OSError), open(f"{self.folder}/{shard}/extents", "rb") as file:
            data = file.read()
        return np.frombuffer(data, np.int64, len(data) // 16 * 2).reshape(-1, 2)

    def put(self, shard: str, start: int, data: bytes | memoryview) -> None:
        """Cache an extent if it fits. A full or read-only disk gives only a warning."""
        if _on_disk(len(data)) <= self.limit:
            try:
                with AtomicFile(self.folder) as draft:
                    draft.file.write(data)
                    self.publish(draft, shard, f"{start}-{start + len(data)}", memoryview(data))
            except OSError as error:
                warn(f"Not caching in {self.folder}: {error.strerror}. Set WDSRAY_CACHE_DIR.")

    def publish(
        self, draft: AtomicFile, shard: str, name: str, data: memoryview | None = None
    ) -> None:
        """Add a finished file, after making room for it. `data` saves reading it back."""
        append_checksums(draft, f"{shard}/{name}", data)
        size = _on_disk(os.fstat(draft.fd).st_size)
        _touch(draft.fd)
        with locked(f"{self.folder}/.used") as counter:
            used = self._used(counter)
            if used + size > self.limit:  # Free a tenth more, so that recounts are rare.
                used = self._evict(min(self.limit - size, self.limit * 9 // 10))
            os.pwrite(counter, _counter_bytes(used + size), 0)
            os.makedirs(f"{self.folder}/{shard}", exist_ok=True)
            draft.publish(f"{self.folder}/{shard}/{name}")
            with open(f"{self.folder}/{shard}/extents", "ab") as file:
                file.write(_bounds(name))

    @contextmanager
    def lock(self, shard: str, name: str) -> Iterator[None]:
        """Make other threads and processes that want the same download wait for this one."""
        path = f"{self.folder}/.{shard}-{name}.lock"
        with ExitStack() as stack:
            with suppress(OSError):  # Without a lock, the worst outcome is a second download.
                self._make_folder()
                while True:
                    fd = stack.enter_context(locked(path))
                    with suppress(FileNotFoundError):
                        if os.path.samestat(os.fstat(fd), os.stat(path)):
                            break
                    stack.close()  # The last holder removed the file that we waited on.
                stack.callback(_remove, path)
            yield

    def link(self, shard: str, resolve: Callable[[], str], stale: str | None) -> str:
        """The shard's signed URL. One process calls `resolve` if there is none, or a stale one."""
        with ExitStack() as stack:
            try:
                self._make_folder()
                fd = stack.enter_context(locked(f"{self.folder}/.{shard}.link", mode=0o600))
                stored = os.pread(fd, 1 << 16, 0)
            except OSError:
                return resolve()
            checksum, url = stored[:_SUM], stored[_SUM:]
            if checksum != xxh3_64_digest(url) or url.decode() == stale:
                url = resolve().encode()
                with suppress(OSError):
                    os.ftruncate(fd, os.pwrite(fd, xxh3_64_digest(url) + url, 0))
            return url.decode()

    def _make_folder(self) -> None:
        if not os.path.isdir(self.folder):
            os.makedirs(self.folder, mode=0o700, exist_ok=True)  # The data may be private.

    def _used(self, counter: int) -> int:
        """The bytes held: from the open `.used`, or counted if that is new or damaged."""
        stored = os.pread(counter, 16, 0)
        used = int.from_bytes(stored[:8], "little", signed=True)
        if stored == _counter_bytes(used):
            return used
        return sum(size for _, size, _, _ in self._scan())

    def _scan(self) -> list[tuple[int, int, str, str]]:
        """Each cached file's last use, size on disk, folder and name.

        This also removes links, and what killed processes left, after an hour. Files that are not
        the cache's own are neither listed nor removed.
        """
        files = []
        for entry in list(os.scandir(self.folder)):
            with suppress(OSError):
                if _LEFTOVER.fullmatch(entry.name) and entry.stat().st_mtime < time.time() - 3600:
                    _remove(entry.path)
                elif _SHARD_ID.fullmatch(entry.name):
                    for name in filter(_PAYLOAD.fullmatch, os.listdir(entry)):
                        status = os.stat(f"{entry.path}/{name}")
                        size = _on_disk(status.st_size)
                        files.append((status.st_mtime_ns, size, entry.path, name))
        return files

    def _evict(self, target: int) -> int:
        """Remove the least recently used files down to `target` bytes, and return what is left."""
        files = self._scan()
        used = sum(size for _, size, _, _ in files)
        thinned = set()
        for _, size, folder, name in sorted(files):
            if used <= target:
                break
            _remove(f"{folder}/{name}")
            used -= size
            thinned.add(folder)
        for folder in thinned:
            _remove(f"{folder}/extents")
            if left := os.listdir(folder):
                Path(folder, "extents").write_bytes(b"".join(map(_bounds, left)))
            else:
                os.rmdir(folder)
        return used


def _counter_bytes(used: int) -> bytes:
    """The contents of `.used`: the count and its checksum."""
    return struct.pack("<qq", used, zlib.crc32(b"%d" % used))


def _bounds(name: str) -> bytes:
    """A file's entry in `extents`; nothing if it is not an extent."""
    match = _PAYLOAD.fullmatch(name)
    return struct.pack("qq", int(match[1]), int(match[2])) if match and match[1] else b""


def _on_disk(size: int) -> int:
    return max(size, _DISK_BLOCK)


def _touch(fd: int) -> None:
    with suppress(OSError):  # The kernel's own clock is too coarse to order uses.
        os.utime(fd, ns=(time.time_ns(),) * 2)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


class CorruptFile(WdsrayError):
    """A cached file was damaged, and has been removed."""


def append_checksums(draft: AtomicFile, name: str, data: memoryview | None) -> None:
    """Finish a file. The sums cover `name` and each block's offset, so misplaced data shows."""
    draft.file.flush()
    seed, starts = xxh32_intdigest(name.encode()), range(0, draft.file.tell() + 1, _BLOCK)
    blocks = (data[at : at + _BLOCK] if data else os.pread(draft.fd, _BLOCK, at) for at in starts)
    sums = [xxh3_64_digest(block, seed + at) for block, at in zip(blocks, starts, strict=True)]
    draft.file.write(b"".join(sums))
    draft.file.flush()


class CheckedFile(io.FileIO):
    """A file that `append_checksums` finished. Opening and `pread` raise CorruptFile on damage."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        super().__init__(path if fd is None else fd)
        self.path = path
        self._seed = xxh32_intdigest("/".join(path.rsplit("/", 2)[1:]).encode())
        stored = max(os.fstat(self.fileno()).st_size - _SUM, 0)
        self.size = stored - stored // (_BLOCK + _SUM) * _SUM
        self.pread(self.size, 0)  # A file of another length has its sums elsewhere.

    def pread(self, offset: int, size: int) -> bytes:
        """These bytes; fewer only at the end."""
        return bytes(self.view(offset, size))

    def view(self, offset: int, size: int) -> memoryview:
        """As `pread`, without the last copy."""
        start, stop = min(offset, self.size), min(offset + size, self.size)
        low, high = start - start % _BLOCK, min(stop - stop % _BLOCK + _BLOCK, self.size)
        with suppress(OSError):
            data = memoryview(pread(self.fileno(), low, high - low))
            starts = range(0, stop - low + 1, _BLOCK)
            sums = [xxh3_64_digest(data[at : at + _BLOCK], self._seed + low + at) for at in starts]
            at = self.size + low // _BLOCK * _SUM
            if b"".join(sums) == os.pread(self.fileno(), len(sums) * _SUM, at):
                return data[start - low : stop - low]
        self.close()
        with suppress(OSError):
            os.unlink(self.path)
        folder = self.path.rsplit("/", 2)[0]
        warn(f"Found a damaged file in the cache at {folder}. Its data is fetched again.")
        raise CorruptFile(
            f"Files in {folder} keep being damaged. Set WDSRAY_CACHE_DIR to another disk."
        )
