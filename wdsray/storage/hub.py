"""The Hugging Face Hub. Listing calls its API, reading does not, and fsspec writes."""

from __future__ import annotations

import hashlib
import re
from typing import Any
from urllib.parse import quote, unquote, urljoin

from wdsray.storage import urls
from wdsray.storage.retry import Refused
from wdsray.storage.store import Info, Shard, digest
from wdsray.storage.web import Reply, WebStore, hub_endpoint, on_hub

_URL = re.compile(
    r"(?:(datasets|spaces|models)/)?+([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/?(.*)"
)
_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"


class HubStore(WebStore):
    """`hf://datasets/owner/name@revision/path`. A file's version is its id in Git."""

    lists = True
    origin = digest("[HfFileSystem,[],[]]", 6)  # The same stamps as through fsspec.

    def address(self, url: str) -> str:
        kind, name, revision, path = _parse(url)
        repository = f"{kind}/{name}".removeprefix("models/")
        return f"{hub_endpoint()}/{repository}/resolve/{revision}/{quote(path)}"

    def confirm(self, shard: Shard, reply: Reply) -> None:
        """The Hub names the version when it redirects, and then the target never changes."""
        own = on_hub(reply.url or "") and reply.headers.get("ETag")
        if tag := reply.headers.get("X-Linked-Etag") or own:
            tag = tag.removeprefix("W/").strip('"')
            pointer = _POINTER.format(tag, shard.size)  # What Git holds in place of a large file.
            blob = hashlib.sha1(f"blob {len(pointer)}\0{pointer}".encode()).hexdigest()
            if shard.version not in (digest(tag, 8), digest(blob, 8)):
                self.check_once(shard)

    def stat(self, url: str) -> Info | None:
        kind, name, revision, path = _parse(url)
        api = f"{hub_endpoint()}/api/{kind}/{name}/paths-info/{revision}"
        found = self._call("POST", api, {"paths": [path]}) if path else []
        return _info(found[0]) if found else None

    def entries(self, folder: str) -> dict[str, Info | None]:
        kind, name, revision, path = _parse(folder)
        api = f"{hub_endpoint()}/api/{kind}/{name}/tree/{revision}/{quote(path)}".rstrip("/")
        return {item["path"].rpartition("/")[2]: _info(item) for item in self._call("GET", api)}

    def _call(self, method: str, url: str, json: Any = None) -> list[dict[str, Any]]:
        """The items on all pages of an answer."""
        items: list[dict[str, Any]] = []
        while url:
            with self.request(method, url, json=json) as reply:
                items += reply.json()
                more = re.search(r'<([^>]*)>; *rel="next"', reply.headers.get("Link", ""))
            url = urljoin(url, more[1]) if more else ""
        return items


def _parse(url: str) -> tuple[str, str, str, str]:
    if not (match := _URL.fullmatch(urls.split(url).path)):
        raise Refused("write it as hf://datasets/owner/name/path, with @revision after the name")
    revision = quote(unquote(match[3] or "main"), safe="")
    return match[1] or "models", match[2], revision, match[4].strip("/")


def _info(item: dict[str, Any]) -> Info | None:
    return Info(item["size"], digest(item["oid"], 8), 0) if item["type"] == "file" else None
