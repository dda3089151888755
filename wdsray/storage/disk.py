"""Files on this node's own or mounted disks."""

from __future__ import annotations

import fcntl
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from wdsray.storage.store import Entries, FileInfo, Shard, Store
from wdsray.storage.urls import local_path


class LocalStore(Store):
    """Plain paths and `file://` URLs."""

    remote = False

    def stat(self, url: str) -> FileInfo | None:
        status = os.stat(local_path(url))
        return None if stat.S_ISDIR(status.st_mode) else file_info(status)

    def entries(self, folder: str) -> Entries:
        found: Entries = {}
        with os.scandir(local_path(folder)) as scan:
            for entry in scan:
                try:
                    found[entry.name] = None if entry.is_dir() else file_info(entry.stat())
                except OSError:  # A broken link stays listed, so that reading it is an error.
                    found[entry.name] = FileInfo(0, "", 0)
        return found

    def open(self, shard: Shard) -> int:
        """A descriptor for the caller to close."""
        path = shard.url if shard.url.startswith("/") else local_path(shard.url)
        return self.retry(shard, lambda: os.open(path, os.O_RDONLY))

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        with open(local_path(shard.url), "rb", buffering=0) as file:
            return self.confirmed(shard, pread(file.fileno(), start, stop - start), stop - start)

    def read_file(self, url: str) -> bytes:
        with open(local_path(url), "rb") as file:
            return file.read()

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        path = local_path(url)
        with self.retry(url, lambda: AtomicFile(os.path.dirname(path)), "written") as draft:
            yield draft.file
            self.retry(url, lambda: draft.publish(path, durable=True), "written")

    def delete(self, url: str) -> None:
        os.unlink(local_path(url))


class AtomicFile:
    """A file that nobody sees until it is published.

    Where the file system has nameless files, even a killed writer leaves nothing behind.
    Elsewhere it leaves a hidden `.tmp` file.
    """

    def __init__(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)
        self._hidden = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
        try:
            os.stat("/proc/self/fd")  # Only through it can a nameless file be given a name.
            self.fd, self._nameless = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), True
        except (AttributeError, OSError):
            flags = os.O_CREAT | os.O_EXCL | os.O_RDWR
            self.fd, self._nameless = os.open(self._hidden, flags, 0o666), False
        # The descriptor outlives the file object, which a writer is free to close.
        self.file = open(self.fd, "wb", closefd=False)  # noqa: SIM115

    def publish(self, path: str, durable: bool = False) -> None:
        """Give the file its name, replacing any other of that name."""
        self.file.close()
        if durable:
            os.fsync(self.fd)
        if self._nameless:
            # With `src_dir_fd` Python calls linkat, which follows the link in /proc; link does not.
            source = f"/proc/self/fd/{self.fd}"
            with suppress(FileExistsError):
                return os.link(source, path, src_dir_fd=self.fd)
            os.link(source, self._hidden, src_dir_fd=self.fd)
        os.replace(self._hidden, path)

    def __enter__(self) -> AtomicFile:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # Flushing what is being thrown away may fail.
            self.file.close()
        os.close(self.fd)
        with suppress(FileNotFoundError):
            os.unlink(self._hidden)


@contextmanager
def locked(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[int]:
    """Lock a file against other threads and processes, and give its descriptor.

    The lock ends with its holder. It is not reentrant: taking it twice waits for ever.
    """
    fd = os.open(path, os.O_RDWR | os.O_CREAT, mode)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd
    finally:
        with suppress(OSError):  # Closing is not enough if a fork has copied the descriptor.
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


def file_info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, str(status.st_mtime_ns), status.st_mtime)


def pread(fd: int, offset: int, size: int) -> bytes:
    """`os.pread`, short only at the end of the file."""
    if size < 1 << 30 and len(data := os.pread(fd, size, offset)) == size:
        return data
    # One system call stops at 2 GiB. A buffered file makes more, into the same bytes.
    with open(fd, "rb", closefd=False) as file:
        file.seek(offset)
        return file.read(size)
