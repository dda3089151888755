"""Files on HTTP servers. Every reply says which version it is from, so no read needs a HEAD."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse as Reply

from wdsray.storage import urls
from wdsray.storage.retry import RangeIgnored, Refused
from wdsray.storage.store import THREADS, Info, Shard, Store, digest, expect

_PASSING = {408, 425, 429, *range(500, 600)} - {501}
_ABSENT = (404, 410)

# urllib3 logs URLs with their signatures, so silence it while it serves us.
_thread = threading.local()
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda _: not getattr(_thread, "quiet", False))


class WebStore(Store):
    lists = False

    def __init__(self, retries: int, timeout: float) -> None:
        super().__init__(retries, timeout)
        self._pool = lru_cache(64)(self._new_pool)
        self._has_ranges: dict[str, bool] = {}  # By folder, once a reply has shown it.
        self._first_read = threading.Lock()

    def stat(self, url: str) -> Info | None:
        if not urls.split(url).query:  # A URL signed for GET refuses HEAD, also after a redirect.
            with self._request("HEAD", url, allow=(*_ABSENT, 400, 401, 403, 405, 501)) as reply:
                if reply.status in _ABSENT:
                    return None
                if reply.status == 200 and (info := _info(reply)).size >= 0:
                    return info
        with self._request("GET", url, "bytes=0-0", allow=(*_ABSENT, 416)) as reply:
            if reply.status in _ABSENT:
                return None
            if reply.status == 200 and _info(reply).size < 0:
                return _info(reply, sum(map(len, reply.stream(1 << 20))))
            if reply.status == 206 and _info(reply).size < 0:
                raise Refused("the server does not say how large the file is")
            return _info(reply, 0)

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        folder = urls.split(shard.url).path.rpartition("/")[0]
        # One request goes first, or a server without ranges would start a download for each.
        with nullcontext() if folder in self._has_ranges else self._first_read:
            if folder not in self._has_ranges:
                return self._read(shard, start, stop, folder)
        if not self._has_ranges[folder]:
            raise RangeIgnored
        return self._read(shard, start, stop, folder)

    def _read(self, shard: Shard, start: int, stop: int, folder: str) -> bytes:
        with self._request("GET", shard.url, f"bytes={start}-{stop - 1}", allow=(416,)) as reply:
            expect(shard, _info(reply, shard.size))
            if reply.status == 200 and stop - start < shard.size:
                self._has_ranges[folder] = False
                raise RangeIgnored
            if reply.status != 200:
                if not reply.headers.get("Content-Range", "").startswith(f"bytes {start}-"):
                    raise Refused("the server sent another range than the one asked for")
                self._has_ranges[folder] = True
            return self.complete(shard, reply.read(), stop - start)

    def stream(self, shard: Shard) -> Generator[bytes, None, None]:
        with self._request("GET", shard.url) as reply:
            expect(shard, _info(reply, shard.size))
            size = 0
            for chunk in reply.stream(1 << 20):
                size += len(chunk)
                yield chunk
        if size != shard.size:
            raise OSError(f"got {size:,} bytes instead of {shard.size:,}")
        self.check(shard)

    def verify(self, shard: Shard) -> None:
        """Each reply was checked as it came."""

    def read_file(self, url: str) -> bytes | None:
        # Buckets answer 403 for a missing file, and for one that a signature does not cover.
        with self._request("GET", url, allow=(*_ABSENT, 400, 401, 403)) as reply:
            return reply.read() if reply.status == 200 else None

    @contextmanager
    def _request(
        self, method: str, url: str, span: str = "", allow: tuple[int, ...] = ()
    ) -> Iterator[Reply]:
        for _ in range(10):
            reply = self._send(method, url, span)
            try:
                if not (target := reply.get_redirect_location()):
                    if reply.status not in (200, 206, *allow):
                        fault = OSError if reply.status in _PASSING else Refused
                        raise fault(f"the server answered {reply.status}")
                    yield reply
                    return
                url = urljoin(url, target)  # Only a relative target keeps the credentials.
            finally:
                if reply.length_remaining is not None and reply.length_remaining <= 4096:
                    reply.drain_conn()
                else:
                    reply.close()
                reply.release_conn()
        raise Refused("the server redirects without end")

    def _send(self, method: str, url: str, span: str) -> Reply:
        parts = urls.split(url)
        headers = {"Accept-Encoding": "identity"} | ({"Range": span} if span else {})
        if parts.user:
            user = parts.user if ":" in parts.user else f"{parts.user}:"
            headers |= urllib3.make_headers(basic_auth=unquote(user))
        _thread.quiet = True
        try:
            return self._pool(parts.scheme, parts.path.partition("/")[0]).urlopen(
                method,
                str(parts._replace(user="")),
                headers=headers,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except (ValueError, urllib3.exceptions.SSLError) as error:
            if isinstance(error, ValueError) or "CERTIFICATE" in str(error):
                raise Refused(str(error)) from None
            raise
        finally:
            _thread.quiet = False

    def _new_pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        options: dict = {"maxsize": 2 * THREADS, "timeout": self.timeout, "retries": False}
        proxy = getproxies().get(scheme)
        if not proxy or re.match(r"localhost\b|127\.|\[::1]", host) or proxy_bypass(host):
            return urllib3.PoolManager(**options)
        parts = urls.split(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(parts.user) or None)
        return urllib3.ProxyManager(str(parts._replace(user="")), proxy_headers=login, **options)


def _info(reply: Reply, default_size: int = -1) -> Info:
    """What a reply's headers say of the whole file."""
    headers = reply.headers
    size = headers.get("Content-Length" if reply.status == 200 else "Content-Range", "")
    size = size.rpartition("/")[2]
    modified, mtime = headers.get("Last-Modified", ""), 0.0
    with suppress(ValueError):
        mtime = parsedate_to_datetime(modified).timestamp()
    version = headers.get("ETag", modified).removeprefix("W/")
    return Info(int(size) if size.isdigit() else default_size, digest(version, 8), mtime)
