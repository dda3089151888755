"""S3, Google Cloud Storage and Azure, through obstore.

obstore's replies say which version of a file they come from. pyarrow's do not, so each of its reads
needs a second request: with 20 ms of latency it fetches half as many members a second, at twice the
CPU for each. pyarrow therefore stands in only where obstore cannot work:

- for a URL option that obstore lacks;
- in a child forked with obstore loaded, such as a worker of a torch DataLoader, where obstore would
  wait for ever on threads that the child does not have.

Both give a shard the same stamp.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import IO, Any
from urllib.parse import parse_qsl, unquote

import obstore.store
import pyarrow.fs as pafs
from obstore.exceptions import BaseError, GenericError, InvalidPathError

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError
from wdsray.storage import urls
from wdsray.storage.filesystems import ArrowStore, from_url, origin
from wdsray.storage.retry import EXPIRED, CredentialsError, HttpError, PermanentError, RetryPolicy
from wdsray.storage.store import Entries, FileInfo, Shard, Store, by_name, changed, check_version
from wdsray.storage.urls import Parts

_KEYS = ("access_key", "secret_key", "session_token")
_IN_BOTH = {"anonymous", "scheme", "endpoint_override", "request_timeout", "connect_timeout"}
_NOT_IN_ARROW = {"profile", "requester_pays"}
_PROVIDER = re.compile(r"credential provider|token (request|response)|'az account|federated token")
_SPAWN = "In a torch DataLoader, pass multiprocessing_context='spawn'."

Listing = tuple[list[str], list[dict[str, Any]]]  # A folder's prefixes, and its objects.


class CloudStore(Store):
    """One bucket. `connect` makes its client, and is called again when credentials expire."""

    def __init__(self, connect: Callable[[], Any], origin: str, policy: RetryPolicy) -> None:
        # The client makes the quick retries, except when a listing is cut short.
        super().__init__(policy._replace(retries=policy.retries // 4))
        self._connect, self._connecting, self.origin = connect, threading.Lock(), origin
        self._connected = None
        with suppress(CredentialsError):  # The first request reports that, or waits it out.
            self._connected = connect()

    def info(self, meta: dict[str, Any]) -> FileInfo:
        seconds = int(meta["last_modified"].timestamp())  # Only a listing has milliseconds.
        return FileInfo(meta["size"], str(seconds * 10**9), seconds)

    def stat(self, url: str) -> FileInfo | None:
        with self._client() as client:
            return self.info(client.head(_key(url))) if _key(url) else None

    def entries(self, folder: str) -> Entries:
        key = _key(folder)
        with self._client() as client:
            prefixes, objects = self.list_keys(client, key)
        listed = [(path, None) for path in prefixes]
        # Some tools make an empty object for each folder.
        files = [(meta["path"], self.info(meta)) for meta in objects if meta["path"] != key]
        return by_name(folder, ((path.rpartition("/")[2], info) for path, info in listed + files))

    def list_keys(self, client: Any, key: str) -> Listing:
        listing = client.list_with_delimiter(key or None)
        return listing["common_prefixes"], listing["objects"]

    def read(self, shard: Shard, start: int, stop: int) -> memoryview:
        info, data = self.download(shard, start, stop)
        check_version(shard, info)
        return data

    def download(self, shard: Shard, start: int, stop: int) -> tuple[FileInfo, memoryview]:
        """A range, and what the reply says of the file."""
        try:
            with self._client() as client:
                reply = client.get(_key(shard.url), options={"range": (start, stop)})
                return self.info(reply.meta), memoryview(reply.bytes())
        except FileNotFoundError:
            raise changed(shard, "has been deleted") from None
        except HttpError as error:
            if error.status == 403 and client.config.get("skip_signature"):
                self._connected = None  # This node found no keys, which is no fault of the shard's.
                raise CredentialsError(error) from None
            raise (changed(shard) if error.status == 416 else error) from None

    def read_file(self, url: str) -> bytes:
        with self._client() as client:
            return bytes(client.get(_key(url)).bytes())

    def upload(self, url: str, file: IO[bytes]) -> None:
        file.seek(0)
        with self._client() as client:
            client.put(_key(url), file, chunk_size=8 << 20, max_concurrency=4)

    def delete(self, url: str) -> None:
        with self._client() as client:
            client.delete(_key(url))

    @contextmanager
    def _client(self) -> Iterator[Any]:
        with self._connecting:
            client = self._connected = self._connected or self._connect()
        try:
            yield client
        except BaseError as error:
            text = str(error).partition("\n\nDebug source")[0]
            if _PROVIDER.search(text):  # Its status, if any, is not about the file.
                self._connected = None
                raise CredentialsError(text.partition("\n")[0]) from None
            if not (status := re.search(r"status code: (\d{3})(.*)", text, re.DOTALL)):
                transient = isinstance(error, GenericError) and "without LOCATION" not in text
                reason = re.sub(r" in [\d.]+.?s.* - ", ": ", text)
                raise (OSError if transient else PermanentError)(reason) from None
            fault = HttpError(int(status[1]), status[2])
            if EXPIRED.search(str(fault)):
                self._connected = None
            raise fault from None


class S3Store(CloudStore):
    """obstore refuses to list a folder in which any key holds `//`, so botocore lists those."""

    def __init__(self, bucket: str, options: dict[str, Any], policy: RetryPolicy) -> None:
        self._bucket, self._options = bucket, options
        # The origin is the one that ArrowStore gives for this endpoint.
        server = origin(["s3", None, options["endpoint_override"], None, None, None])
        super().__init__(partial(self._new_client, _settings(options, policy)), server, policy)

    def _new_client(self, settings: dict[str, Any]) -> Any:
        options = self._options
        settings = settings | {"region": options["region"]}
        if url := _endpoint(options):
            settings |= {"endpoint": url, "aws_endpoint_url_s3": url}
        if options.get("requester_pays"):
            settings["request_payer"] = True
        provider = None if options.get("anonymous") else _s3_credentials(options)
        settings |= {"credential_provider": provider} if provider else {"skip_signature": True}
        return obstore.store.S3Store(self._bucket, **settings, disable_bulk_delete=True)

    def list_keys(self, client: Any, key: str) -> Listing:
        with suppress(InvalidPathError):
            return super().list_keys(client, key)
        options, provider = self._options, client.credential_provider
        keys = provider() if provider else {}
        lenient = _botocore_client(
            options,
            region_name=options["region"],
            endpoint_url=_endpoint(options) or None,
            aws_access_key_id=keys.get("access_key_id"),
            aws_secret_access_key=keys.get("secret_access_key"),
            aws_session_token=keys.get("token"),
        )
        payer = {"RequestPayer": "requester"} if options.get("requester_pays") else {}
        pages = lenient.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=key and f"{key}/", Delimiter="/", **payer
        )
        found = pages.build_full_result()
        prefixes = [item["Prefix"][:-1] for item in found.get("CommonPrefixes", ())]
        objects = [
            {"path": o["Key"].rstrip("/"), "size": o["Size"], "last_modified": o["LastModified"]}
            for o in found.get("Contents", ())
        ]
        return prefixes, objects


class GcsStore(ArrowStore):
    """Shards are read through obstore, and all else is pyarrow's.

    A version is the time of creation, and obstore's listings (the XML API) leave that out. Also,
    obstore asks the metadata service for a token before any upload, even an anonymous one.
    """

    def __init__(self, fs: Any, connect: Callable[[], Any], policy: RetryPolicy) -> None:
        super().__init__(fs, policy)
        self._objects = CloudStore(connect, self.origin, policy)

    def read(self, shard: Shard, start: int, stop: int) -> memoryview:
        info, data = self._objects.download(shard, start, stop)
        if (info.size, info.version[:-9]) != (shard.size, shard.version[:-9]):  # Whole seconds.
            self.check_once(shard)  # It may be only the metadata that has changed.
        return data


class AzureStore(CloudStore):
    def info(self, meta: dict[str, Any]) -> FileInfo:
        version = digest(meta["e_tag"].strip('"'), 8)
        return FileInfo(meta["size"], version, meta["last_modified"].timestamp())


def _key(url: str) -> str:
    return urls.split(url).path.partition("/")[2].strip("/")


def connect(root: Parts, endpoint: str, policy: RetryPolicy, forked: bool) -> Store:
    """The store for a scheme and a bucket or host. `endpoint` is the default for S3."""
    flags = {"true": True, "false": False}
    options: dict[str, Any] = {k: flags.get(v.lower(), v) for k, v in parse_qsl(root.query)}
    for name in ("request_timeout", "connect_timeout"):
        options[name] = float(options.get(name, policy.timeout))
    if root.user == "anonymous":
        options["anonymous"] = True
    elif root.user:
        options |= zip(_KEYS, map(unquote, root.user.split(":", 1)), strict=False)
    if root.scheme in ("s3", "s3a"):
        return _s3(root.path, {"endpoint_override": endpoint} | options, policy, forked)
    if root.scheme in ("gs", "gcs"):
        return _gcs(root, options, policy, forked)
    has_connection_string = "AZURE_STORAGE_CONNECTION_STRING" in os.environ  # Only adlfs reads it.
    if root.scheme in ("az", "abfs", "abfss") and not has_connection_string:
        return _azure(root, options, policy, forked)
    return from_url(root, policy)


def _s3(bucket: str, options: dict[str, Any], policy: RetryPolicy, forked: bool) -> Store:
    endpoint = options["endpoint_override"] = options["endpoint_override"] or _configured(options)
    if "region" not in options and endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        region = region or _aws_session(options).get_config_variable("region")
        options["region"] = region or "us-east-1"
    elif "region" not in options:
        options["region"] = pafs.resolve_s3_region(bucket)
    if forked or options.keys() - {*_KEYS, *_IN_BOTH, *_NOT_IN_ARROW, "region"}:
        if forked and options.keys() & _NOT_IN_ARROW:
            raise WdsrayError(f"A forked process cannot use ?profile or ?requester_pays. {_SPAWN}")
        options["request_timeout"] = max(options["request_timeout"], 1)  # It counts whole seconds.
        once = pafs.AwsDefaultS3RetryStrategy(max_attempts=0)
        return ArrowStore(pafs.S3FileSystem(**options, retry_strategy=once), policy)
    return S3Store(bucket, options, policy)


def _configured(options: dict[str, Any]) -> str:
    """The endpoint that the AWS files name for S3, or ""."""
    configured, default = (
        _botocore_client(options, ignore_files=ignore).meta.endpoint_url for ignore in (False, True)
    )
    return "" if configured == default else configured


def _s3_credentials(options: dict[str, Any]) -> Any:
    """A function that gives the current keys, or None. obstore itself reads no AWS files."""
    keys = list(map(options.get, _KEYS))
    if not keys[0] and "profile" not in options:  # This saves importing botocore.
        names = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
        keys = [os.environ.get(f"AWS_{name}") or None for name in names]
    try:
        found = None if keys[0] else _aws_session(options).get_credentials()
    except WdsrayError:
        raise
    except Exception as error:  # A provider may be any program or service.
        raise CredentialsError(error) from None

    def provide() -> dict[str, Any]:
        names = ("access_key_id", "secret_access_key", "token")
        current = zip(names, found.get_frozen_credentials() if found else keys, strict=False)
        # botocore renews keys more than ten minutes before they expire.
        return dict(current, expires_at=datetime.now(UTC) + timedelta(minutes=10))

    return provide if keys[0] or found else None


def _aws_session(options: dict[str, Any]) -> Any:
    import botocore.session

    session = botocore.session.Session(profile=options.get("profile"))
    if session.profile and session.profile not in session.available_profiles:
        raise WdsrayError(f"There is no profile {session.profile!r} in this node's AWS files.")
    return session


def _botocore_client(options: dict[str, Any], ignore_files: bool = False, **arguments: Any) -> Any:
    """A client that looks for no keys. With `ignore_files`, it looks for no endpoint either."""
    from botocore import UNSIGNED
    from botocore.config import Config

    config = Config(
        signature_version="s3v4" if arguments.get("aws_access_key_id") else UNSIGNED,
        ignore_configured_endpoint_urls=ignore_files or None,
        connect_timeout=options["connect_timeout"],
        read_timeout=options["request_timeout"],
    )
    return _aws_session(options).create_client("s3", config=config, **arguments)


def _gcs(root: Parts, options: dict[str, Any], policy: RetryPolicy, forked: bool) -> Store:
    query = [item for item in root.query.split("&") if item and "_timeout=" not in item]
    if "retry_limit_seconds" not in options:  # Left alone, it retries for 15 minutes.
        query.append(f"retry_limit_seconds={options['request_timeout']}")
    fs, _ = pafs.FileSystem.from_uri(str(root._replace(query="&".join(query))))
    settings = _settings(options, policy)
    emulator = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")
    if endpoint := emulator or _endpoint(options):
        settings["base_url"] = endpoint
    if emulator or options.get("anonymous"):
        settings["skip_signature"] = True
    if not forked and options.keys() <= {*_IN_BOTH, "retry_limit_seconds"}:
        with suppress(GenericError):  # It cannot read every kind of credentials file.
            return GcsStore(fs, lambda: obstore.store.GCSStore(root.path, **settings), policy)
    return ArrowStore(fs, policy)


def _azure(root: Parts, options: dict[str, Any], policy: RetryPolicy, forked: bool) -> Store:
    if forked:
        raise WdsrayError(f"A forked process cannot read {root.scheme}:// URLs. {_SPAWN}")
    account = re.search(r"@(.+)\.(dfs|blob)\.core\.windows\.net", root.path)
    as_adlfs = ["AzureBlobFileSystem", [], {"account_name": account[1]} if account else {}]
    url, settings = f"{root.scheme}://{root.path}", _settings(options, policy)
    return AzureStore(lambda: obstore.store.from_url(url, **settings), origin(as_adlfs), policy)


def _endpoint(options: dict[str, Any]) -> str:
    host = options.get("endpoint_override", "").rstrip("/")
    return host if "://" in host or not host else f"{options.get('scheme', 'https')}://{host}"


def _settings(options: dict[str, Any], policy: RetryPolicy) -> dict[str, Any]:
    """The arguments that all of obstore's stores take."""
    client = {
        "allow_http": True,
        "connect_timeout": timedelta(seconds=options["connect_timeout"]),
        "read_timeout": timedelta(seconds=options["request_timeout"]),
        "timeout": timedelta(days=1),  # A slow transfer is no stall.
    }
    # RetryPolicy does the longer waits, since it warns and can be interrupted.
    retry = {"max_retries": policy.retries, "retry_timeout": timedelta(seconds=4)}
    return {"client_options": client, "retry_config": retry}
