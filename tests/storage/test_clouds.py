"""S3, GCS and Azure: requests, credentials, URL options, stamps and forks."""

import multiprocessing
import os
from dataclasses import replace

import fsspec
import obstore.store
import psutil
import pyarrow.fs as pafs
import pytest

from tests.support.mocks import REPO, Azure, Gcs, Hub
from tests.support.servers import KEY, REGION, SECRET, http_server, s3_server, serving
from tests.support.storage_cases import DATA, expected, get, scattered
from wdsray.common.hashing import digest
from wdsray.errors import ShardError, WdsrayError, WdsrayWarning
from wdsray.storage.access import Storage, _connect
from wdsray.storage.cloud import _configured

FAR_APART = [(n % 3, n // 3 * 40_000, 100) for n in range(21)]


@pytest.fixture(autouse=True)
def new_clients(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    _connect.cache_clear()


@pytest.fixture
def s3(shards):
    with http_server(shards) as server:
        yield server


@pytest.fixture
def moto(own_cache):
    with s3_server() as server:
        yield server


@pytest.fixture
def gcs(shards):
    with serving(Gcs(folder=shards)) as server:
        yield server


@pytest.fixture
def azure(shards, monkeypatch):
    with serving(Azure(folder=shards)) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture(params=["s3", "gcs", "azure"])
def cloud(request):
    """A server, and what makes its URLs."""
    server = request.getfixturevalue(request.param)
    return server, server.s3_url if request.param == "s3" else server.url


def test_a_member_costs_one_request_and_a_rewrite_is_still_seen(cloud):
    server, url = cloud
    storage = Storage(cache_bytes=0)
    shards = storage.list(url("*.tar"))
    assert storage.list(url("0.tar")) == shards[:1]
    server.reset()
    assert get(storage, shards, FAR_APART) == expected(FAR_APART)
    assert (server.requests, server.bytes) == (21, 2100)
    (server.folder / "0.tar").write_bytes(DATA[1])
    (server.folder / "1.tar").write_bytes(b"short")
    (server.folder / "2.tar").unlink()
    errors = get(storage, shards, [(n, 99, 5) for n in range(3)])
    assert [str(e).split("file has ")[1][:7] for e in errors] == ["changed", "changed", "been de"]


def test_stamps_are_those_that_name_released_indexes(s3, gcs, azure, shards, monkeypatch):
    def stamp(url):
        return Storage().stat(url).stamp

    with serving(Hub(folder=shards)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        oid = hub._describe("0.tar")["oid"]
        assert (
            stamp(f"hf://{REPO}/0.tar") == f"{digest(oid, 8)}@{digest('[HfFileSystem,[],[]]', 6)}"
        )
    for url, kind, endpoint, nanoseconds in [
        (s3.s3_url("0.tar"), "s3", s3.endpoint, 1_700_000_000 * 10**9),
        (gcs.url("0.tar"), "gcs", gcs.endpoint[7:], 1_700_000_000_250 * 10**6),
    ]:
        origin = digest(f"[{kind},NoneType,{endpoint},NoneType,NoneType,NoneType]", 6)
        assert stamp(url) == f"{nanoseconds}@{origin}"
    etag = digest(f"{1_700_000_002_250 * 10**6:x}-{len(DATA[0]):x}", 8)
    assert stamp(azure.url("0.tar")) == f"{etag}@{digest('[AzureBlobFileSystem,[],[]]', 6)}"


@pytest.mark.parametrize("own_client", [False, True])
def test_gcs_holds_nothing_open_for_a_shard(gcs, own_client):
    for n in range(3, 60):
        os.link(gcs.folder / "0.tar", gcs.folder / f"{n}.tar")
    client, _ = pafs.FileSystem.from_uri(gcs.url())
    storage = Storage(client if own_client else None, cache_bytes=0)
    shards = storage.list("bucket" if own_client else gcs.url("*.tar"))

    def opened():
        before = psutil.Process().num_fds()
        assert all(len(get(storage, [shard], [(0, 5, 5)])[0]) == 5 for shard in shards)
        return psutil.Process().num_fds() - before

    # pyarrow holds the GIL while it waits for GCS, so it cannot share a process with the mock.
    assert (in_forked_child(opened) if own_client else opened()) < 20


@pytest.mark.parametrize(
    "option", ["request_timeout=7.5", "connect_timeout=3", "allow_bucket_creation=false"]
)
def test_url_options_change_no_stamp(s3, option):
    shards = Storage().list(f"{s3.s3_url('*.tar')}&{option}")
    assert [s.stamp for s in shards] == [s.stamp for s in Storage().list(s3.s3_url("*.tar"))]
    assert get(Storage(), shards, scattered(5)) == expected(scattered(5))


def test_a_misspelt_url_option_is_named(s3):
    with pytest.raises(WdsrayError, match="regoin"):
        Storage().list(s3.s3_url("*.tar") + "&regoin=x")


def test_requester_pays_is_said_in_every_request(s3):
    get(Storage(), Storage().list(s3.s3_url("*.tar") + "&requester_pays=true"), [(0, 0, 5)])
    assert [request["x-amz-request-payer"] for request in s3.received] == ["requester"] * 2


@pytest.fixture
def aws_files(s3, tmp_path, monkeypatch):
    """Writes a default profile and one named "lab", whose keys end in the given text."""
    config, credentials = tmp_path / "config", tmp_path / "credentials"
    config.write_text(f"[profile lab]\nregion = eu-west-3\nendpoint_url = {s3.endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
    section = "[{0}]\naws_access_key_id = {0}{1}\naws_secret_access_key = dummy\n"
    return lambda end: credentials.write_text(
        "".join(section.format(n, end) for n in ("default", "lab"))
    )


@pytest.fixture
def only_loopback(monkeypatch):
    """Fails the test before any client could be pointed at AWS."""
    real = obstore.store.S3Store

    def checked(*arguments, endpoint="", **settings):
        assert endpoint.startswith("http://127.0.0.1:")
        return real(*arguments, endpoint=endpoint, **settings)

    monkeypatch.setattr(obstore.store, "S3Store", checked)
    for name in ("resolve_s3_region", "S3FileSystem"):
        monkeypatch.setattr(pafs, name, lambda *_, **__: pytest.fail("it would ask AWS"))


def signer(server):
    key, _, region, *_ = server.received[-1]["authorization"].split("Credential=")[1].split("/")
    return key, region


def test_keys_come_from_profiles(s3, aws_files, only_loopback, monkeypatch):
    aws_files("1")
    Storage().list(f"s3://bucket/*.tar?endpoint_override={s3.endpoint}")
    assert signer(s3) == ("default1", "us-east-1")
    Storage().list("s3://bucket/*.tar?profile=lab")
    assert signer(s3) == ("lab1", "eu-west-3")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    Storage().list("simplecache::s3://bucket/*.tar")
    assert signer(s3) == ("lab1", "eu-west-3")
    with pytest.raises(WdsrayError, match="nonesuch"):
        Storage().list("s3://bucket/*.tar?profile=nonesuch")


def test_renewed_keys_are_taken_up(s3, aws_files, only_loopback, monkeypatch):
    aws_files("1")
    shards, answer = Storage().list("s3://bucket/*.tar?profile=lab"), s3.answer

    def expire(*request):
        aws_files("2")
        expired = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
        return expired if signer(s3)[0] == "lab1" else answer(*request)

    monkeypatch.setattr(s3, "answer", expire)
    assert get(Storage(), shards, [(0, 0, 5)]) == [DATA[0][:5]]


def test_keys_in_a_url_are_not_mixed_with_the_environments(s3, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "other")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint + "/other")
    assert len(Storage().list(s3.s3_url("*.tar"))) == 3
    assert signer(s3)[0] == KEY and "x-amz-security-token" not in s3.received[-1]


def test_without_keys_requests_go_unsigned(s3, aws_files):
    assert len(Storage().list(f"s3://bucket/*.tar?endpoint_override={s3.endpoint}")) == 3
    assert "authorization" not in s3.received[-1]


def test_a_node_without_keys_waits_for_them_instead_of_skipping_shards(s3, aws_files, monkeypatch):
    shards, answer = Storage().list(f"s3://bucket/*.tar?endpoint_override={s3.endpoint}"), s3.answer

    def private(method, path, headers, body):
        aws_files("1")
        return answer(method, path, headers, body) if "authorization" in headers else (403, {}, b"")

    monkeypatch.setattr(s3, "answer", private)
    assert get(Storage(), shards, [(0, 0, 5)]) == [DATA[0][:5]]


@pytest.mark.parametrize(
    "config",
    [
        "endpoint_url = {0}",
        "services = own\n[services own]\ns3 =\n  endpoint_url = {0}",
        "endpoint_url = {0}/other\nservices = own\n[services own]\ns3 =\n  endpoint_url = {0}",
    ],
)
def test_the_endpoint_comes_from_the_aws_files(s3, aws_files, only_loopback, tmp_path, config):
    aws_files("1")
    (tmp_path / "config").write_text(f"[default]\nregion = eu-west-3\n{config.format(s3.endpoint)}")
    stamps = [shard.stamp for shard in Storage().list("s3://bucket/*.tar")]
    assert signer(s3) == ("default1", "eu-west-3")
    assert stamps == [shard.stamp for shard in Storage().list(s3.s3_url("*.tar"))]


def test_without_an_endpoint_in_the_aws_files_none_is_made_up(aws_files):
    assert _configured({"connect_timeout": 1, "request_timeout": 1}) == ""


@pytest.mark.filterwarnings("ignore:Storage is failing")
@pytest.mark.parametrize("kind", ["sts", "process"])
def test_a_failing_provider_of_aws_keys_is_an_outage(s3, aws_files, tmp_path, monkeypatch, kind):
    aws_files("1")
    url = f"s3://bucket/0.tar?profile=role&endpoint_override={s3.endpoint}"
    shard = replace(Storage().stat(s3.s3_url("0.tar")), url=url)
    with http_server(tmp_path, status=403, error_body=b"<Error/>") as sts:
        monkeypatch.setenv("AWS_ENDPOINT_URL", sts.endpoint)
        provider = {
            "sts": "role_arn = arn:aws:iam::123456789012:role/reader\nsource_profile = default",
            "process": "credential_process = echo the session has ended",
        }[kind]
        (tmp_path / "config").write_text(f"[profile role]\n{provider}")
        storage = Storage(retries=0, outage_timeout=0)
        with pytest.raises(WdsrayError, match=r"(?s)no valid credentials.*outage_timeout"):
            get(storage, [shard], [(0, 0, 5)])
    with open(tmp_path / "credentials", "a") as file:
        file.write("[role]\naws_access_key_id = role\naws_secret_access_key = dummy\n")
    (tmp_path / "config").write_text("")
    assert get(storage, [shard], [(0, 0, 5)]) == [DATA[0][:5]]


@pytest.mark.filterwarnings("ignore:Storage is failing")
def test_a_refused_azure_token_is_an_outage(azure, tmp_path, monkeypatch):
    shards = Storage().list(azure.url("0.tar"))
    with http_server(tmp_path, status=400, error_body=b'{"error": "invalid_grant"}') as login:
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
        monkeypatch.setenv("AZURE_STORAGE_AUTHORITY_HOST", login.endpoint)
        monkeypatch.setenv("IDENTITY_ENDPOINT", login.endpoint)  # In place of the metadata service.
        for name in ("CLIENT_ID", "CLIENT_SECRET", "TENANT_ID"):
            monkeypatch.setenv(f"AZURE_STORAGE_{name}", "dummy")
        with pytest.raises(WdsrayError, match=r"(?s)no valid credentials.*outage_timeout"):
            get(Storage(retries=0, outage_timeout=0), shards, [(0, 0, 5)])
        assert login.requests


def test_pyarrow_blames_a_shard_only_if_the_rest_is_not_refused(moto, monkeypatch):
    moto.put("data/0.tar", DATA[0])
    storage, answer = Storage(moto.filesystem(), retries=0, outage_timeout=0), moto.answer
    shards = storage.list(f"{moto.bucket}/data")

    def deny_one(method, path, headers, body):
        return (403, {}, b"") if "0.tar" in path else answer(method, path, headers, body)

    monkeypatch.setattr(moto, "answer", deny_one)
    assert isinstance(get(storage, shards, [(0, 0, 5)])[0], ShardError)
    moto.status = 403
    with pytest.raises(WdsrayError, match="outage_timeout"):
        get(storage, shards, [(0, 0, 5)])


def test_a_folder_is_found_behind_an_empty_blob_of_its_name(azure):
    for n, folder in enumerate(["a", "a/deep", "b"]):
        (azure.folder / folder).mkdir()
        (azure.folder / f"{n}.tar").rename(azure.folder / folder / f"{n}.tar")
    for pattern, found in [("**/*.tar", "012"), ("*/*.tar", "02"), ("*/", "02"), ("a", "0")]:
        assert "".join(shard.url[-5] for shard in Storage().list(azure.url(pattern))) == found


@pytest.mark.parametrize("own_client", [False, True])
def test_no_key_hides_the_shards_of_a_folder(moto, own_client):
    keys = {"a": b"", "a/0.tar": b"0", "b": b"file", "b/1.tar": b"1", "b//2.tar": b"2", "/3": b"3"}
    for key, data in keys.items():
        moto.put(key, data)
    storage = Storage(moto.filesystem() if own_client else None)
    url = f"{moto.bucket}/{{}}".format if own_client else moto.url
    with pytest.warns(WdsrayWarning, match="hold '//'"):
        shards = storage.list(url("**/*.tar"))
    assert get(storage, shards, [(n, 0, 1) for n in range(len(shards))]) == [b"0", b"1"]
    assert storage.list(url("a")) == shards[:1]
    assert storage.stat(shards[1].url) == shards[1]


@pytest.mark.parametrize(("status", "code"), [(400, "RequestTimeout"), (409, "OperationAborted")])
def test_a_write_is_sent_again_when_s3_asks_for_that(moto, monkeypatch, status, code):
    answer, refusals = moto.answer, [(status, {}, f"<Error><Code>{code}</Code></Error>".encode())]
    monkeypatch.setattr(moto, "answer", lambda *a: refusals.pop() if refusals else answer(*a))
    Storage().write_file(moto.url("0.tar"), DATA[0])
    assert not refusals and Storage().read_file(moto.url("0.tar")) == DATA[0]


def in_forked_child(action):
    def run():
        try:
            sending.send(action())
        except WdsrayError as error:
            sending.send(str(error))

    receiving, sending = multiprocessing.Pipe(False)
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        assert receiving.poll(60), "the child hangs"
        return receiving.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("kind", ["s3", "gcs", "http", "filesystem", "azure"])
def test_a_forked_child_reads_or_is_told_how(s3, gcs, azure, kind):
    client = pafs.S3FileSystem(
        access_key=KEY, secret_key=SECRET, region=REGION, endpoint_override=s3.endpoint
    )
    storage = Storage(client if kind == "filesystem" else None, cache_bytes=0)
    url = {"s3": s3.s3_url, "gcs": gcs.url, "http": s3.url, "azure": azure.url}.get(kind)
    shards = storage.list((url or "bucket/{}".format)("{0..2}.tar"))
    assert get(storage, shards, FAR_APART) == expected(FAR_APART)
    found = in_forked_child(lambda: get(storage, shards, FAR_APART))
    assert "multiprocessing_context" in found if kind == "azure" else found == expected(FAR_APART)
    assert get(storage, shards, FAR_APART) == expected(FAR_APART)


def test_a_forked_child_reads_through_an_asynchronous_fsspec_client(s3):
    storage = Storage(fsspec.filesystem("http"), cache_bytes=0, retries=0, outage_timeout=0)
    shards = [storage.stat(s3.url(f"{n}.tar")) for n in range(3)]
    assert in_forked_child(lambda: get(storage, shards, FAR_APART)) == expected(FAR_APART)
