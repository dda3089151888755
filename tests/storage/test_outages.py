"""An outage is waited out, and is never mistaken for bad data."""

import signal
import threading
import time
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem

from tests.support.servers import http_server
from tests.support.storage_cases import DATA, expected, get, one_shard
from wdsray.common.concurrency import cancellation
from wdsray.errors import DataError, WdsrayError, WdsrayWarning
from wdsray.storage import retry
from wdsray.storage.access import Storage

MEMBERS = [(n % 3, n * 30_000, 100) for n in range(9)]
OUTAGES = {
    429: b"",
    503: b"<Error><Code>SlowDown</Code></Error>",
    400: b"<Error><Code>ExpiredToken</Code></Error>",
    401: b"",
    403: b"<Error><Code>AccessDenied</Code><Message>Request has expired</Message></Error>",
}


@pytest.fixture
def server(shards):
    with http_server(shards) as server:
        yield server


@pytest.fixture(params=["s3", "http"])
def url(request, server):
    return (server.s3_url if request.param == "s3" else server.url)("{0..2}.tar")


@pytest.fixture
def clock(server, monkeypatch):
    """Pauses take no real time, and the server recovers at `recovery` seconds."""
    clock = SimpleNamespace(pauses=[], recovery=60)

    def wait(seconds):
        clock.pauses.append(seconds)
        if sum(clock.pauses) >= clock.recovery:
            server.status = None

    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: sum(clock.pauses)))
    token = cancellation.set(SimpleNamespace(wait=wait, set=lambda: None))
    yield clock
    cancellation.reset(token)


@pytest.mark.parametrize("status", OUTAGES)
def test_a_minute_of_refusals_loses_nothing(server, url, clock, status):
    storage = Storage(retries=0)
    shards = storage.list(url)
    server.status, server.error_body = status, OUTAGES[status]
    with pytest.warns(WdsrayWarning, match="up to 600 s"):
        assert get(storage, shards, MEMBERS[:1]) == expected(MEMBERS[:1])
    assert 60 <= sum(clock.pauses) <= 70 and len(clock.pauses) < 20


def test_a_longer_outage_stops_the_run(server, url, clock):
    storage = Storage(retries=0, outage_timeout=30)
    shards = storage.list(url)
    server.status = 503
    with (
        pytest.warns(WdsrayWarning),
        pytest.raises(WdsrayError, match=r"(?s)503.*outage_t") as error,
    ):
        get(storage, shards, MEMBERS[:1])
    assert not isinstance(error.value, DataError) and 30 <= sum(clock.pauses) <= 40


@pytest.mark.filterwarnings("ignore:Storage is failing")
@pytest.mark.parametrize("form", ["seconds", "date", "hub"])
def test_the_server_says_when_to_come_back(server, clock, form):
    server.status, clock.recovery = 429, 1
    server.error_headers = {
        "seconds": {"Retry-After": "90"},
        "date": {"Retry-After": formatdate(time.time() + 90, usegmt=True)},
        "hub": {"RateLimit": '"api";r=0;t=90'},
    }[form]
    assert Storage().stat(server.url("0.tar")).size == len(DATA[0])
    assert clock.pauses == [pytest.approx(90, abs=10)]


def test_an_outage_of_a_users_filesystem_is_waited_out(shards, clock):
    class Flaky(DirFileSystem):
        def cat_file(self, *args, **options):
            if sum(clock.pauses) < 60:
                raise ConnectionResetError
            return super().cat_file(*args, **options)

    storage = Storage(Flaky(str(shards.parent), fsspec.filesystem("file")))
    with pytest.warns(WdsrayWarning, match="no answer"):
        assert get(storage, storage.list("shards"), MEMBERS[:1]) == expected(MEMBERS[:1])


def test_a_files_name_is_not_taken_for_an_outage(tmp_path):
    shard = one_shard(tmp_path / "UNAVAILABLE.tar", b"data")
    (tmp_path / "UNAVAILABLE.tar").unlink()
    assert isinstance(get(Storage(), [shard], [(0, 0, 1)])[0], DataError)


def test_a_wrong_key_or_address_is_not_waited_for(server, url, clock, shards):
    server.status = 401
    with pytest.raises(WdsrayError, match="401"):
        Storage().stat(url.replace("{0..2}", "0"))
    with http_server(shards) as gone:
        pass
    with pytest.raises(WdsrayError, match="check the URL"):
        Storage(retries=0).stat(url.replace(server.endpoint, gone.endpoint))
    assert not clock.pauses


@pytest.mark.filterwarnings("ignore:Storage is failing")
def test_ctrl_c_ends_the_waiting_of_every_thread(server, request):
    # A shell's `command &` ignores SIGINT.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    storage = Storage()
    shards = storage.list(server.url("{0..2}.tar"))
    server.status, server.error_headers = 503, {"Retry-After": "500"}
    main = threading.main_thread().ident
    threading.Timer(0.3, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        get(storage, shards, MEMBERS)
    assert not [thread for thread in threading.enumerate() if "wdsray-storage" in thread.name]
