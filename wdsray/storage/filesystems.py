"""File systems of pyarrow and fsspec: those that users pass, and what obstore cannot serve."""

from __future__ import annotations

import mmap
import os
import pickle
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import IO, Any

import pyarrow.fs as pafs

from wdsray.storage import urls
from wdsray.storage.retry import RetryPolicy
from wdsray.storage.store import Info, Shard, Store, digest, expect

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "az"}  # An upload there is atomic.
_SECRET = re.compile("key|secret|token|password|credential|session", re.IGNORECASE)


class ArrowStore(Store):
    def __init__(self, fs: Any, policy: RetryPolicy) -> None:
        super().__init__(policy)
        base, self._own = fs, {os.getpid(): fs}
        while isinstance(base, pafs.SubTreeFileSystem):
            base = base.base_fs
        self.kind, self.origin = base.type_name, origin(fs)
        # Opening an object on S3 costs a request and holds nothing, so those stay open.
        self._kept = lru_cache(16384)(lambda path, *_: self.fs.open_input_file(path))

    @property
    def fs(self) -> Any:
        """A forked child gets a copy, or it would share its parent's connections."""
        if os.getpid() not in self._own:
            self._own[os.getpid()] = pickle.loads(pickle.dumps(next(iter(self._own.values()))))
        return self._own[os.getpid()]

    def path(self, url: str) -> str:
        scheme, _, path, _ = urls.split(url)
        return "/" + path.partition("/")[2] if scheme in ("hdfs", "viewfs") else path

    def _info(self, found: Any) -> Info | None:
        if not found.is_file:
            return None
        nanoseconds = found.mtime_ns or 0
        if self.kind == "s3":  # A listing may have milliseconds, but a HEAD never has.
            nanoseconds -= nanoseconds % 10**9
        # Replies from GCS have whole seconds, so a rewrite within one would not show.
        mtime = nanoseconds // 10**9 if self.kind == "gcs" else nanoseconds // 1000 / 1e6
        return Info(found.size, str(nanoseconds), mtime)

    def stat(self, url: str) -> Info | None:
        return self._info(self.fs.get_file_info(self.path(url)))

    def entries(self, folder: str) -> dict[str, Info | None]:
        with suppress(NotADirectoryError):
            selector = pafs.FileSelector(self.path(folder), allow_not_found=True)
            return {found.base_name: self._info(found) for found in self.fs.get_file_info(selector)}
        return {}

    def read(self, shard: Shard, start: int, stop: int) -> bytes | memoryview:
        path = self.path(shard.url)
        try:
            if self.kind == "s3":
                data = self._kept(path, shard.id, os.getpid()).read_at(stop - start, start)
            else:
                with self.fs.open_input_file(path) as file:
                    data = file.read_at(stop - start, start)
        except OSError:
            expect(shard, self.stat(shard.url))  # A rewrite is the better explanation.
            raise
        return self.confirmed(shard, data, stop - start)

    def read_file(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError), self.fs.open_input_file(self.path(url)) as file:
            if len(data := file.read()) != file.size():
                raise OSError("the reply was cut short")
            return data
        return None

    def upload(self, url: str, file: IO[bytes]) -> None:
        path = target = self.path(url)
        if self.kind not in _OBJECT_STORES:
            if folder := os.path.dirname(path):
                self.fs.create_dir(folder)
            target = _hidden(path)
        size = os.fstat(file.fileno()).st_size
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""

        def send() -> None:
            with self.fs.open_output_stream(target, compression=None) as stream:
                stream.write(data)

        try:
            # Arrow commits a stream however it ends. In a thread, Ctrl-C cannot end it half-way.
            with ThreadPoolExecutor(1, "wdsray-upload") as pool:
                pool.submit(send).result()
            if target != path:
                self.fs.move(target, path)
        finally:
            if target != path:
                with suppress(OSError):
                    self.fs.delete_file(target)

    def delete(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self.fs.delete_file(self.path(url))


class FsspecStore(Store):
    def __init__(self, fs: Any, policy: RetryPolicy) -> None:
        super().__init__(policy)
        self.fs, self.origin = fs, origin(fs)

    def _info(self, found: dict[str, Any]) -> Info | None:
        if found["type"] == "directory":
            return None
        facts = {name.lower().replace("_", ""): value for name, value in found.items() if value}
        times = ("mtime", "lastmodified", "updated", "modify", "created")
        when = next((facts[name] for name in times if name in facts), 0)
        when = when.timestamp() if isinstance(when, datetime) else when
        mtime = round(when, 6) if isinstance(when, int | float) else 0
        version = facts.get("etag") or facts.get("blobid") or mtime or when
        return Info(int(found["size"]), digest(str(version).strip('"'), 8), mtime)

    def stat(self, url: str) -> Info | None:
        self.fs.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._info(self.fs.info(url))
        return None

    def entries(self, folder: str) -> dict[str, Info | None]:
        self.fs.invalidate_cache()
        own = self.fs._strip_protocol(folder).strip("/")
        with suppress(FileNotFoundError, NotADirectoryError):
            listed = {found["name"].strip("/"): found for found in self.fs.ls(folder, detail=True)}
            return {os.path.basename(p): self._info(f) for p, f in listed.items() if p != own}
        return {}

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        data = self.fs.cat_file(shard.url, start=start, end=stop)
        return self.confirmed(shard, data, stop - start)

    def read_file(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self.fs.cat_file(url)
        return None

    def upload(self, url: str, file: IO[bytes]) -> None:
        path = self.fs._strip_protocol(url)
        target = _hidden(path)
        self.fs.makedirs(os.path.dirname(path), exist_ok=True)
        file.seek(0)
        try:
            with self.fs.open(target, "wb") as stream:
                shutil.copyfileobj(file, stream, 8 << 20)
            self.fs.mv(target, path)
        finally:
            self.delete(target)

    def delete(self, url: str) -> None:
        if self.stat(url):
            self.fs.rm_file(url)


def wrap(fs: Any, policy: RetryPolicy) -> Store:
    """The store for a user's file system."""
    if isinstance(fs, pafs.PyFileSystem) and isinstance(fs.handler, pafs.FSSpecHandler):
        fs = fs.handler.fs
    return (ArrowStore if isinstance(fs, pafs.FileSystem) else FsspecStore)(fs, policy)


def origin(fs: Any) -> str:
    """Stamps end in this, and stamps name stored indexes, so it must never change."""
    return digest(_describe(fs), 6)


def _describe(value: Any) -> str:
    """Which server and folder a file system reaches, the same in every process."""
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


def _hidden(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
