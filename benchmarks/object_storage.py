"""The same job on local disk and on MinIO, which needs a `minio` on PATH.

The server runs on 127.0.0.1 and shares the job's cores, so its part of their time is a figure too.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

import psutil

from benchmarks import data, sides
from benchmarks.epochs import check
from benchmarks.measure import Figures

_KEY, _SECRET = "benchmark", "dummy-secret-key"
_PIPE_BYTES = 1 << 20


def indexed_copies() -> Path:
    """`data.image_copies` as `wdsray.write` leaves them, with an index beside each shard."""
    folder = data.ROOT / "indexed-copies"
    if not folder.exists():
        import wdsray

        draft = Path(tempfile.mkdtemp(dir=data.ROOT))
        for copy in range(data.COPIES):
            pattern = f"{draft}/{copy}-%03d.tar"
            wdsray.write(wdsray.read(data.images()), pattern, max_samples=data.IMAGES // 16)
        draft.rename(folder)
    return folder


def bucket() -> Path:
    """MinIO's own folder, with both sets of shards in one bucket."""
    folder = data.ROOT / "minio"
    if not folder.exists() and shutil.which("minio"):
        import obstore.store

        draft = Path(tempfile.mkdtemp(dir=data.ROOT))
        (draft / "bucket").mkdir()
        with _minio(draft) as (port, _):
            login = {"access_key_id": _KEY, "secret_access_key": _SECRET}
            store = obstore.store.S3Store(
                "bucket",
                endpoint=f"http://127.0.0.1:{port}",
                client_options={"allow_http": True},
                **login,
            )
            for shards in (data.image_copies(), indexed_copies()):
                # An index must not be older than its shard.
                for file in sorted(shards.iterdir(), key=lambda file: file.suffix != ".tar"):
                    store.put(f"{shards.name}/{file.name}", file, use_multipart=False)
        draft.rename(folder)
    return folder


@contextmanager
def _minio(folder: Path) -> Iterator[tuple[int, psutil.Process]]:
    """A running server's port and process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {
        "PATH": os.environ["PATH"],
        "MINIO_ROOT_USER": _KEY,
        "MINIO_ROOT_PASSWORD": _SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_API_ODIRECT": "off",  # Both sides then read from the page cache.
    }
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(folder)]
    with tempfile.TemporaryDirectory() as home:
        server = psutil.Popen(command, env={**variables, "HOME": home}, stdout=subprocess.DEVNULL)
        try:
            _wait_until_ready(server, port)
            yield port, server
        finally:
            server.kill()
            server.wait()


def _wait_until_ready(server: psutil.Popen, port: int) -> None:
    import urllib3

    while server.poll() is None:
        with suppress(urllib3.exceptions.HTTPError):
            url = f"http://127.0.0.1:{port}/minio/health/cluster"
            if urllib3.request("GET", url, retries=False).status == 200:
                return
        time.sleep(0.05)
    raise RuntimeError("MinIO did not start")


@contextmanager
def _delayed(port: int, seconds: float) -> Iterator[int]:
    """The port of a proxy that holds each request back. Replies pass without being copied."""

    def send_replies(server: socket.socket, client: socket.socket) -> None:
        out, into = os.pipe()
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        with suppress(OSError):
            while size := os.splice(server.fileno(), into, _PIPE_BYTES):
                while size:
                    size -= os.splice(out, client.fileno(), size)
            client.shutdown(socket.SHUT_RDWR)
        os.close(out)
        os.close(into)

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                replies = threading.Thread(
                    target=send_replies, args=(server, self.request), daemon=True
                )
                replies.start()
                while request := self.request.recv(1 << 16):
                    time.sleep(seconds)
                    server.sendall(request)
                server.shutdown(socket.SHUT_RDWR)
                replies.join()

    class Proxy(ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def _warm(folder: Path) -> None:
    """Read a folder's files into the page cache."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _one_pass(urls: str, cache_bytes: int | None = None) -> Figures:
    """`rate` is that of the whole job. `steady rate` leaves out the pass's first sixth."""
    began = time.perf_counter()
    import wdsray

    index = str(Path(os.environ["WDSRAY_CACHE_DIR"], "index"))
    samples = wdsray.read(urls, index_dir=index, cache_bytes=cache_bytes)
    samples = sides.fused(samples.window(2048).shuffle())
    delivered, times = [], []
    for labels in sides.labels_of(samples.batch(sides.IMAGE_BATCH).loader()):
        delivered.append(labels.tolist())
        times.append(time.perf_counter())
    check(delivered, data.IMAGES, data.COPIES)
    skipped = len(times) // 6
    return {
        "rate": data.IMAGES * data.COPIES / (times[-1] - began),
        "steady rate": sum(map(len, delivered[skipped + 1 :])) / (times[-1] - times[skipped]),
        "first batch": times[0] - began,
    }


def local(indexed: bool) -> Figures:
    import torch  # noqa: F401  Every trainer has paid for this before it loads anything.

    _warm(folder := indexed_copies() if indexed else data.image_copies())
    return _one_pass(str(folder))


def s3(indexed: bool, latency: float, cache_bytes: int | None = None) -> Figures:
    """`server` is MinIO's share of all the cores' time, and `idle` the share that nobody used."""
    import torch  # noqa: F401

    name = (indexed_copies() if indexed else data.image_copies()).name
    with ExitStack() as stack:
        port, server = stack.enter_context(_minio(bucket()))
        port = stack.enter_context(_delayed(port, latency)) if latency else port
        _warm(bucket() / "bucket" / name)
        query = f"endpoint_override=http://127.0.0.1:{port}&region=us-east-1"
        served, machine = sum(server.cpu_times()[:2]), psutil.cpu_times()
        figures = _one_pass(f"s3://{_KEY}:{_SECRET}@bucket/{name}/?{query}", cache_bytes)
        served, now = sum(server.cpu_times()[:2]) - served, psutil.cpu_times()
    seconds = sum(now) - sum(machine)
    return {**figures, "server": served / seconds, "idle": (now.idle - machine.idle) / seconds}
