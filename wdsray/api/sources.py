"""`read`: where pipelines begin."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from wdsray.api.samples import Samples
from wdsray.columns.indexed import ShardSource
from wdsray.columns.key_pattern import KeyPattern
from wdsray.common import checks
from wdsray.common.limits import Limits
from wdsray.index.counts import checked_counts
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.keys import KeyRule
from wdsray.pipeline.pipeline import Pipeline
from wdsray.reader.failures import OnError, Policy
from wdsray.reader.resources import Readers
from wdsray.storage import urls as url_rules
from wdsray.storage.access import Storage


def read(
    urls: url_rules.Urls,
    *,
    counts: int | Mapping[str, int] | str | os.PathLike[str] | None = None,
    on_error: OnError = "raise",
    failure_budget: float = 0.8,
    index_dir: str | os.PathLike[str] | None = None,
    filesystem: Any = None,
    key: str = "first_dot",
    key_pattern: str | None = None,
    channels: str | None = None,
    select_channels: Sequence[str | int] | None = None,
    allow_pipe: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    retries: int = 8,
    timeout: float = 60,
    outage_timeout: float = 600,
    headers: Mapping[str, str] | None = None,
    limits: Limits | None = None,
    readers: Readers | None = None,
) -> Samples:
    """The samples in some tar shards or JSON Lines files. Nothing is opened until they are used.

    Example:
        >>> samples = wdsray.read("screen/part-{000..002}.tar", on_error="warn")

    Args:
        urls: A path, folder, glob, brace pattern, "a::b", or a list of them.
        counts: The samples in each shard, so that a shard is indexed only when its turn comes: one
            number for all, a dict by file name or URL, or a file. A bare name, such as
            "sizes.json", "_info.json" or "*_stats.json", is looked for beside the shards.
        on_error: For a bad shard or sample: "raise", "warn", "skip", or a function that is given
            the `DataError`, and raises or returns False to stop.
        failure_budget: Stop if more than this share of recent samples, or of shards, is skipped.
        index_dir: Where indexes are kept, on disk or object storage. By default, in `cache_dir`.
        filesystem: A pyarrow or fsspec file system for the paths.
        key: Whether a key ends at the "first_dot" or the "last_dot" of a file's name.
        key_pattern: A regular expression that is searched for in each key. Its named groups
            become columns.
        channels: A regular expression that finds a channel's label at the end of a key.
        select_channels: The labels of the channels to read, in the order to stack them, such as
            ["3", "1"]. The others are not fetched. By default all, in natural order.
        allow_pipe: Whether to run the shell commands in "pipe:" URLs.
        cache_dir: Each node's folder for indexes and for remote or unpacked data.
        cache_bytes: The most data to keep there.
        retries: Further tries, in quick succession, after a transient fault in storage.
        timeout: Seconds of silence after which a request has stalled.
        outage_timeout: Seconds for which throttling, server errors and expired credentials are
            waited out, before the run stops. `on_error` never skips them.
        headers: HTTP headers for the hosts that `urls` name. No other host is sent them.
        limits: Sizes above which input is refused.
        readers: Where read tasks run, and with what.

    Returns:
        `Samples` in stored order. Each is a dict of bytes, with `__key__` and `__url__`.
    """
    if not callable(on_error):
        checks.one_of("on_error", on_error, ("raise", "warn", "skip"))
    if checks.amount("failure_budget", failure_budget, zero=True) > 1:
        raise ValueError(f"failure_budget={failure_budget!r}: give a share from 0 to 1")
    for name, value, kind in (("limits", limits, Limits), ("readers", readers, Readers)):
        if not isinstance(value, kind | None):
            raise TypeError(f"{name}={value!r:.80}: give a wdsray.{kind.__name__}(...)")
    urls = url_rules.separate(urls)
    access = retries, timeout, outage_timeout, url_rules.bind_headers(headers, urls)
    shards = ShardSet(
        url_rules.absolute(urls) if filesystem is None else urls,
        Storage(filesystem, allow_pipe, cache_dir, cache_bytes, *access),
        KeyRule(key, channels, select_channels),
        limits or Limits(),
        None if index_dir is None else url_rules.absolute(index_dir)[0],
        checked_counts(counts, on_disk=filesystem is None),
    )
    providers = () if key_pattern is None else (KeyPattern(key_pattern),)
    policy = Policy(on_error, failure_budget)
    return Samples(Pipeline(ShardSource(shards, policy, readers or Readers(), providers=providers)))
