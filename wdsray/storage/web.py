"""Files on HTTP servers and the Hugging Face Hub.

Replies say which version they are from, so no read needs a HEAD. The client is urllib3, because
obstore's passes headers on to other hosts, refuses a short 206, and shows neither where a redirect
led nor `Retry-After`.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import threading
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse as Reply

from wdsray.common.concurrency import THREADS
from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError
from wdsray.storage import urls
from wdsray.storage.cache import Cache, cache_home
from wdsray.storage.retry import (
    CredentialsError,
    HttpError,
    PermanentError,
    RangeIgnored,
    RetryPolicy,
)
from wdsray.storage.store import Entries, FileInfo, Shard, Store, check_version

_DENIED = 400, 401, 403
_HUB_URL = re.compile(
    r"(?:(datasets|spaces|models)/)?+([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/?(.*)"
)
_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"

# urllib3 logs URLs with their signatures, so silence it while it serves us.
_thread = threading.local()
for _name in ("urllib3.connectionpool", "urllib3.connection"):
    logging.getLogger(_name).addFilter(lambda _: not getattr(_thread, "quiet", False))


class WebStore(Store):
    """`http://` and `https://`, read-only."""

    lists = False

    def __init__(self, policy: RetryPolicy, headers: urls.Headers, cache_dir: str | None) -> None:
        super().__init__(policy)
        self._headers, self._cache_dir = headers, cache_dir
        self._pool = lru_cache(64)(self._new_pool)
        self._targets: dict[str, str] = {}  # Where each shard's redirects last led.
        self._stale: dict[str, str] = {}  # Each shard's last link from the Hub that failed.
        self._rangeless: set[str] = set()  # The shards whose server ignores Range.
        self._resolving = [threading.Lock() for _ in range(256)]  # By a shard id's first byte.

    def address(self, url: str) -> str:
        """Where to ask for a file."""
        return url

    def has_quota(self, url: str) -> bool:
        return on_hub(self.address(url))

    def confirm(self, shard: Shard, reply: Reply) -> None:
        """Raise ShardError unless the reply is from this version."""
        info = _info(reply, shard.size)
        if info.version == digest("", 8) != shard.version:  # A 206 may omit Last-Modified.
            return self.check_once(shard)
        check_version(shard, info)

    def confirm_link(self, shard: Shard, reply: Reply) -> None:
        """Check the Hub's redirect, if the replies to its link will not name the version."""

    def stat(self, url: str) -> FileInfo | None:
        if not urls.split(url).query:  # A URL signed for GET refuses HEAD, also after a redirect.
            with self.request("HEAD", url, allow=(*_DENIED, 405, 501)) as reply:
                if reply.status == 200 and (info := _info(reply)).size >= 0:
                    return info
        with self.request("GET", url, "bytes=0-0", allow=(416,)) as reply:
            if reply.status == 200 and _info(reply).size < 0:
                return _info(reply, sum(map(len, reply.stream(1 << 20))))
            if reply.status == 206 and _info(reply).size < 0:
                raise PermanentError("the server does not say how large the file is")
            return _info(reply, 0)

    def read(self, shard: Shard, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:  # A server may send less than it was asked for.
            with self._download(shard, f"bytes={start}-{stop - 1}") as reply:
                if reply.status == 200 and stop - start < shard.size:
                    raise RangeIgnored
                sent = reply.headers.get("Content-Range", f"bytes {start}-")
                if reply.status == 416 or not sent.startswith(f"bytes {start}-"):
                    raise PermanentError("the server did not send the range that was asked for")
                parts.append(reply.read()[: stop - start])
            if not parts[-1]:
                raise OSError("the server sent an empty reply")
            start += len(parts[-1])
        return b"".join(parts)

    def stream(self, shard: Shard) -> Generator[bytes, None, None]:
        with self._download(shard, "") as reply:
            size = 0
            for chunk in reply.stream(1 << 20):
                size += len(chunk)
                yield chunk
        if size != shard.size:
            raise OSError(f"got {size:,} bytes instead of {shard.size:,}")
        self.check_once(shard)

    def read_file(self, url: str) -> bytes:
        with self.request("GET", self.address(url), allow=_DENIED) as reply:
            # Buckets answer 403 for a missing file, and for one that a signature does not cover.
            if reply.status != 200:
                raise FileNotFoundError
            return reply.read()

    def _download(self, shard: Shard, span: str) -> AbstractContextManager[Reply]:
        """A reply with this Range."""
        return (self._from_link if self.has_quota(shard.url) else self._from_target)(shard, span)

    @contextmanager
    def _from_link(self, shard: Shard, span: str) -> Iterator[Reply]:
        """The Hub counts each request for a signed link, so a node's processes share the link."""
        with self._resolving[int(shard.id[:2], 16)]:
            if not (link := self._targets.get(shard.id)):
                resolve, stale = partial(self._resolve, shard), self._stale.get(shard.id)
                link = Cache(self._cache_dir, 0).link(shard.id, resolve, stale)
                self._targets[shard.id] = link
        with ExitStack() as stack:
            try:
                reply = stack.enter_context(self.request("GET", link, span, allow=(416,)))
            except Exception as error:
                gone = isinstance(error, FileNotFoundError)
                status = 404 if gone else getattr(error, "status", 0)
                # A busy server is no reason to ask for another link.
                if status < 429 and self._targets.get(shard.id) == link:
                    self._stale[shard.id] = link
                    self._targets.pop(shard.id, None)
                if status in (*_DENIED, 404) and link != self.address(shard.url):
                    raise CredentialsError(f"the Hub's link gave {error}") from None
                raise
            self.confirm(shard, reply)
            yield reply

    def _resolve(self, shard: Shard) -> str:
        """A link that is good for any range. Asked with a Range, the Hub may sign only that one."""
        with self.request("HEAD", self.address(shard.url), as_far_as_link=True) as reply:
            self.confirm_link(shard, reply)
            return reply.url or ""

    @contextmanager
    def _from_target(self, shard: Shard, span: str) -> Iterator[Reply]:
        """Ask where the shard's redirects last led, if that works."""
        with ExitStack() as stack:
            # One request goes first. It spares the others the redirects and, on a server without
            # ranges, a download each.
            with self._resolving[int(shard.id[:2], 16)]:
                if span and shard.id in self._rangeless:
                    raise RangeIgnored
                if not (target := self._targets.get(shard.id)):
                    asking = self.request("GET", self.address(shard.url), span, allow=(416,))
                    self.confirm(shard, reply := stack.enter_context(asking))
                    self._targets[shard.id] = reply.url or ""
                    if reply.status == 200 and span not in ("", f"bytes=0-{shard.size - 1}"):
                        self._rangeless.add(shard.id)
            if target:
                try:
                    reply = stack.enter_context(self.request("GET", target, span, allow=(416,)))
                except Exception as error:
                    if self._targets.get(shard.id) == target:
                        self._targets.pop(shard.id, None)
                    gone = isinstance(error, FileNotFoundError)
                    expired = gone or getattr(error, "status", 0) in _DENIED
                    if not expired or target == self.address(shard.url):
                        raise
                    reply = stack.enter_context(self._from_target(shard, span))
                self.confirm(shard, reply)
            yield reply

    @contextmanager
    def request(
        self,
        method: str,
        url: str,
        span: str = "",
        allow: tuple[int, ...] = (),
        json: Any = None,
        as_far_as_link: bool = False,
    ) -> Iterator[Reply]:
        """The reply at the end of any redirects. Its `url` says where that is.

        With `as_far_as_link`, it is the redirect to the Hub's signed link, which is not followed.
        """
        linked: dict[str, str] = {}  # The Hub names a file's version in the redirect.
        for _ in range(10):
            reply = self._send(method, url, span, json)
            try:
                if target := reply.get_redirect_location():
                    url = urljoin(url, target)  # Only a relative one keeps the user and password.
                elif reply.status not in (200, 206, *allow):
                    raise _fault(reply, url)
                if not target or (as_far_as_link and not on_hub(url) and "/resolve/" not in url):
                    reply.url = url
                    reply.headers.update(linked)
                    yield reply
                    return
                linked |= {k: v for k, v in reply.headers.items() if k.lower() == "x-linked-etag"}
            finally:
                if reply.length_remaining is not None and reply.length_remaining <= 4096:
                    reply.drain_conn()
                else:
                    reply.close()
                reply.release_conn()
        raise PermanentError("the server redirects without end")

    def _send(self, method: str, url: str, span: str, json: Any) -> Reply:
        parts, origin = urls.split(url), urls.origin(url)
        headers = urllib3.HTTPHeaderDict()
        if on_hub(url) and (token := _hub_token()):
            headers["Authorization"] = f"Bearer {token}"
        for host, name, value in self._headers:
            if host == origin or (host.startswith("hf://") and on_hub(url)):
                headers[name] = value
        headers.update({"Accept-Encoding": "identity"} | ({"Range": span} if span else {}))
        if parts.user:
            user = parts.user if ":" in parts.user else f"{parts.user}:"
            headers.update(urllib3.make_headers(basic_auth=unquote(user)))
        _thread.quiet = True
        try:
            return self._pool(parts.scheme, parts.path.partition("/")[0]).request(
                method,
                str(parts._replace(user="")),
                headers=headers,
                json=json,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
        except urllib3.exceptions.SSLError as error:
            raise (PermanentError if "CERTIFICATE" in str(error) else OSError)(str(error)) from None
        finally:
            _thread.quiet = False

    def _new_pool(self, scheme: str, host: str) -> urllib3.PoolManager:
        options: dict = {"maxsize": 2 * THREADS, "timeout": self.policy.timeout, "retries": False}
        proxy = getproxies().get(scheme)
        if not proxy or re.match(r"localhost\b|127\.|\[::1]", host) or proxy_bypass(host):
            return urllib3.PoolManager(**options)
        parts = urls.split(proxy if "://" in proxy else f"http://{proxy}")
        login = urllib3.make_headers(proxy_basic_auth=unquote(parts.user) or None)
        return urllib3.ProxyManager(str(parts._replace(user="")), proxy_headers=login, **options)


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def on_hub(url: str) -> bool:
    return urls.origin(url) == urls.origin(hub_endpoint())


def _hub_token() -> str:
    """From huggingface_hub, which renews tokens. Without it, from the variable or the file."""
    if find_spec("huggingface_hub"):
        from huggingface_hub import get_token

        try:
            return get_token() or ""
        except Exception as error:
            raise CredentialsError(error) from None
    home = os.environ.get("HF_HOME") or cache_home() / "huggingface"
    file = Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
    return (os.environ.get("HF_TOKEN") or (file.read_text() if file.is_file() else "")).strip()


def _fault(reply: Reply, url: str) -> Exception:
    # The Hub says when its rate limit resets in a header of its own.
    reset = re.search(r"\bt=(\d+)", reply.headers.get("RateLimit", ""))
    after = float(reset[1]) if reset and reply.status == 429 else 0
    with suppress(urllib3.exceptions.InvalidHeader):
        after = urllib3.Retry().get_retry_after(reply) or after
    error = HttpError(reply.status, reply.read(2048).decode(errors="replace"), after)
    if on_hub(url) and reply.status in (401, 403) and "expired" not in str(error).lower():
        return WdsrayError(
            f"The Hub refused {urls.redact(url)!r}: {error}\nFix: check the name. For a private or "
            "gated repository, accept its terms and set HF_TOKEN on every node"
        )
    return FileNotFoundError(str(error)) if reply.status in (404, 410) else error


def _info(reply: Reply, default_size: int = -1) -> FileInfo:
    """What a reply's headers say of the whole file."""
    headers = reply.headers
    size = headers.get("Content-Length" if reply.status == 200 else "Content-Range", "")
    size = size.rpartition("/")[2]
    modified, mtime = headers.get("Last-Modified", ""), 0.0
    with suppress(ValueError):
        mtime = parsedate_to_datetime(modified).timestamp()
    version = headers.get("ETag", modified).removeprefix("W/")
    return FileInfo(int(size) if size.isdigit() else default_size, digest(version, 8), mtime)


class HubStore(WebStore):
    """`hf://datasets/owner/name@revision/path`. A file's version is its id in Git.

    Listing calls the Hub's API, and reading does not. Writing goes through fsspec instead.
    """

    lists = True
    origin = digest("[HfFileSystem,[],[]]", 6)  # The same stamps as through fsspec.

    def address(self, url: str) -> str:
        kind, name, revision, path = _parse_hub_url(url)
        repository = f"{kind}/{name}".removeprefix("models/")
        return f"{hub_endpoint()}/{repository}/resolve/{revision}/{quote(path)}"

    def confirm(self, shard: Shard, reply: Reply) -> None:
        """Check the version that the Hub's redirect names. What it redirects to never changes."""
        own = on_hub(reply.url or "") and reply.headers.get("ETag")
        if tag := reply.headers.get("X-Linked-Etag") or own:
            tag = tag.removeprefix("W/").strip('"')
            pointer = _POINTER.format(tag, shard.size)  # What Git holds in place of a large file.
            blob = hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
            if shard.version not in (digest(tag, 8), digest(blob, 8)):
                self.check_once(shard)

    confirm_link = confirm

    def stat(self, url: str) -> FileInfo | None:
        kind, name, revision, path = _parse_hub_url(url)
        api = f"{hub_endpoint()}/api/{kind}/{name}/paths-info/{revision}"
        found = self._call("POST", api, {"paths": [path]}) if path else []
        return _hub_info(found[0]) if found else None

    def entries(self, folder: str) -> Entries:
        kind, name, revision, path = _parse_hub_url(folder)
        api = f"{hub_endpoint()}/api/{kind}/{name}/tree/{revision}/{quote(path)}".rstrip("/")
        return {item["path"].rpartition("/")[2]: _hub_info(item) for item in self._call("GET", api)}

    def _call(self, method: str, url: str, json: Any = None) -> list[dict[str, Any]]:
        """The items on all pages of an answer."""
        items: list[dict[str, Any]] = []
        while url:
            with self.request(method, url, json=json) as reply:
                items += reply.json()
                more = re.search(r'<([^>]*)>; *rel="next"', reply.headers.get("Link", ""))
            url = urljoin(url, more[1]) if more else ""
        return items


def _parse_hub_url(url: str) -> tuple[str, str, str, str]:
    if not (match := _HUB_URL.fullmatch(urls.split(url).path)):
        raise PermanentError(
            "write it as hf://datasets/owner/name/path, with @revision after the name"
        )
    revision = quote(unquote(match[3] or "main"), safe="")
    return match[1] or "models", match[2], revision, match[4].strip("/")


def _hub_info(item: dict[str, Any]) -> FileInfo | None:
    return FileInfo(item["size"], digest(item["oid"], 8), 0) if item["type"] == "file" else None
