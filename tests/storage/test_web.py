"""HTTP servers as they really behave, and the Hugging Face Hub."""

import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants

from tests.support.mocks import REPO, Cdn, Hub
from tests.support.servers import SECRET, FileServer, http_server, serving
from tests.support.storage_cases import DATA, expected, get, read_all, scattered
from wdsray.errors import DataError, WdsrayError
from wdsray.storage.access import Storage
from wdsray.storage.urls import bind_headers


@pytest.fixture
def hub(shards, monkeypatch, tmp_path):
    with (
        serving(Cdn(folder=shards)) as cdn,
        serving(Hub(folder=shards, cdn=cdn, token=SECRET)) as server,
    ):
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_TOKEN", SECRET)
        # huggingface_hub reads its variables once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "stored_tokens"))
        yield server


def uncached(**options):
    """With a client of its own, which remembers no other test's redirects."""
    return Storage(cache_bytes=0, timeout=random.SystemRandom().uniform(30, 60), **options)


def both_forms(hub):
    return f"hf://{REPO}/*.tar", hub.url(f"{REPO}/resolve/main/{{0..2}}.tar")


@pytest.mark.parametrize("form", [0, 1], ids=["hf", "resolve"])
def test_small_reads_cost_the_hub_one_redirect_a_shard(hub, form):
    storage = uncached()
    shards = storage.list(both_forms(hub)[form])
    assert hub.calls("/api/") <= 1
    hub.reset(), hub.cdn.reset()
    for n in range(32):
        assert get(storage, shards, [(n % 3, n * 9000, 1000)]) == expected(
            [(n % 3, n * 9000, 1000)]
        )
    assert read_all(storage, shards[0])[0] == DATA[0]
    assert (hub.calls("/api/"), hub.requests, hub.cdn.bytes) == (0, 3, 32_000 + len(DATA[0]))
    assert SECRET not in str(hub.cdn.received)

    hub.cdn.signature += 1
    assert get(storage, shards, scattered(12)) == expected(scattered(12))
    assert hub.requests == 6


@pytest.mark.parametrize("form", [0, 1], ids=["hf", "resolve"])
def test_a_new_commit_is_not_read_in_place_of_the_listed_one(hub, form):
    storage = uncached()
    shards = storage.list(both_forms(hub)[form])
    (hub.folder / "0.tar").write_bytes(DATA[1])
    assert "changed" in str(get(storage, shards, [(0, 0, 5)])[0])


def test_the_hub_is_listed_by_folder_name_revision_and_page(hub):
    (hub.folder / "a b").mkdir()
    (hub.folder / "a b/3.tar").write_bytes(b"three")
    (hub.folder / ".wdsray-0.tar.index").write_bytes(b"index")
    hub.page, storage = 2, uncached()
    shards = storage.list(f"hf://{REPO}")
    assert [shard.sidecar for shard in shards] == [True, False, False]
    assert storage.list(f"hf://{REPO}/0.tar") == shards[:1]
    assert storage.read_sidecar(shards[0]) == b"index"
    for revision, sent in [("v1", "v1"), ("refs/pr/3", "refs%2Fpr%2F3"), ("a%2Fb", "a%2Fb")]:
        *_, deep = storage.list(f"hf://{REPO}@{revision}/**/*.tar")
        assert get(storage, [deep], [(0, 0, 5)]) == [b"three"]
        assert hub.log[-1] == ("HEAD", f"/{REPO}/resolve/{sent}/a%20b/3.tar")
    with pytest.raises(WdsrayError, match="Found no shard"):
        storage.list(f"hf://{REPO}/none/*.tar")
    with pytest.raises(WdsrayError, match="owner/name"):
        storage.list("hf://datasets/screen")


@pytest.mark.parametrize("form", [0, 1], ids=["hf", "resolve"])
def test_the_clients_of_a_node_share_one_link_for_each_shard(hub, form, tmp_path):
    shards, clients = uncached().list(both_forms(hub)[form]), [uncached() for _ in range(4)]

    def resolves(clients):
        hub.reset()
        with ThreadPoolExecutor() as pool:
            found = pool.map(lambda storage: get(storage, shards, scattered(12)), clients)
            assert list(found) == [expected(scattered(12))] * len(clients)
        assert not any("range" in request for request in hub.received)
        return hub.requests

    assert resolves(clients) == 3
    for some in (clients[:2], clients[2:]):  # The last two find that the shared link is old too.
        hub.cdn.signature += 1
        assert resolves(some) == 3
    links = list((tmp_path / "cache/data").glob(".*.link"))
    assert [link.stat().st_mode & 0o777 for link in links] == [0o600] * 3
    links[0].write_bytes(links[0].read_bytes()[:-9])
    assert resolves([uncached()]) == 1


@pytest.mark.filterwarnings("ignore:Storage is failing")
@pytest.mark.parametrize("status", [403, 503])
def test_a_failing_link_is_an_outage_and_a_busy_one_costs_no_quota(hub, status):
    storage = uncached(retries=2, outage_timeout=0)
    shards, hub.cdn.status = storage.list(f"hf://{REPO}/0.tar"), status
    with pytest.raises(WdsrayError, match="outage_timeout"):
        get(storage, shards, [(0, 0, 5)])
    assert hub.calls("/resolve/") == (3 if status == 403 else 1)


def test_a_browser_logins_token_is_renewed(hub, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "token").write_text("old")
    login = f"[lab]\nhf_token = old\nrefresh_token = dummy\nexpires_at = {time.time():.0f}\n"
    (tmp_path / "stored_tokens").write_text(login)
    assert get(uncached(), uncached().list(f"hf://{REPO}/0.tar"), [(0, 0, 5)]) == [DATA[0][:5]]
    assert hub.calls("/oauth/token") == 1


@pytest.mark.parametrize("installed", [True, False])
def test_a_token_comes_from_the_login_file_or_headers_and_its_lack_is_named(
    hub, monkeypatch, tmp_path, installed
):
    if not installed:
        monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    url = f"hf://{REPO}/0.tar"
    shards = uncached().list(url)
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with pytest.raises(WdsrayError, match="HF_TOKEN") as caught:
        get(uncached(), shards, [(0, 0, 5)])
    assert not isinstance(caught.value, DataError)
    headers = bind_headers({"authorization": f"Bearer {SECRET}"}, url)
    assert get(uncached(headers=headers), shards, [(0, 0, 5)]) == [DATA[0][:5]]
    (tmp_path / "token").write_text(SECRET + "\n")
    hub.cdn.signature += 1
    assert get(uncached(), shards, [(0, 0, 5)]) == [DATA[0][:5]]
    assert SECRET not in str(hub.cdn.received)


def test_the_hub_is_written_through_fsspec(hub, monkeypatch):
    class Repository(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("hf://"))

    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (Repository(), url))
    storage, url = uncached(), f"hf://{REPO}/new.tar"
    storage.write_file(url, b"new")
    assert Repository().cat_file(url) == b"new"
    storage.delete(url)
    assert not Repository().exists(url) and not hub.requests


def test_headers_reach_only_the_hosts_that_were_named(hub):
    url = both_forms(hub)[1]
    storage = uncached(headers=bind_headers({"X-Api-Key": "hunter2"}, url))
    assert get(storage, storage.list(url), scattered(9)) == expected(scattered(9))
    assert {request["x-api-key"] for request in hub.received} == {"hunter2"}
    assert storage.read_file(hub.cdn.url("0.tar?Signature=0")) == DATA[0]
    assert "hunter2" not in str(hub.cdn.received) + repr(storage)


@pytest.mark.parametrize("headers", ["a: b", {"a": 1}, {"a": "b\r\nc: d"}])
def test_bad_headers_are_refused(headers):
    with pytest.raises(TypeError, match="headers"):
        bind_headers(headers, "https://host/a.tar")


def test_headers_without_a_server_to_send_them_to_are_refused():
    with pytest.raises(ValueError, match="headers"):
        bind_headers({"a": "b"}, "s3://bucket/a.tar")


class Terse(FileServer):
    """Sends at most 1,000 bytes at a time, has no ETags, and dates only whole files."""

    def answer(self, method, path, headers, body):
        if "range" in headers:
            start, last = map(int, headers["range"].removeprefix("bytes=").split("-"))
            headers = {"range": f"bytes={start}-{min(last, start + 999)}"}
        status, reply, data = super().answer(method, path, headers, body)
        dropped = ("ETag", "Last-Modified") if status == 206 else ("ETag",)
        return status, {k: v for k, v in reply.items() if k not in dropped}, data


def test_a_short_and_undated_206_is_read_and_a_rewrite_still_seen(shards):
    with serving(Terse(folder=shards)) as server:
        storage = uncached()
        listed = storage.list(server.url("0.tar"))
        assert get(storage, listed, [(0, 7, 3500)]) == [DATA[0][7:3507]]
        (shards / "0.tar").write_bytes(DATA[1])
        assert "changed" in str(get(storage, listed, [(0, 7, 3500)])[0])


def test_the_body_of_a_refused_range_is_not_taken_for_data(shards, monkeypatch):
    with http_server(shards) as server:
        storage, answer = uncached(), server.answer
        listed = storage.list(server.url("0.tar"))

        def refuse(method, path, headers, body):
            return (
                (416, {}, b"No ranges") if method == "GET" else answer(method, path, headers, body)
            )

        monkeypatch.setattr(server, "answer", refuse)
        assert isinstance(get(storage, listed, [(0, 7, 5)])[0], DataError)


def test_reading_ahead_grows_with_small_members_and_passes_over_large_ones(shards):
    os.truncate(shards / "0.tar", 60 << 20)
    with http_server(shards) as server:
        (shard,) = Storage().list(server.url("0.tar"))
        for step, most_requests, most_bytes in [(20 << 20, 3, 400_000), (100_000, 6, shard.size)]:
            server.reset()
            with Storage().reader(shard) as reader:
                assert all(reader.pread(offset, 512) for offset in range(0, shard.size, step))
            assert server.requests <= most_requests and server.bytes <= most_bytes


def test_threads_follow_a_redirect_once(shards):
    with http_server(shards, latency=0.01) as server:
        storage, members = uncached(), [(0, n * 50_000, 10) for n in range(6)]
        listed = storage.list(server.url("moved/0.tar"))
        server.reset()
        assert get(storage, listed, members) == expected(members)
        assert server.requests == 7
