"""Object stores and other file systems, through pyarrow.fs or fsspec."""

from __future__ import annotations

import mmap
import os
import pickle
import re
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import cached_property, lru_cache
from typing import IO, Any
from urllib.parse import parse_qsl, unquote

import pyarrow.fs as pafs

from wdsray.errors import WdsrayError
from wdsray.storage import urls
from wdsray.storage.store import Info, Shard, Store, changed, digest

_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "az"}  # An upload there is atomic.
_SECRET = re.compile("key|secret|token|password|credential|session", re.IGNORECASE)


class ArrowStore(Store):
    def __init__(self, fs: Any, retries: int, timeout: float) -> None:
        super().__init__(retries, timeout)
        self.fs = base = fs
        while isinstance(base, pafs.SubTreeFileSystem):
            base = base.base_fs
        self.kind = base.type_name
        self.origin = digest(_describe(fs), 6)
        # Opening an object costs a request and holds nothing, so keep them open.
        self._open_object = lru_cache(16384)(lambda path, _: fs.open_input_file(path))
        self._opening = [threading.Lock() for _ in range(256)]

    def path(self, url: str) -> str:
        scheme, _, path, _ = urls.split(url)
        return "/" + path.partition("/")[2] if scheme in ("hdfs", "viewfs") else path

    def _info(self, found: Any) -> Info | None:
        if not found.is_file:
            return None
        nanoseconds = found.mtime_ns or 0
        if self.kind == "s3":  # A listing may have milliseconds, but a HEAD never has.
            nanoseconds -= nanoseconds % 10**9
        return Info(found.size, str(nanoseconds), nanoseconds // 1000 / 1e6)

    def stat(self, url: str) -> Info | None:
        return self._info(self.fs.get_file_info(self.path(url)))

    def entries(self, folder: str) -> dict[str, Info | None]:
        with suppress(NotADirectoryError):
            selector = pafs.FileSelector(self.path(folder), allow_not_found=True)
            return {found.base_name: self._info(found) for found in self.fs.get_file_info(selector)}
        return {}

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        if self.kind not in _OBJECT_STORES:
            with self.fs.open_input_file(self.path(shard.url)) as file:
                return self.complete(shard, file.read_at(stop - start, start), stop - start)
        with self._opening[int(shard.id[:2], 16)]:  # One thread opens it for all.
            file = self._open_object(self.path(shard.url), shard.id)
        if file.size() != shard.size:
            raise changed(shard)
        try:
            return self.complete(shard, file.read_at(stop - start, start), stop - start)
        except OSError as error:
            if re.search("InvalidRange|PreconditionFailed|HTTP status 41[26]", str(error)):
                raise changed(shard) from None
            raise

    def read_file(self, url: str) -> bytes | None:
        with suppress(FileNotFoundError), self.fs.open_input_file(self.path(url)) as file:
            if len(data := file.read()) != file.size():
                raise OSError("the reply was cut short")
            return data
        return None

    @cached_property
    def _writer(self) -> Any:
        """For S3, a client that retries each part rather than the whole upload."""
        if not isinstance(self.fs, pafs.S3FileSystem):
            return self.fs
        strategy = pafs.AwsDefaultS3RetryStrategy(max_attempts=self.retries + 1)
        return pafs.S3FileSystem(**_settings(self.fs) | {"retry_strategy": strategy})

    def upload(self, url: str, file: IO[bytes]) -> None:
        path = target = self.path(url)
        if self.kind not in _OBJECT_STORES:
            if folder := os.path.dirname(path):
                self.fs.create_dir(folder)
            target = _hidden(path)
        size = os.fstat(file.fileno()).st_size
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""

        def send() -> None:
            with self._writer.open_output_stream(target, compression=None) as stream:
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
    def __init__(self, fs: Any, retries: int, timeout: float) -> None:
        super().__init__(retries, timeout)
        self.fs = fs
        self.origin = digest(_describe(fs), 6)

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
        return self.complete(
            shard, self.fs.cat_file(shard.url, start=start, end=stop), stop - start
        )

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


def wrap(fs: Any, retries: int, timeout: float) -> Store:
    """The store for a user's file system."""
    if isinstance(fs, pafs.S3FileSystem):  # Each task unpickles its own; let them share one.
        return _shared(pickle.dumps(fs), retries, timeout, os.getpid())
    if isinstance(fs, pafs.PyFileSystem) and isinstance(fs.handler, pafs.FSSpecHandler):
        fs = fs.handler.fs
    return (ArrowStore if isinstance(fs, pafs.FileSystem) else FsspecStore)(fs, retries, timeout)


@lru_cache(32)
def _shared(pickled: bytes, retries: int, timeout: float, pid: int) -> Store:
    return ArrowStore(pickle.loads(pickled), retries, timeout)


def connect(root: urls.Parts, endpoint: str, retries: int, timeout: float) -> Store:
    """The store for a scheme and a bucket or host. `endpoint` is the default for S3."""
    if root.scheme in ("s3", "s3a"):
        return ArrowStore(_s3(root, endpoint, timeout), retries, timeout)
    if root.scheme in ("gs", "gcs"):  # Left alone, its client retries for 15 minutes.
        limit = "" if "retry_limit" in root.query else f"retry_limit_seconds={timeout}"
        root = root._replace(query="&".join(filter(None, [root.query, limit])))
    if root.scheme in ("gs", "gcs", "hdfs", "viewfs"):
        return ArrowStore(pafs.FileSystem.from_uri(str(root))[0], retries, timeout)
    import fsspec

    try:
        fsspec.get_filesystem_class(root.scheme)
    except (ValueError, ImportError) as error:
        raise WdsrayError(f"Cannot open {root.scheme}:// URLs: {error}") from None
    return FsspecStore(fsspec.url_to_fs(str(root))[0], retries, timeout)


def _s3(root: urls.Parts, endpoint: str, timeout: float) -> Any:
    flags = {"true": True, "false": False}
    options: dict[str, Any] = {k: flags.get(v.lower(), v) for k, v in parse_qsl(root.query)}
    if root.user == "anonymous":
        options["anonymous"] = True
    elif root.user:
        key, _, secret = root.user.partition(":")
        options |= {"access_key": unquote(key), "secret_key": unquote(secret)}
    if endpoint := options.get("endpoint_override", endpoint):
        options["endpoint_override"] = endpoint
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        options.setdefault("region", region or "us-east-1")
    elif "region" not in options:
        options["region"] = pafs.resolve_s3_region(root.path)
    return pafs.S3FileSystem(
        **options,
        connect_timeout=timeout,
        request_timeout=max(timeout, 1),  # The client counts stalls in whole seconds.
        retry_strategy=pafs.AwsDefaultS3RetryStrategy(max_attempts=0),
    )


def _settings(fs: Any) -> dict[str, Any]:
    """The arguments that an Arrow file system was made with."""
    arguments = fs.__reduce__()[1]
    return arguments[0] if arguments and isinstance(arguments[0], dict) else {}


def _describe(value: Any) -> str:
    """Which server and folder a file system reaches, the same in every process."""
    if isinstance(value, pafs.SubTreeFileSystem):
        return _describe([value.base_path, value.base_fs])
    if isinstance(value, pafs.FileSystem):
        names = ("endpoint_override", "host", "port", "account_name")
        inner = getattr(getattr(value, "handler", None), "fs", None)
        return _describe([value.type_name, inner, *map(_settings(value).get, names)])
    if hasattr(value, "storage_options"):
        return _describe([type(value).__name__, value.storage_args, value.storage_options])
    if isinstance(value, dict):
        return _describe([[k, value[k]] for k in sorted(value) if not _SECRET.search(k)])
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_describe, value))}]"
    return str(value) if isinstance(value, str | int | os.PathLike) else type(value).__name__


def _hidden(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.tmp")
