"""Enough of the Hugging Face Hub, Google Cloud Storage and Azure to list and read a folder."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote, unquote, urlencode

from tests.support.servers import FileServer, Reply

REPO = "datasets/lab/screen"
_EMPTY_BLOB = {
    "ETag": '"0"',
    "Last-Modified": "Tue, 14 Nov 2023 22:13:20 GMT",
    "Content-Length": "0",
}


def _json(value, **headers) -> Reply:
    return 200, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


@dataclass
class Cdn(FileServer):
    """Serves only links that carry the current signature, and the range if one was signed."""

    signature: int = 0

    def answer(self, method, path, headers, body):
        signed = dict(parse_qsl(path.partition("?")[2]))
        other_range = "Range" in signed and signed["Range"] != headers.get("range")
        if signed.get("Signature") != str(self.signature) or other_range:
            return 403, {}, b"<Error><Code>AccessDenied</Code></Error>"
        return super().answer(method, path, headers, body)


@dataclass
class Hub(FileServer):
    """One repository. Tars are large files, which it sends from `cdn`; it sends others itself."""

    cdn: Cdn | None = None
    token: str | None = None
    page: int = 1000

    def calls(self, kind: str) -> int:
        return sum(kind in path for _, path in self.log)

    def _describe(self, name):
        if (self.folder / name).is_dir():
            return {"type": "directory", "oid": "0" * 40, "size": 0, "path": name}
        data = blob = (self.folder / name).read_bytes()
        item = {"type": "file", "size": len(data), "path": name}
        if name.endswith(".tar"):
            sha = hashlib.sha256(data).hexdigest()
            lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{sha}"]
            blob = "\n".join([*lines, f"size {len(data)}", ""]).encode()
            item["lfs"] = {"oid": sha, "size": len(data), "pointerSize": len(blob)}
        return item | {"oid": hashlib.sha1(b"blob %d\0%b" % (len(blob), blob)).hexdigest()}

    def answer(self, method, path, headers, body):
        if path == "/oauth/token":
            return _json({"access_token": self.token, "expires_in": 30 * 86_400})
        if self.token and headers.get("authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b"Access to this dataset is restricted."
        path, _, query = path.partition("?")
        if not (match := re.fullmatch(rf"(?:/api)?/{REPO}(?:/([\w-]+)/[^/]+/?(.*))?", path)):
            return 404, {}, b""
        verb, name = match[1], unquote(match[2] or "")
        if verb in (None, "revision"):
            return _json({"id": "lab/screen", "sha": "1" * 40})
        if verb == "paths-info":
            is_json = body.startswith(b"{")
            names = (
                json.loads(body)["paths"] if is_json else [dict(parse_qsl(body.decode()))["paths"]]
            )
            return _json([self._describe(name) for name in names if (self.folder / name).exists()])
        if not (self.folder / name).exists():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if verb == "tree":
            start = int(dict(parse_qsl(query)).get("cursor", 0))
            files, stop = sorted((self.folder / name).iterdir()), start + self.page
            more = {"Link": f'<{self.endpoint}{path}?cursor={stop}>; rel="next"'}
            items = [self._describe(str(f.relative_to(self.folder))) for f in files[start:stop]]
            return _json(items, **(more if files[stop:] else {}))
        item = self._describe(name)
        if "lfs" in item:
            signed = {"Signature": self.cdn.signature, "Range": headers.get("range", "")}
            link = self.cdn.url(f"{quote(name)}?{urlencode(signed)}")
            return 302, {"Location": link, "X-Linked-Etag": f'"{item["lfs"]["oid"]}"'}, b""
        status, reply, data = super().answer(method, "/" + quote(name), headers, body)
        return status, reply | {"ETag": f'"{item["oid"]}"'}, data


@dataclass
class Gcs(FileServer):
    """The bucket "bucket", through both the JSON and the XML API."""

    def url(self, name=""):
        host = self.endpoint.removeprefix("http://")
        return f"gs://anonymous@bucket/{name}?endpoint_override={host}&scheme=http"

    def _describe(self, file):
        # Two seconds early, as in FileServer's replies.
        created = datetime.fromtimestamp(file.stat().st_mtime_ns // 10**6 / 1000 - 2, UTC)
        return {
            "name": str(file.relative_to(self.folder)),
            "bucket": "bucket",
            "size": str(file.stat().st_size),
            "generation": "1",
            "timeCreated": created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        }

    def answer(self, method, path, headers, body):
        place, _, query = path.partition("?")
        if not (match := re.search(r"/storage/v1/b/bucket(/o/?(.*))?", place)):
            return super().answer(method, path, headers, body)
        if not match[1]:
            return _json({"name": "bucket"})
        if not match[2]:
            files = sorted((self.folder / dict(parse_qsl(query)).get("prefix", "")).glob("*"))
            return _json({"items": [self._describe(file) for file in files if file.is_file()]})
        if "alt=media" in query:
            return super().answer(method, "/" + match[2], headers, body)
        file = self.folder / unquote(match[2])
        return _json(self._describe(file)) if file.is_file() else (404, {}, b"{}")


@dataclass
class Azure(FileServer):
    """The container "bucket". Each folder also has an empty blob of its name, as from blobfuse."""

    @property
    def env(self):
        values = {"ENDPOINT": self.endpoint, "ACCOUNT_NAME": "lab", "ACCOUNT_KEY": "dGVzdGluZw=="}
        return {f"AZURE_STORAGE_{name}": value for name, value in values.items()}

    def url(self, name=""):
        return f"az://bucket/{name}"

    def answer(self, method, path, headers, body):
        if "comp=list" not in path:
            if (self.folder / unquote(path).removeprefix("/bucket/")).is_dir():
                return 200, _EMPTY_BLOB, b""
            return super().answer(method, path, headers, body)
        prefix, blobs = dict(parse_qsl(path.partition("?")[2])).get("prefix", ""), ""
        for file in sorted((self.folder / prefix).glob("*")):
            _, facts, _ = self.answer("HEAD", f"/bucket/{prefix}{file.name}", {}, b"")
            facts = facts | {"Content-Type": "application/x-tar"}
            facts["Etag"] = facts.pop("ETag").strip('"')
            properties = "".join(f"<{name}>{value}</{name}>" for name, value in facts.items())
            name = f"<Name>{prefix}{file.name}</Name>"
            blobs += f"<Blob>{name}<Properties>{properties}</Properties></Blob>"
            if file.is_dir():
                blobs += f"<BlobPrefix><Name>{prefix}{file.name}/</Name></BlobPrefix>"
        return 200, {}, f"<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>".encode()
