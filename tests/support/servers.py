"""An HTTP file server and an S3 server on 127.0.0.1, which count traffic and inject faults."""

from __future__ import annotations

import http.client
import logging
import mmap
import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

KEY, SECRET, REGION = "testing", "dummy-secret-key", "us-east-1"

Reply = tuple[int, dict[str, str], bytes | memoryview]


def _s3_url(endpoint: str, bucket: str, key: str) -> str:
    return f"s3://{KEY}:{SECRET}@{bucket}/{key}?endpoint_override={endpoint}&region={REGION}"


@dataclass
class Server:
    """A running server. Change its settings at any time.

    Attributes:
        faults: The share of replies that go wrong, each in one of `kinds`.
        kinds: "fail" answers 503, "reset" hangs up, "stall" goes silent half-way through the
            body, and "cut" hangs up there. Give clients a short timeout if stalls are on.
        latency: Seconds added to each request.
        ignore_range: Send whole files, whatever was asked for.
        status: Answer every request with this status, `error_headers` and `error_body`.
        received: The headers of each request.
        log: (method, path) of each request, faulty ones included.
        bytes: Bytes of files sent; listings and error pages do not count.
        injected: Replies that went wrong.
    """

    faults: float = 0
    kinds: tuple[str, ...] = ("fail", "reset", "stall", "cut")
    seed: int = 0
    latency: float = 0
    ignore_range: bool = False
    status: int | None = None
    error_headers: dict[str, str] = field(default_factory=dict)
    error_body: bytes = b""
    endpoint: str = ""
    received: list[dict[str, str]] = field(default_factory=list, repr=False)
    log: list[tuple[str, str]] = field(default_factory=list, repr=False)
    bytes: int = 0
    injected: int = 0

    def __post_init__(self) -> None:
        self._random = random.Random(self.seed)
        self._lock = threading.Lock()
        self._closing = threading.Event()

    @property
    def requests(self) -> int:
        return len(self.log)

    def reset(self) -> None:
        """Set the counters to zero."""
        self.log, self.received, self.bytes, self.injected = [], [], 0, 0

    def answer(self, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
        raise NotImplementedError


@dataclass
class FileServer(Server):
    """Serves `folder`. `/moved/<path>` redirects to `/<path>`.

    It also speaks enough S3 to list and read the folder, at a small part of moto's CPU cost.
    """

    folder: Path = Path()

    def url(self, name: str = "") -> str:
        return f"{self.endpoint}/{name}"

    def s3_url(self, name: str = "") -> str:
        """For benchmarks on files that do not change."""
        return _s3_url(self.endpoint, "bucket", name)

    def _listing(self, prefix: str) -> bytes:
        items = [
            f"<Contents><Key>{escape(prefix + file.name)}</Key><Size>{file.stat().st_size}</Size>"
            f"<LastModified>{time.strftime('%FT%TZ', time.gmtime(file.stat().st_mtime - 2))}"
            "</LastModified></Contents>"
            for file in sorted((self.folder / prefix).glob("*"))
            if file.is_file() and ".." not in prefix
        ]
        return f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode()

    def answer(self, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
        if path.startswith("/moved/"):
            return 302, {"Location": path.removeprefix("/moved")}, b""
        path, _, query = path.partition("?")
        if "list-type" in query:
            return 200, {}, self._listing(dict(parse_qsl(query)).get("prefix", ""))
        name = unquote(path).removeprefix("/bucket/").lstrip("/")
        file = self.folder / name
        if ".." in name.split("/") or not file.is_file():
            return 404, {}, b"not found"
        status = file.stat()
        start, stop, code = 0, status.st_size, 200
        # The ETag is exact, so an earlier date harms nothing and spares clients a wait.
        reply = {
            "ETag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"',
            "Last-Modified": formatdate(int(status.st_mtime) - 2, usegmt=True),
        }
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("range", "")):
            start, stop, code = int(span[1]), min(int(span[2]) + 1, stop), 206
            if start >= stop:
                return 416, reply | {"Content-Range": f"bytes */{status.st_size}"}, b""
            reply["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        if method == "HEAD":
            return code, reply | {"Content-Length": str(stop - start)}, b""
        with file.open("rb") as stream:
            if stop - start > 1 << 20:  # Benchmarks share their cores with this server.
                mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
                return code, reply, memoryview(mapped)[start:stop]
            stream.seek(start)
            return code, reply, stream.read(stop - start)


@dataclass
class S3Server(Server):
    """A proxy before moto, with one new, empty bucket."""

    bucket: str = field(default_factory=lambda: f"bucket-{uuid.uuid4().hex[:8]}")
    moto_port: int = 0

    def url(self, key: str = "") -> str:
        """A URL that carries the endpoint, the region and dummy credentials."""
        return _s3_url(self.endpoint, self.bucket, key)

    @property
    def env(self) -> dict[str, str]:
        """The variables under which a bare `s3://<bucket>/<key>` reaches this server."""
        names = ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "DEFAULT_REGION")
        values = (self.endpoint, KEY, SECRET, REGION, REGION)
        return {f"AWS_{name}": value for name, value in zip(names, values, strict=True)}

    def filesystem(self):
        from pyarrow.fs import S3FileSystem

        return S3FileSystem(
            access_key=KEY, secret_key=SECRET, region=REGION, endpoint_override=self.endpoint
        )

    def put(self, key: str, data: bytes) -> None:
        """Store an object, uncounted and free of faults."""
        self._direct("PUT", f"/{self.bucket}/{key}", data)

    def upload(self, folder: Path, prefix: str = "") -> None:
        """`put` each file of a folder, oldest first, so that indexes follow their shards."""
        for file in sorted(Path(folder).iterdir(), key=lambda file: file.stat().st_mtime_ns):
            self.put(prefix + file.name, file.read_bytes())

    def _direct(self, method: str, path: str, data: bytes = b"") -> None:
        headers = {"content-type": "application/octet-stream", "authorization": "testing"}
        status, _, text = self.answer(method, path, headers, data)
        assert status == 200, text

    def answer(self, method: str, path: str, headers: dict[str, str], body: bytes) -> Reply:
        hop = ("connection", "expect", "transfer-encoding", "date", "server")
        connection = http.client.HTTPConnection("127.0.0.1", self.moto_port)
        try:
            kept = {name: value for name, value in headers.items() if name not in hop}
            connection.request(method, path, body, kept)
            reply = connection.getresponse()
            kept = {name: value for name, value in reply.getheaders() if name.lower() not in hop}
            return reply.status, kept, reply.read()
        finally:
            connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        pass

    def _body(self) -> bytes:
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        while self.rfile.readline().strip():
            pass
        return b"".join(chunks)

    def _serve(self) -> None:
        owner, body = self.server.owner, self._body()
        headers = {name.lower(): value for name, value in self.headers.items()}
        if owner.ignore_range:
            headers.pop("range", None)
        with owner._lock:
            owner.log.append((self.command, self.path))
            owner.received.append(headers)
            fault = owner._random.random() < owner.faults and owner._random.choice(owner.kinds)
            owner.injected += bool(fault)
        time.sleep(owner.latency)
        if (status := owner.status) or fault == "fail":
            status, reply, data = status or 503, owner.error_headers, owner.error_body
        else:
            status, reply, data = owner.answer(self.command, self.path, headers, body)
        broken = fault in ("reset", "stall", "cut")
        if not broken or (data and fault != "reset"):
            self.send_response(status)
            for name, value in ({"Content-Length": str(len(data))} | reply).items():
                self.send_header(name, value)
            self.end_headers()
            data = data[: len(data) // 2] if broken else data
            if self.command == "GET" and status < 300 and "etag" in map(str.lower, reply):
                with owner._lock:
                    owner.bytes += len(data)
            self.wfile.write(b"" if self.command == "HEAD" else data)
        if fault == "stall":
            owner._closing.wait(120)
        self.close_connection = self.close_connection or broken

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(owner: Server) -> Iterator[Server]:
    with _Listener(("127.0.0.1", 0), _Handler) as listener:
        listener.owner = owner
        owner.endpoint = f"http://127.0.0.1:{listener.server_port}"
        thread = threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield owner
        finally:
            owner._closing.set()
            listener.shutdown()
            thread.join()


@contextmanager
def http_server(folder: Path, **settings) -> Iterator[FileServer]:
    """Serve a folder. `settings` are attributes of `Server`."""
    server = FileServer(folder=Path(folder), **settings)
    with serving(server):
        yield server


@contextmanager
def s3_server(**settings) -> Iterator[S3Server]:
    """Serve a new bucket. `settings` are attributes of `Server`."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    thread = threading.Thread(target=moto.serve_forever, args=(0.01,), daemon=True)
    thread.start()
    try:
        server = S3Server(moto_port=moto.server_port, **settings)
        server._direct("PUT", f"/{server.bucket}")
        with serving(server):
            yield server
    finally:
        moto.shutdown()
        thread.join()
