"""Chooses and sets up the client for a bucket.

obstore serves S3, GCS and Azure. pyarrow or fsspec does where a URL has an option that obstore
lacks, and in a child that was forked with obstore loaded, where it would wait for ever on threads
that the child does not have. Either way the stamps are the same.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote

import fsspec
import obstore.store
import pyarrow.fs as pafs
from obstore.exceptions import GenericError

from wdsray.errors import WdsrayError
from wdsray.storage.cloud import AzureStore, CloudStore, GcsStore
from wdsray.storage.filesystems import ArrowStore, FsspecStore, origin
from wdsray.storage.retry import RetryPolicy
from wdsray.storage.store import Store
from wdsray.storage.urls import Parts

_KEYS = ("access_key", "secret_key", "session_token")
_SHARED = {"anonymous", "scheme", "endpoint_override", "request_timeout", "connect_timeout"}
_NOT_IN_ARROW = {"profile", "requester_pays"}
_SPAWN = "In a torch DataLoader, pass multiprocessing_context='spawn'."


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
    if root.scheme in ("hdfs", "viewfs"):
        return ArrowStore(pafs.FileSystem.from_uri(str(root))[0], policy)
    has_connection_string = "AZURE_STORAGE_CONNECTION_STRING" in os.environ
    if root.scheme in ("az", "abfs", "abfss") and not has_connection_string:
        if forked:
            raise WdsrayError(f"A forked process cannot read {root.scheme}:// URLs. {_SPAWN}")
        account = re.search(r"@(.+)\.(dfs|blob)\.core\.windows\.net", root.path)
        as_adlfs = ["AzureBlobFileSystem", [], {"account_name": account[1]} if account else {}]
        settings = _settings(options, policy)
        url = f"{root.scheme}://{root.path}"
        return AzureStore(lambda: obstore.store.from_url(url, **settings), origin(as_adlfs), policy)
    try:
        fsspec.get_filesystem_class(root.scheme)
    except (ValueError, ImportError) as error:
        raise WdsrayError(f"Cannot open {root.scheme}:// URLs: {error}") from None
    return FsspecStore(fsspec.url_to_fs(str(root))[0], policy)


def _s3(bucket: str, options: dict[str, Any], policy: RetryPolicy, forked: bool) -> Store:
    config = {}
    if profile := options.get("profile") or os.environ.get("AWS_PROFILE"):
        config = _session(None).full_config["profiles"].get(profile, {})
        if not config and "profile" in options:
            raise WdsrayError(f"There is no profile {profile!r} in this node's AWS configuration.")
    endpoint = options["endpoint_override"] or config.get("endpoint_url", "")
    options["endpoint_override"] = endpoint
    if "region" not in options and endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        options["region"] = region or config.get("region", "us-east-1")
    elif "region" not in options:
        options["region"] = pafs.resolve_s3_region(bucket)
    if forked or options.keys() - {*_KEYS, *_SHARED, *_NOT_IN_ARROW, "region"}:
        if forked and options.keys() & _NOT_IN_ARROW:
            raise WdsrayError(f"A forked process cannot use ?profile or ?requester_pays. {_SPAWN}")
        options["request_timeout"] = max(options["request_timeout"], 1)  # It counts whole seconds.
        once = pafs.AwsDefaultS3RetryStrategy(max_attempts=0)
        return ArrowStore(pafs.S3FileSystem(**options, retry_strategy=once), policy)

    def client() -> Any:
        settings = _settings(options, policy) | {"region": options["region"]}
        if url := _endpoint(options):
            settings |= {"endpoint": url, "aws_endpoint_url_s3": url}
        if options.get("requester_pays"):
            settings["request_payer"] = True
        provider = None if options.get("anonymous") else _credentials(options)
        settings |= {"credential_provider": provider} if provider else {"skip_signature": True}
        return obstore.store.S3Store(bucket, **settings, disable_bulk_delete=True)

    return CloudStore(client, origin(["s3", None, endpoint, None, None, None]), policy)


def _credentials(options: dict[str, Any]) -> Any:
    """A function that gives the current keys, or None. obstore itself reads no AWS files."""
    keys = list(map(options.get, _KEYS))
    if not keys[0] and "profile" not in options:  # This saves importing botocore.
        names = ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
        keys = [os.environ.get(f"AWS_{name}") or None for name in names]
    found = None if keys[0] else _session(options.get("profile")).get_credentials()

    def provide() -> dict[str, Any]:
        names = ("access_key_id", "secret_access_key", "token")
        current = zip(names, found.get_frozen_credentials() if found else keys, strict=False)
        # botocore renews keys more than ten minutes before they expire.
        return dict(current, expires_at=datetime.now(UTC) + timedelta(minutes=10))

    return provide if keys[0] or found else None


def _session(profile: str | None) -> Any:
    import botocore.session

    return botocore.session.Session(profile=profile)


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
    if not forked and options.keys() <= {*_SHARED, "retry_limit_seconds"}:
        with suppress(GenericError):  # It cannot read every kind of credentials file.
            return GcsStore(fs, lambda: obstore.store.GCSStore(root.path, **settings), policy)
    return ArrowStore(fs, policy)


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
    # Longer waits are ours, which warn and can be interrupted.
    retry = {"max_retries": policy.retries, "retry_timeout": timedelta(seconds=4)}
    return {"client_options": client, "retry_config": retry}
