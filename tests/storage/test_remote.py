"""Whole pipelines on S3 and HTTP servers, healthy and not."""

import gzip
import json
import signal
import threading
import time

import numpy as np
import pytest

import wdsray
from tests.support.datasets import write_shards
from tests.support.mocks import REPO, Cdn, Hub
from tests.support.servers import http_server, s3_server, serving
from tests.support.waiting import eventually

COUNT, SHARDS = 2400, 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("remote")
    samples = [
        {"__key__": f"{n:05d}", "bin": rng.bytes(6000), "cls": b"%d" % (n % 5)}
        for n in range(COUNT)
    ]
    write_shards(folder, samples, SHARDS)
    return folder


@pytest.fixture(scope="module")
def s3(folder):
    with s3_server() as server:
        server.upload(folder, "data/")
        yield server


def contents(batches):
    with batches.loader(format="numpy", local=True) as loader:
        return [(batch["__key__"], batch["bin"], batch["cls"]) for batch in loader]


def index(batches):
    len(batches.loader(local=True))


def pipeline(urls, **options):
    return wdsray.read(urls, **options).window(800).shuffle().batch(50)


@pytest.mark.parametrize("protocol", ["s3", "http"])
def test_faults_change_no_batch(folder, s3, tmp_path, protocol):
    clean = contents(pipeline(folder))
    with http_server(folder) as web:
        server = s3 if protocol == "s3" else web
        urls = s3.url("data/*.tar") if protocol == "s3" else web.url("part-{000..005}.tar")
        server.reset()
        server.faults = 0.05
        try:
            assert contents(pipeline(urls, cache_dir=tmp_path, timeout=0.3)) == clean
        finally:
            server.faults = 0
        assert server.injected


def test_a_pass_fetches_each_byte_once_and_the_next_fetches_none(folder, s3, tmp_path):
    def open_on(node):
        options = {"index_dir": s3.url("index"), "cache_dir": tmp_path / node}
        return wdsray.read(s3.url("data/*.tar"), **options).window(800).shuffle().batch(50)

    s3.reset()
    index(open_on("indexer"))
    assert s3.requests < 10 * SHARDS

    stored = sum(path.stat().st_size for path in folder.iterdir())
    s3.reset()
    loaders = [open_on("trainer").loader(rank, 4, local=True) for rank in range(4)]

    def one_pass():
        steps = zip(*loaders, strict=True)
        return len({key for step in steps for batch in step for key in batch["__key__"]})

    assert one_pass() == COUNT
    assert stored / 2 < s3.bytes <= 1.2 * stored
    assert s3.requests <= COUNT / 10
    s3.reset()
    assert one_pass() == COUNT
    assert s3.bytes == 0


def test_a_global_shuffle_costs_a_request_a_sample(tmp_path):
    samples = [{"__key__": f"{n}", "bin": bytes(40_000), "cls": b"1"} for n in range(400)]
    write_shards(tmp_path / "data", samples, 4)
    with http_server(tmp_path / "data") as server:
        batches = wdsray.read(server.s3_url("*.tar"), cache_dir=tmp_path).shuffle().batch(8)
        index(batches)
        server.reset()
        assert len(contents(batches)) == 50
        assert 200 < server.requests <= 1.05 * 400


@pytest.mark.parametrize("status", [429, 503])
def test_an_outage_skips_no_sample(folder, tmp_path, status):
    with http_server(folder) as server:
        options = {"on_error": "skip", "cache_dir": tmp_path, "retries": 0}
        batches = pipeline(server.s3_url("*.tar"), outage_timeout=0, **options)
        index(batches)
        server.status = status
        with pytest.raises(wdsray.WdsrayError, match="outage_timeout"):
            contents(batches)
        server.status = None
        batches = pipeline(server.s3_url("*.tar"), **options)
        index(batches)
        server.status = status
        threading.Timer(0.5, setattr, (server, "status", None)).start()
        assert contents(batches) == contents(pipeline(folder))


def test_a_private_hub_repository_gives_the_same_batches(folder, tmp_path, monkeypatch):
    with (
        serving(Cdn(folder=folder)) as cdn,
        serving(Hub(folder=folder, cdn=cdn, token="hunter2")) as hub,
    ):
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        options = {"headers": {"Authorization": "Bearer hunter2"}, "cache_dir": tmp_path}
        assert contents(pipeline(f"hf://{REPO}/*.tar", **options)) == contents(pipeline(folder))
        assert hub.calls("/resolve/") == SHARDS and hub.calls("/api/") <= 2


def test_a_field_that_is_not_selected_is_not_fetched(tmp_path):
    samples = [{"__key__": f"{n}", "bin": bytes(2 << 20), "cls": b"1"} for n in range(8)]
    write_shards(tmp_path / "data", samples, 1)
    with http_server(tmp_path / "data") as web:
        batches = wdsray.read(web.url("part-000.tar")).window(8).to_tuple("cls").batch(8)
        index(batches)
        web.reset()
        assert list(batches.loader(local=True)) == [([b"1"] * 8,)]
        assert web.bytes < 1 << 20


def test_secrets_reach_no_sample_state_index_or_message(folder, tmp_path, capfd):
    with http_server(folder) as web:
        url = web.url("part-000.tar?X-Amz-Signature=hunter2")
        samples = wdsray.read(url, cache_dir=tmp_path, cache_bytes=0)
        loader = samples.batch(400).loader(local=True)
        seen = [repr(samples), json.dumps(loader.state_dict())]
        web.status = 403
        with pytest.raises(wdsray.ShardError, match="403") as caught:
            list(loader)
        web.status = None
        seen += [str(caught.value), *next(iter(loader))["__url__"], *capfd.readouterr()]
    seen += [f"{path} {path.read_bytes()}" for path in tmp_path.rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in seen)


def test_compressed_and_piped_shards_are_decompressed_once(folder, tmp_path):
    plain, runs = folder / "part-000.tar", tmp_path / "runs"
    (tmp_path / "0.tgz").write_bytes(gzip.compress(plain.read_bytes(), 1))
    pipe = f"pipe:echo >> {runs}; cat {tmp_path / '0.tgz'}"
    with pytest.raises(wdsray.WdsrayError, match="allow_pipe"):
        index(pipeline(pipe))
    assert not runs.exists()
    assert contents(pipeline(pipe, allow_pipe=True)) == contents(pipeline(plain))
    assert runs.read_text() == "\n"
    with pytest.raises(wdsray.WdsrayError, match="cache_bytes"):
        index(pipeline(tmp_path / "0.tgz", cache_dir=tmp_path / "small", cache_bytes=1000))


@pytest.mark.filterwarnings("ignore:Storage is failing")
def test_ctrl_c_in_an_outage_ends_a_local_loaders_requests(folder, tmp_path, request):
    def interrupt():
        eventually(lambda: server.requests)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    with http_server(folder) as server:
        batches = pipeline(server.url("part-000.tar"), cache_dir=tmp_path, cache_bytes=0)
        loader = batches.loader(format="numpy", local=True)
        server.reset()
        server.status = 503
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            next(iter(loader))
        server.reset()
        time.sleep(1)
        late = [headers["range"] for headers in server.received]
        assert len(late) == len(set(late))  # One may have been on its way, but none is retried.
