"""`read` and `mix`: where pipelines begin."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from wdsray import checks
from wdsray.batches import Batches
from wdsray.errors import examples
from wdsray.failures import OnError, Policy
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.keys import KeyRule
from wdsray.limits import Limits
from wdsray.pipeline.description import Mixture, Pipeline, ShardSource
from wdsray.plan.mix import Stop
from wdsray.readers import Readers
from wdsray.samples import Samples
from wdsray.storage import urls as url_rules
from wdsray.storage.access import Storage

Mixable = TypeVar("Mixable", Samples, Batches)


def read(
    urls: url_rules.Urls,
    *,
    on_error: OnError = "raise",
    failure_budget: float = 0.8,
    index_dir: str | os.PathLike[str] | None = None,
    filesystem: Any = None,
    key: str = "first_dot",
    channels: str | None = None,
    allow_pipe: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    retries: int = 8,
    timeout: float = 60,
    limits: Limits | None = None,
    readers: Readers | None = None,
) -> Samples:
    """The samples in some tar shards. Nothing is opened until they are used.

    Args:
        urls: A path, folder, glob, brace pattern, "a::b", or a list of them.
        on_error: For a bad shard or sample: "raise", "warn", "skip", or a function that is given
            the `DataError`, and raises or returns False to stop.
        failure_budget: Stop if more than this share of recent samples, or of shards, is skipped.
        index_dir: Where indexes are kept, on disk or object storage. By default, in `cache_dir`.
        filesystem: A pyarrow or fsspec file system for the paths.
        key: Whether a key ends at the "first_dot" or the "last_dot" of a file's name.
        channels: A regular expression that finds a channel's label at the end of a key.
        allow_pipe: Whether to run the shell commands in "pipe:" URLs.
        cache_dir: Each node's folder for indexes and for remote or unpacked data.
        cache_bytes: The most data to keep there.
        retries: Further tries after a passing fault in storage.
        timeout: Seconds of silence after which a request has stalled.
        limits: Sizes above which input is refused.
        readers: Where read tasks run, and with what.
    """
    if not callable(on_error):
        checks.one_of("on_error", on_error, ("raise", "warn", "skip"))
    if checks.amount("failure_budget", failure_budget, zero=True) > 1:
        raise ValueError(f"failure_budget={failure_budget!r}: give a share from 0 to 1")
    for name, value, kind in (("limits", limits, Limits), ("readers", readers, Readers)):
        if not isinstance(value, kind | None):
            raise TypeError(f"{name}={value!r:.80}: give a wdsray.{kind.__name__}(...)")
    shards = ShardSet(
        url_rules.absolute(urls) if filesystem is None else url_rules.separate(urls),
        Storage(filesystem, allow_pipe, cache_dir, cache_bytes, retries, timeout),
        KeyRule(key, channels),
        limits or Limits(),
        None if index_dir is None else url_rules.absolute(index_dir)[0],
    )
    return Samples(
        Pipeline(ShardSource(shards, Policy(on_error, failure_budget), readers or Readers()))
    )


def mix(
    sources: Mapping[str, Mixable],
    weights: Mapping[str, float] | None = None,
    stop: Stop = "first_exhausted",
    max_passes: Mapping[str, float] | float | None = None,
    seed: int = 0,
) -> Mixable:
    """Interleave `Samples`, or `Batches`, so that the shares hold over every short stretch.

    Each pass through a source has a new order. In the next epoch, a source that was cut short
    goes on where it stopped.

    Args:
        sources: The pipelines by name, which is their `__source__` and their key in `info.passes`.
        weights: Each source's share. Without them, the sources take turns.
        stop: An epoch ends when one source has made a pass ("first_exhausted"), when all have
            ("all_exhausted"), when every item has come once
            ("all_exhausted_without_replacement"), or "never".
        max_passes: Caps, at which sources drop out; the epoch ends with the last. A source
            without one makes one pass, or keeps going under "all_exhausted" and "never".
        seed: Changes the order within every source, but for an unshuffled one's first pass.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise TypeError("mix(): give a dict from names to Samples or Batches, such as {'a': a}")
    kinds, names = {type(source) for source in sources.values()}, list(sources)
    if kinds not in ({Samples}, {Batches}):
        found = examples(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"mix(): the sources must be all Samples or all Batches, not {found}")
    if bad := [name for name in names if not isinstance(name, str) or not name]:
        raise TypeError(f"mix(): the sources' names must be text, not {examples(bad)}")
    shares = checks.amounts(
        "weights", dict.fromkeys(names, 1) if weights is None else weights, names
    )
    if lacking := [name for name in names if name not in shares]:
        raise ValueError(f"weights lacks {examples(lacking)}: give 0 to leave a source out")
    if not any(shares.values()):
        raise ValueError("weights are all 0: give at least one source a share")
    if max_passes is not None and not isinstance(max_passes, Mapping):
        max_passes = dict.fromkeys(names, max_passes)
    mixture = Mixture(
        {name: source._pipeline for name, source in sources.items()},
        {name: shares[name] for name in names},
        checks.one_of("stop", stop, get_args(Stop)),
        checks.amounts("max_passes", max_passes or {}, names),
        checks.whole("seed", seed, 0),
    )
    pipeline = Pipeline(mixture)
    chosen = [b.leaf.readers for b in pipeline.branches() if b.leaf.readers != Readers()]
    if any(readers != chosen[0] for readers in chosen):
        raise ValueError("mix(): one task reads all sources, so give them the same readers=")
    _ = pipeline.traits
    return kinds.pop()(pipeline)
