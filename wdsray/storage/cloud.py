"""S3, Google Cloud Storage and Azure, through obstore. Each reply says which version it is from."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

from obstore.exceptions import BaseError, GenericError

from wdsray.storage import urls
from wdsray.storage.filesystems import ArrowStore
from wdsray.storage.retry import EXPIRED, HttpError, Refused, RetryPolicy
from wdsray.storage.store import Info, Shard, Store, changed, digest, expect


class CloudStore(Store):
    """One bucket. `connect` makes its client, anew when the credentials have expired."""

    def __init__(self, connect: Callable[[], Any], origin: str, policy: RetryPolicy) -> None:
        # The client makes the quick retries, except when a listing is cut short.
        super().__init__(policy._replace(retries=policy.retries // 4))
        self._connect, self._connecting, self.origin = connect, threading.Lock(), origin
        self._connected = connect()

    def info(self, meta: dict[str, Any]) -> Info:
        seconds = int(meta["last_modified"].timestamp())  # Only a listing has milliseconds.
        return Info(meta["size"], str(seconds * 10**9), seconds)

    def stat(self, url: str) -> Info | None:
        with self._client() as client:
            return self.info(client.head(_key(url))) if _key(url) else None

    def entries(self, folder: str) -> dict[str, Info | None]:
        with self._client() as client:
            listing = client.list_with_delimiter(_key(folder) or None)
        found = {meta["path"]: self.info(meta) for meta in listing["objects"]}
        found.pop(_key(folder), None)  # Some tools make an empty object for each folder.
        both = dict.fromkeys(listing["common_prefixes"]) | found
        return {path.rpartition("/")[2]: info for path, info in both.items()}

    def read(self, shard: Shard, start: int, stop: int) -> memoryview:
        info, data = self.download(shard, start, stop)
        expect(shard, info)
        return data

    def download(self, shard: Shard, start: int, stop: int) -> tuple[Info, memoryview]:
        """A range, and what the reply says of the file."""
        try:
            with self._client() as client:
                reply = client.get(_key(shard.url), options={"range": (start, stop)})
                return self.info(reply.meta), memoryview(reply.bytes())
        except FileNotFoundError:
            raise changed(shard, "has been deleted") from None
        except HttpError as error:
            if error.status == 403 and client.config.get("skip_signature"):
                self._connected = None  # This node found no keys, which is no fault of the shard's.
                raise HttpError(403, "UNAUTHENTICATED") from None
            raise (changed(shard) if error.status == 416 else error) from None

    def read_file(self, url: str) -> bytes:
        with self._client() as client:
            return bytes(client.get(_key(url)).bytes())

    def upload(self, url: str, file: IO[bytes]) -> None:
        file.seek(0)
        with self._client() as client:
            client.put(_key(url), file, chunk_size=8 << 20, max_concurrency=4)

    def delete(self, url: str) -> None:
        with self._client() as client:
            client.delete(_key(url))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        with self._connecting:
            client = self._connected = self._connected or self._connect()
        try:
            yield client
        except BaseError as error:
            text = str(error).partition("\n\nDebug source")[0]
            if not (status := re.search(r"status code: (\d{3})(.*)", text, re.DOTALL)):
                transient = isinstance(error, GenericError) and "without LOCATION" not in text
                reason = re.sub(r" in [\d.]+.?s.* - ", ": ", text)
                raise (OSError if transient else Refused)(reason) from None
            fault = HttpError(int(status[1]), status[2])
            if EXPIRED.search(str(fault)):
                self._connected = None
            raise fault from None


class GcsStore(ArrowStore):
    """Shards are read through obstore, and all else is pyarrow's.

    A version is the time of creation, which the XML API that obstore speaks does not list. And
    obstore asks the metadata service for a token before any upload, even an anonymous one.
    """

    def __init__(self, fs: Any, connect: Callable[[], Any], policy: RetryPolicy) -> None:
        super().__init__(fs, policy)
        self._objects = CloudStore(connect, self.origin, policy)

    def read(self, shard: Shard, start: int, stop: int) -> memoryview:
        info, data = self._objects.download(shard, start, stop)
        if (info.size, info.version[:-9]) != (shard.size, shard.version[:-9]):  # Whole seconds.
            self.check_once(shard)  # It may be only the metadata that has changed.
        return data


class AzureStore(CloudStore):
    def info(self, meta: dict[str, Any]) -> Info:
        version = digest(meta["e_tag"].strip('"'), 8)
        return Info(meta["size"], version, meta["last_modified"].timestamp())


def _key(url: str) -> str:
    return urls.split(url).path.partition("/")[2].strip("/")
