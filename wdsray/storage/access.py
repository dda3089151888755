"""One way to list, read and write files, whatever their URLs' scheme."""

from __future__ import annotations

import builtins
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache, partial
from typing import IO, Any

from wdsray.errors import ShardError, WdsrayError, printable
from wdsray.storage import urls as url_rules
from wdsray.storage.cache import Cache, cache_root
from wdsray.storage.listing import list_shards
from wdsray.storage.local import LocalStore
from wdsray.storage.pipe import PipeStore
from wdsray.storage.reader import Reader, open_reader
from wdsray.storage.retry import RetryPolicy
from wdsray.storage.store import Shard, Store, T
from wdsray.storage.urls import PIPE, WEB, Headers, Parts, Urls, local_path, redact, split

__all__ = ["Reader", "Shard", "Storage", "cache_root"]

_LOCAL = LocalStore(RetryPolicy())
_forked_with: set[str] = set()  # The modules that were loaded when this process was forked.
os.register_at_fork(after_in_child=lambda: _forked_with.update(sys.modules))


@dataclass(frozen=True)
class Storage:
    """How to reach files. A bad shard is a ShardError; all else is a WdsrayError.

    Attributes:
        filesystem: A pyarrow or fsspec file system that serves every path.
        allow_pipe: Run the shell commands in `pipe:` URLs.
        cache_dir: The cache folder on each node. By default, `cache_root()` there.
        cache_bytes: The cache's size on each node. By default, $WDSRAY_CACHE_BYTES there, or half
            of the free disk up to 100 GiB. With 0, only shards that must be read whole are kept.
        retries: Further tries after a transient fault.
        timeout: Seconds of silence after which a request or a command has stalled.
        outage_timeout: Seconds for which an outage is waited out.
        headers: What `bind_headers` gave.
    """

    filesystem: Any = field(default=None, repr=False)
    allow_pipe: bool = False
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None
    retries: int = 8
    timeout: float = 60.0
    outage_timeout: float = 600.0
    headers: Headers = field(default=(), repr=False)

    def __post_init__(self) -> None:
        fs = self.filesystem
        if isinstance(fs, type) or not (
            fs is None or hasattr(fs, "get_file_info") or hasattr(fs, "cat_file")
        ):
            raise TypeError(f"filesystem is a {type(fs).__name__}: give a pyarrow or fsspec one")
        if not isinstance(self.allow_pipe, bool):
            raise TypeError(f"allow_pipe={self.allow_pipe!r}: give True or False")
        for name in ("retries", *(() if self.cache_bytes is None else ("cache_bytes",))):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 <= value < math.inf or value % 1:
                raise ValueError(f"{name}={value!r}: give a whole number, 0 or more")
            object.__setattr__(self, name, int(value))
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"timeout={self.timeout!r}: give a number of seconds above 0")
        if type(self.outage_timeout) not in (int, float) or not self.outage_timeout >= 0:
            raise ValueError(f"outage_timeout={self.outage_timeout!r}: give seconds, 0 or more")
        if self.cache_dir is not None:
            folder = os.fspath(self.cache_dir)
            if not folder or "://" in folder:
                raise ValueError(f"cache_dir={redact(folder)!r}: give a folder on the node's disk")
            # "~" is left for each node to expand.
            object.__setattr__(
                self, "cache_dir", folder if folder[0] == "~" else local_path(folder)
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, tuple(getattr(self, item.name) for item in fields(self))

    def list(self, urls: Urls) -> builtins.list[Shard]:
        """The shards that `urls` name, in the order given, each folder or glob sorted by name.

        A name that gives no shard is an error. If a shard is so new that a rewrite could keep
        its stamp, this waits, for a second at most, until that is no longer so.
        """
        is_local = self.filesystem is None or self._given is _LOCAL
        patterns = url_rules.absolute(urls) if is_local else url_rules.separate(urls)
        with _set_up():
            return list_shards(patterns, self.store)

    def stat(self, url: str) -> Shard | None:
        """The file at `url` as it is now, or None."""
        store = self.store(url)
        url = local_path(url) if store is _LOCAL else url
        info = _attempt(store, store.stat, url, "read")
        return store.shard(url, info) if info else None

    def reader(self, shard: Shard, *, whole: bool = False) -> AbstractContextManager[Reader]:
        """Open the shard's tar, decompressed. What it gave is of this version, or it raises.

        With `whole`, a remote shard is downloaded into the cache if it fits, for `fetch` to find.
        """
        return open_reader(self.cache(), self.store(shard.url), shard, whole)

    def read_file(self, url: str) -> bytes | None:
        """The file's bytes, or None if it is absent."""
        store = self.store(url)
        return _attempt(store, store.read_file, url, "read")

    def read_sidecar(self, shard: Shard) -> bytes | None:
        """The bytes of the shard's `.idx`, unless that is absent, refused or older than it."""
        url, store = url_rules.sidecar_url(shard.url), self.store(shard.url)

        def read() -> bytes | None:
            if not store.lists:  # A listing would have compared their times.
                own = (index := store.stat(url)) and store.stat(shard.url)
                if not index or not own or index.mtime < own.mtime:
                    return None
            return store.read_file(url)

        with suppress(ShardError):
            return store.attempt(url, read)
        return None

    def write_file(self, url: str, data: bytes) -> None:
        """Write a file as `create` does."""
        with self.create(url) as file, _set_up():
            _LOCAL.attempt(url, lambda: file.write(data), "written")

    @contextmanager
    def create(self, url: str) -> Iterator[IO[bytes]]:
        """A file to write, in folders made as needed. It appears whole on success, or never."""
        with ExitStack() as stack:
            with _set_up():
                file = stack.enter_context(self.store(url).create(url))
            yield file
            with _set_up():
                stack.close()

    def names(self, folder: str) -> set[str]:
        """The names of the files and folders in `folder`; none if it is absent."""
        store = self.store(folder)
        return set(_attempt(store, store.entries, folder, "listed"))

    def delete(self, url: str) -> None:
        """Remove a file, if it exists."""
        store = self.store(url)
        _attempt(store, store.delete, url, "deleted")

    def is_local(self, url: str) -> bool:
        """Whether `url` is a path in the node's own file tree. Connects to nothing."""
        if url.startswith(PIPE):
            return False
        if self.filesystem is None:
            return split(url).scheme in ("", "file")
        return self._given is _LOCAL

    def cache(self) -> Cache:
        """The cache of the node that this runs on."""
        return Cache(self.cache_dir, self.cache_bytes)

    def store(self, url: str) -> Store:
        """What serves `url`. Clients are made once per process."""
        if url.startswith(PIPE):
            if not self.allow_pipe:
                raise WdsrayError(
                    f"{redact(url)!r} would run a shell command. If you trust it, pass "
                    "allow_pipe=True."
                )
            return PipeStore(self._policy)
        if self.filesystem is not None:
            return self._given
        if url.startswith("/") or (parts := split(url)).scheme in ("", "file"):
            return _LOCAL
        root = parts._replace(path=parts.path.partition("/")[0])
        if root.scheme in WEB:
            root = Parts(root.scheme, "", root.path, "")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        return _connect(root, endpoint, self._policy, self.headers, os.getpid())

    @cached_property
    def _policy(self) -> RetryPolicy:
        return RetryPolicy(self.retries, self.timeout, self.outage_timeout)

    @cached_property
    def _given(self) -> Store:
        if type(self.filesystem).__name__ == "LocalFileSystem":  # pyarrow's or fsspec's
            return _LOCAL
        from wdsray.storage.filesystems import wrap

        return wrap(self.filesystem, self._policy)


@lru_cache(256)
def _connect(root: Parts, endpoint: str, policy: RetryPolicy, headers: Headers, pid: int) -> Store:
    # These imports are slow, and local reading needs none of them.
    if root.scheme in WEB or (root.scheme == "hf" and root.path != "buckets"):
        from wdsray.storage.hub import HubStore
        from wdsray.storage.web import WebStore

        return (HubStore if root.scheme == "hf" else WebStore)(policy, headers)
    from wdsray.storage.clients import connect

    opening = partial(connect, root, endpoint, policy, "obstore" in _forked_with)
    with _set_up():
        return policy._replace(retries=policy.retries // 4).run(opening, str(root), "opened", False)


def _attempt(store: Store, action: Callable[[str], T], url: str, verb: str) -> T:
    with _set_up():
        return store.attempt(url, partial(action, url), verb)


@contextmanager
def _set_up() -> Iterator[None]:
    """Make a fault one that `on_error` cannot skip."""
    try:
        yield
    except ShardError as error:
        raise WdsrayError(f"{error.shard!r} {printable(error.problem)}\nFix: {error.fix}") from None
