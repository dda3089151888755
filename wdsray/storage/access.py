"""One way to list, read and write files, whatever their URLs' scheme."""

from __future__ import annotations

import builtins
import math
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, fields
from functools import cache, lru_cache, partial
from typing import IO, Any

from wdsray.common import checks
from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError
from wdsray.storage import urls as url_rules
from wdsray.storage.cache import Cache
from wdsray.storage.disk import LocalStore
from wdsray.storage.listing import SHARDS, FileKind, Lister
from wdsray.storage.pipe import PipeStore
from wdsray.storage.retry import AccessError, RetryPolicy
from wdsray.storage.shard_reader import ShardReader, open_reader
from wdsray.storage.store import Shard, Store
from wdsray.storage.urls import PIPE, WEB, Headers, Parts, Urls, local_path, redact, split

_LOCAL = LocalStore(RetryPolicy())
_forked_with: set[str] = set()  # The modules that were loaded when this process was forked.
os.register_at_fork(after_in_child=lambda: _forked_with.update(sys.modules))


@dataclass(frozen=True)
class Storage:
    """The options for accessing files, and the operations on them.

    A bad shard raises ShardError. Any other fault is a WdsrayError that `on_error` cannot skip.

    Attributes:
        filesystem: A pyarrow or fsspec file system that serves every path.
        allow_pipe: Run the shell commands in `pipe:` URLs.
        cache_dir: The cache folder on each node. By default, `cache_root()` there.
        cache_bytes: The cache's size on each node. By default, $WDSRAY_CACHE_BYTES there, or half
            of the free disk up to 100 GiB. With 0, only shards that must be read whole are kept.
        retries: Further tries after a transient fault.
        timeout: Seconds of silence after which a request or a command has stalled.
        outage_timeout: Seconds for which an outage is waited out.
        headers: HTTP headers, each tied to a host by `urls.bind_headers`.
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
        if type(fs).__name__ == "LocalFileSystem":  # pyarrow's or fsspec's
            object.__setattr__(self, "filesystem", None)
        if not isinstance(self.allow_pipe, bool):
            raise TypeError(f"allow_pipe={self.allow_pipe!r}: give True or False")
        for name in ("retries", *(() if self.cache_bytes is None else ("cache_bytes",))):
            count = getattr(self, name)
            count = int(count) if isinstance(count, float) and count % 1 == 0 else count  # As 5e9.
            object.__setattr__(self, name, checks.whole(name, count, 0))
        checks.amount("timeout", self.timeout)
        if self.outage_timeout != math.inf:
            checks.amount("outage_timeout", self.outage_timeout, zero=True)
        if self.cache_dir is not None:
            folder = os.fspath(self.cache_dir)
            if not folder or "://" in folder:
                raise ValueError(f"cache_dir={redact(folder)!r}: give a folder on the node's disk")
            if not folder.startswith("~"):  # That is left for each node to expand.
                folder = local_path(folder)
            object.__setattr__(self, "cache_dir", folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the options. Each process makes its own connections."""
        return Storage, tuple(getattr(self, item.name) for item in fields(self))

    def list(self, urls: Urls, kind: FileKind = SHARDS) -> builtins.list[Shard]:
        """The shards that `urls` name, in the order given, each folder or glob sorted by name.

        A name that matches nothing is an error. This waits up to a second for a shard that has
        just been written, so that any later rewrite changes its stamp. Pass `kind` to list other
        files, such as tables.
        """
        patterns = url_rules.absolute(urls) if self.filesystem is None else url_rules.separate(urls)
        return Lister(self.store, kind).find(patterns)

    def stat(self, url: str) -> Shard | None:
        """The file at `url` as it is now, or None."""
        store = self.store(url)
        url = local_path(url) if store is _LOCAL else url
        info = store.retry_or_none(store.stat, url)
        return store.shard(url, info) if info else None

    def reader(self, shard: Shard, *, whole: bool = False) -> AbstractContextManager[ShardReader]:
        """Open the shard's tar, decompressed. Raises ShardError if the file changes meanwhile.

        With `whole`, a remote shard is downloaded into the cache if it fits, for `fetch` to find.
        """
        return open_reader(self.cache(), self.store(shard.url), shard, whole)

    def read_file(self, url: str) -> bytes | None:
        """The file's bytes, or None if it is absent."""
        store = self.store(url)
        return store.retry_or_none(store.read_file, url)

    def read_sidecar(self, shard: Shard) -> bytes | None:
        """The bytes of the shard's sidecar, unless that is absent, refused or older than it."""
        store = self.store(shard.url)
        for url in url_rules.sidecar_urls(shard.url):
            with suppress(AccessError):
                if not store.lists:  # A listing would have compared their times.
                    index = store.retry_or_none(store.stat, url)
                    own = index and store.retry_or_none(store.stat, shard.url)
                    if not index or not own or index.mtime < own.mtime:
                        continue
                if (data := store.retry_or_none(store.read_file, url)) is not None:
                    return data
        return None

    def write_file(self, url: str, data: bytes) -> None:
        """Write a file as `create` does."""
        with self.create(url) as file:
            _LOCAL.retry(url, lambda: file.write(data), "written")

    def create(self, url: str) -> AbstractContextManager[IO[bytes]]:
        """A file to write, in folders made as needed. It appears whole on success, or never."""
        return self.store(url, writing=True).create(url)

    def names(self, folder: str) -> set[str]:
        """The names of the files and folders in `folder`; none if it is absent."""
        store = self.store(folder)
        return set(store.retry_or_none(store.entries, folder, "listed") or ())

    def delete(self, url: str) -> None:
        """Remove a file, if it exists."""
        store = self.store(url, writing=True)
        store.retry_or_none(store.delete, url, "deleted")

    def is_local(self, url: str) -> bool:
        """Whether `url` is a path in the node's own file tree. Connects to nothing."""
        return self.filesystem is None and url_rules.is_path(url)

    def survives_fork(self) -> bool:
        """Whether a forked child can read as fast. Clients of clouds lose their threads there."""
        return self.filesystem is None and "wdsray.storage.cloud" not in sys.modules

    def cache(self) -> Cache:
        """The cache of the node that this runs on."""
        return Cache(self.cache_dir, self.cache_bytes)

    def store(self, url: str, writing: bool = False) -> Store:
        """The store that serves `url`, made once per process. The Hub has another for `writing`."""
        if url.startswith(PIPE):
            if not self.allow_pipe:
                raise WdsrayError(
                    f"{redact(url)!r} would run a shell command. If you trust it, pass "
                    "allow_pipe=True."
                )
            return PipeStore(self._policy)
        if self.filesystem is not None:
            return self._filesystem_store(os.getpid())
        if url.startswith("/") or (parts := split(url)).scheme in ("", "file"):
            return _LOCAL
        root = parts._replace(path=parts.path.partition("/")[0])
        if root.scheme in WEB:
            root = Parts(root.scheme, "", root.path, "")
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL", "")
        on_hub = root.scheme == "hf" and root.path != "buckets" and not writing
        folder = None if self.cache_dir is None else os.fspath(self.cache_dir)
        return _connect(root, endpoint, self._policy, self.headers, folder, on_hub, os.getpid())

    @cached_property
    def _policy(self) -> RetryPolicy:
        return RetryPolicy(self.retries, self.timeout, self.outage_timeout)

    @cached_property
    def _filesystem_store(self) -> Callable[[int], Store]:
        """The store for `filesystem`, by process id."""
        from wdsray.storage.filesystems import wrap

        # A forked child gets a copy, or it would share its parent's connections.
        fs, policy = self.filesystem, self._policy
        return cache(lambda _: wrap(pickle.loads(pickle.dumps(fs)) if _forked_with else fs, policy))


@lru_cache(256)
def _connect(
    root: Parts,
    endpoint: str,
    policy: RetryPolicy,
    headers: Headers,
    cache_dir: str | None,
    on_hub: bool,
    pid: int,
) -> Store:
    """The store for a bucket or host. `pid` keeps a forked child from using its parent's."""
    # These imports are slow, and local reading needs none of them.
    if root.scheme in WEB or on_hub:
        from wdsray.storage.web import HubStore, WebStore

        return (HubStore if on_hub else WebStore)(policy, headers, cache_dir)
    from wdsray.storage.cloud import connect

    opening = partial(connect, root, endpoint, policy, "obstore" in _forked_with)
    brief = policy._replace(retries=policy.retries // 4)
    return brief.run(opening, str(root), "opened", listed=False, remote=True)
