"""File systems of pyarrow and fsspec: for `filesystem=`, and for URLs that obstore cannot serve.

Each library can wrap the other's file systems, but neither wrapper will do. pyarrow's hides ETags,
and fsspec's opens the file again for each read and fails on a range that starts at byte 0.
"""

from __future__ import annotations

import mmap
import os
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import IO, Any

import fsspec
import pyarrow.fs as pafs
from fsspec import AbstractFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError
from wdsray.storage import urls
from wdsray.storage.retry import CredentialsError, RetryPolicy
from wdsray.storage.store import Entries, FileInfo, Shard, Store, by_name

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "az"}  # An upload there is atomic.
_SECRET = re.compile("key|secret|token|password|credential|session", re.IGNORECASE)


class ArrowStore(Store):
    """A pyarrow file system."""

    def __init__(self, fs: Any, policy: RetryPolicy) -> None:
        super().__init__(policy)
        base = self.fs = fs
        while isinstance(base, pafs.SubTreeFileSystem):
            base = base.base_fs
        self.kind, self.origin = base.type_name, origin(fs)
        # Files on S3 are kept open: opening one costs a request, and it holds no connection.
        self._open_files = lru_cache(16384)(lambda path, _: fs.open_input_file(path))

    def path(self, url: str) -> str:
        scheme, _, path, _ = urls.split(url)
        return "/" + path.partition("/")[2] if scheme in ("hdfs", "viewfs") else path

    def _info(self, found: Any) -> FileInfo | None:
        if not found.is_file:
            return None
        nanoseconds = found.mtime_ns or 0
        if self.kind == "s3":  # A listing may have milliseconds, but a HEAD never has.
            nanoseconds -= nanoseconds % 10**9
        # Replies from GCS have whole seconds, so a rewrite within one would not show.
        mtime = nanoseconds // 10**9 if self.kind == "gcs" else nanoseconds // 1000 / 1e6
        return FileInfo(found.size, str(nanoseconds), mtime)

    def stat(self, url: str) -> FileInfo | None:
        return self._info(self.fs.get_file_info(self.path(url)))

    def check_once(self, shard: Shard) -> None:
        try:
            super().check_once(shard)
        except OSError as error:
            # When its provider of credentials fails, pyarrow sends S3 unsigned requests. So a
            # refusal is about the file only if its folder is still open to us.
            if self.kind == "s3" and "ACCESS_DENIED" in str(error):
                try:
                    self.stat(urls.parent(shard.url)[0])
                except OSError:
                    raise CredentialsError(error) from None
            raise

    def entries(self, folder: str) -> Entries:
        path = self.path(folder)
        listed = self.fs.get_file_info(pafs.FileSelector(path, allow_not_found=True))
        # Keys that go on with a second slash show as the folder itself.
        names = ("" if f.path.rstrip("/") == path.rstrip("/") else f.base_name for f in listed)
        return by_name(folder, zip(names, map(self._info, listed), strict=True))

    def read(self, shard: Shard, start: int, stop: int) -> bytes | memoryview:
        path = self.path(shard.url)
        try:
            if self.kind == "s3":
                data = self._open_files(path, shard.id).read_at(stop - start, start)
            else:
                with self.fs.open_input_file(path) as file:
                    data = file.read_at(stop - start, start)
        except OSError:
            self.check_once(shard)  # If the file has changed, report that instead.
            raise
        return self.confirmed(shard, data, stop - start)

    def read_file(self, url: str) -> bytes:
        with self.fs.open_input_file(self.path(url)) as file:
            if len(data := file.read()) != file.size():
                raise OSError("the reply was cut short")
            return data

    def upload(self, url: str, file: IO[bytes]) -> None:
        if self.kind not in _OBJECT_STORES:
            wrapped = ArrowFSWrapper(self.fs, skip_instance_cache=True)
            return FsspecStore(wrapped, self.policy).upload(self.path(url), file)
        size = os.fstat(file.fileno()).st_size
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""

        def send() -> None:
            with self.fs.open_output_stream(self.path(url), compression=None) as stream:
                stream.write(data)

        # Arrow commits even a stream that was interrupted, so send it where Ctrl-C cannot land.
        with ThreadPoolExecutor(1, "wdsray-upload") as pool:
            pool.submit(send).result()

    def delete(self, url: str) -> None:
        self.fs.delete_file(self.path(url))


class FsspecStore(Store):
    """An fsspec file system."""

    def __init__(self, fs: Any, policy: RetryPolicy) -> None:
        super().__init__(policy)
        self.fs, self.origin = fs, origin(fs)

    def _info(self, found: dict[str, Any]) -> FileInfo | None:
        if found["type"] == "directory":
            return None
        facts = {name.lower().replace("_", ""): value for name, value in found.items() if value}
        times = ("mtime", "lastmodified", "updated", "modify", "created")
        when = next((facts[name] for name in times if name in facts), 0)
        when = when.timestamp() if isinstance(when, datetime) else when
        mtime = round(when, 6) if isinstance(when, int | float) else 0
        version = facts.get("etag") or facts.get("blobid") or mtime or when
        return FileInfo(int(found["size"]), digest(str(version).strip('"'), 8), mtime)

    def stat(self, url: str) -> FileInfo | None:
        self.fs.invalidate_cache()
        return self._info(self.fs.info(url))

    def entries(self, folder: str) -> Entries:
        self.fs.invalidate_cache()
        own = self.fs._strip_protocol(folder).strip("/")
        listed = ((found["name"].strip("/"), found) for found in self.fs.ls(folder, detail=True))
        inside = ((os.path.basename(path), self._info(f)) for path, f in listed if path != own)
        return by_name(folder, inside)

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        data = self.fs.cat_file(shard.url, start=start, end=stop)
        return self.confirmed(shard, data, stop - start)

    def read_file(self, url: str) -> bytes:
        return self.fs.cat_file(url)

    def upload(self, url: str, file: IO[bytes]) -> None:
        path = self.fs._strip_protocol(url)
        if folder := os.path.dirname(path):
            self.fs.makedirs(folder, exist_ok=True)
        target = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
        # The default `mv` copies too, but takes a name such as "run[1]" for a glob.
        move = self.fs.cp_file if type(self.fs).mv is AbstractFileSystem.mv else self.fs.mv
        file.seek(0)
        try:
            with self.fs.open(target, "wb") as stream:
                shutil.copyfileobj(file, stream, 8 << 20)
            move(target, path)
        finally:
            with suppress(OSError):
                self.delete(target)

    def delete(self, url: str) -> None:
        if self.stat(url):
            self.fs.rm_file(url)


def from_url(root: urls.Parts, policy: RetryPolicy) -> Store:
    """The store for a scheme that wdsray has no client for."""
    if root.scheme in ("hdfs", "viewfs"):
        return ArrowStore(pafs.FileSystem.from_uri(str(root))[0], policy)
    try:
        fsspec.get_filesystem_class(root.scheme)
    except (ValueError, ImportError) as error:
        raise WdsrayError(f"Cannot open {root.scheme}:// URLs: {error}") from None
    return FsspecStore(fsspec.url_to_fs(str(root))[0], policy)


def wrap(fs: Any, policy: RetryPolicy) -> Store:
    """The store for a user's file system."""
    if isinstance(fs, pafs.PyFileSystem) and isinstance(fs.handler, pafs.FSSpecHandler):
        fs = fs.handler.fs
    if isinstance(fs, ArrowFSWrapper):
        fs = fs.fs
    return (ArrowStore if isinstance(fs, pafs.FileSystem) else FsspecStore)(fs, policy)


def origin(fs: Any) -> str:
    """A file system's `Store.origin`. It is part of every stamp, so it must never change."""
    return digest(_describe(fs), 6)


def _describe(value: Any) -> str:
    """A file system's server and root folder as text, without secrets, the same in any process."""
    if isinstance(value, pafs.SubTreeFileSystem):
        return _describe([value.base_path, value.base_fs])
    if isinstance(value, pafs.FileSystem):
        names = ("endpoint_override", "host", "port", "account_name")
        inner = getattr(getattr(value, "handler", None), "fs", None)
        settings = next((made for made in value.__reduce__()[1][:1] if isinstance(made, dict)), {})
        return _describe([value.type_name, inner, *map(settings.get, names)])
    if hasattr(value, "storage_options"):
        return _describe([type(value).__name__, value.storage_args, value.storage_options])
    if isinstance(value, dict):
        return _describe([[k, value[k]] for k in sorted(value) if not _SECRET.search(k)])
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_describe, value))}]"
    return str(value) if isinstance(value, str | int | os.PathLike) else type(value).__name__
