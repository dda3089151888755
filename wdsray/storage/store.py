"""What a shard is, and what every kind of storage provides."""

from __future__ import annotations

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

from wdsray.common.caching import cached_property
from wdsray.common.hashing import digest
from wdsray.errors import ShardError, warn
from wdsray.storage import urls
from wdsray.storage.retry import PermanentError, RangeIgnored, RetryPolicy, T


@dataclass(frozen=True, repr=False)
class Shard:
    """One version of one tar or JSON Lines file.

    Attributes:
        url: Where it is. This may hold secrets: show and store `name` instead.
        size: Its bytes as stored.
        stamp: Changes when the file does. The digest of a write job depends on it, so the way
            that a store makes it must stay the same.
        compressed: It is compressed or piped, so offsets refer to the decompressed tar.
        sidecar: An index may lie beside it, and is not known to be older than the shard.
    """

    url: str
    size: int
    stamp: str
    compressed: bool = False
    sidecar: bool = False

    @cached_property
    def name(self) -> str:
        """The URL without secrets."""
        return urls.redact(self.url)

    @cached_property
    def id(self) -> str:
        """A digest of location, size and stamp, which re-signing the URL does not change."""
        return digest(f"{urls.location(self.url)}\0{self.size}\0{self.stamp}")

    @cached_property
    def has_lines(self) -> bool:
        """Whether it is named as JSON Lines are, and not as a tar."""
        return bool(urls.LINES_SUFFIX.search(urls.split(self.url).path))

    @property
    def version(self) -> str:
        """The `FileInfo.version` that the stamp was made from."""
        return self.stamp.partition("@")[0]

    def __repr__(self) -> str:
        return f"Shard({self.name!r}, size={self.size}, stamp={self.stamp!r})"


class FileInfo(NamedTuple):
    """What a listing or a stat says of a file.

    `mtime` is 0 if unknown. With `also_folder`, a folder has the same name, as buckets allow.
    """

    size: int
    version: str
    mtime: float
    also_folder: bool = False


Entries = dict[str, FileInfo | None]  # Files by name, and None for each folder.


class Store(ABC):
    """One kind of storage. Methods make one try and raise what their client raises.

    For a missing file or folder, that is FileNotFoundError or NotADirectoryError.

    Attributes:
        origin: Tells apart the servers that one URL could name, such as two S3 endpoints.
        lists: Whether it can list folders.
        remote: Whether it is read over a network, and so through the cache.
    """

    origin = ""
    lists = True
    remote = True

    def __init__(self, policy: RetryPolicy) -> None:
        self.policy = policy

    @abstractmethod
    def stat(self, url: str) -> FileInfo | None:
        """None for a folder."""

    def entries(self, folder: str) -> Entries:
        raise PermanentError("this kind of URL cannot be listed")

    def has_quota(self, url: str) -> bool:
        """Whether each node that opens this file draws on a quota, as on the Hub."""
        return False

    def read(self, shard: Shard, start: int, stop: int) -> bytes | memoryview:
        """Exactly this range, of exactly this version."""
        raise RangeIgnored

    def stream(self, shard: Shard) -> Generator[bytes, None, None]:
        """The whole file, for when `read` raises RangeIgnored."""
        raise NotImplementedError

    def read_file(self, url: str) -> bytes:
        raise FileNotFoundError

    def upload(self, url: str, file: IO[bytes]) -> None:
        """Make all of `file` appear at `url` at once."""
        raise PermanentError("this kind of URL is read-only")

    def delete(self, url: str) -> None:
        raise PermanentError("this kind of URL is read-only")

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """Write to local disk first, so that an upload is whole and can be tried again."""
        with tempfile.TemporaryFile() as file:
            yield file
            file.flush()
            self.retry(url, lambda: self.upload(url, file), "written")

    def retry(self, target: Shard | str, action: Callable[[], T], verb: str = "read") -> T:
        """Run `action` on a shard or a URL, with retries."""
        url, listed = (target.url, True) if isinstance(target, Shard) else (target, False)
        return self.policy.run(action, url, verb, listed, self.remote)

    def retry_or_none(self, method: Callable[[str], T], url: str, verb: str = "read") -> T | None:
        """`method(url)` with retries, or None if there is nothing at the URL."""
        return self.retry(url, lambda: _unless_absent(method, url), verb)

    def shard(self, url: str, info: FileInfo, sidecar: bool = False) -> Shard:
        stamp = f"{info.version}@{self.origin}" if self.origin else info.version
        return Shard(url, info.size, stamp, url.startswith(urls.PIPE), sidecar)

    def get(self, shard: Shard, start: int, stop: int) -> bytes | memoryview:
        """`read`, with retries."""
        return self.retry(shard, lambda: self.read(shard, start, stop))

    def check(self, shard: Shard) -> None:
        """`check_once`, with retries."""
        self.retry(shard, lambda: self.check_once(shard))

    def check_once(self, shard: Shard) -> None:
        """Raise ShardError unless the file is this version now."""
        check_version(shard, _unless_absent(self.stat, shard.url))

    def confirmed(self, shard: Shard, data: bytes, size: int) -> bytes:
        """`data`, once a second request has shown that the file has not changed."""
        self.check_once(shard)
        if len(data) != size:
            raise OSError(f"got {len(data):,} bytes instead of {size:,}")
        return data


def by_name(folder: str, listed: Iterable[tuple[str, FileInfo | None]]) -> Entries:
    """A bucket's listing as `Store.entries`. Each item is a name, with None for a folder."""
    files, folders = {}, set()
    for name, info in listed:
        if name in ("", ".", ".."):
            warn(
                f"Passing over keys in {urls.redact(folder)!r} that hold '//', '/./' or '/../'. To "
                "read them, copy them to plain names."
            )
        elif info:
            files[name] = info
        else:
            folders.add(name)
    for name in folders & files.keys():
        # An empty file only marks the folder, as those of blobfuse and Hadoop do.
        if (info := files.pop(name)).size:
            files[name] = info._replace(also_folder=True)
    return {**dict.fromkeys(sorted(folders)), **files}


def _unless_absent(method: Callable[[str], T], url: str) -> T | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        return method(url)
    return None


def check_version(shard: Shard, info: FileInfo | None) -> None:
    """Raise ShardError unless `info` describes this version of the shard."""
    if info is None or info.size != shard.size or info.version != shard.version:
        raise changed(shard, "has been deleted" if info is None else "has changed")


def changed(shard: Shard, how: str = "has changed") -> ShardError:
    fix = "leave shards alone during a run; a new read() lists and indexes them again"
    return ShardError(f"the file {how} since it was listed", fix, shard.name)


def past_the_end(shard: Shard) -> ShardError:
    fix = "the index does not match the shard; delete it so that it is built again"
    return ShardError("a member lies beyond the end of the file", fix, shard.name)
