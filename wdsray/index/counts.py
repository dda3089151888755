"""`read(counts=...)`: how many samples each shard is said to hold, and whether it does."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wdsray.common import checks
from wdsray.common.concurrency import concurrently
from wdsray.errors import DataError, SampleError, ShardError, WdsrayError, examples
from wdsray.storage import urls
from wdsray.storage.access import Storage

Pairs = tuple[tuple[str, int], ...]  # The name, path or URL of each shard, and its count.
Counts = int | Pairs | str  # The same for every shard, those of each, or the file that has them.
_Table = dict[str, int | None]  # The count for each ending of a path; None if it is ambiguous.


def checked_counts(counts: Any, *, on_disk: bool) -> Counts | None:
    """The argument of `read`. With `on_disk`, a path is made to mean the same in any folder."""
    if isinstance(counts, Mapping):
        return _pairs(counts.items())
    if isinstance(counts, str | os.PathLike):
        is_name = isinstance(counts, str) and "/" not in counts
        return os.fspath(counts) if is_name or not on_disk else urls.absolute(counts)[0]
    if isinstance(counts, Iterable):
        raise TypeError("counts: give a number, a dict from shards' names to numbers, or a file")
    return checks.whole_or_none("counts", counts)


def counts_of(counts: Counts, shards: Sequence[str], storage: Storage) -> list[int]:
    """The count of the shard at each URL. Counts of other shards are passed over."""
    if isinstance(counts, int):
        return [counts] * len(shards)
    if isinstance(counts, str):
        files = [_file_for(counts, shard) for shard in shards]
        distinct = list(dict.fromkeys(files))
        tables = concurrently(lambda file: _load(file, storage), distinct)
        table_in = dict(zip(distinct, tables, strict=True))
        found = [_look_up(table_in[f], shard) for f, shard in zip(files, shards, strict=True)]
    else:
        table = _table(counts)
        found = [_look_up(table, shard) for shard in shards]
    if lacking := [shard for shard, count in zip(shards, found, strict=True) if count is None]:
        raise WdsrayError(
            f"counts= has no count for {examples(map(urls.redact, lacking), 3)} ({len(lacking):,} "
            f"of {len(shards):,} shards).\nFix: give one for each shard, by its file name or URL"
        )
    return [count or 0 for count in found]


def check_count(shard: str, count: int, whole: int, problems: Sequence[DataError]) -> None:
    """Raise unless a shard with so many `whole` samples and these problems can have that count.

    The count may include samples that are withheld, and any number that damage has hidden.
    """
    withheld = sum(isinstance(problem, SampleError) for problem in problems)
    damaged = any(isinstance(problem, ShardError) for problem in problems)
    if count < whole or (count > whole + withheld and not damaged):
        raise WdsrayError(
            f"counts= gives {count:,} samples for the shard {shard!r}, but it holds "
            f"{whole + withheld:,}.\nFix: correct its count, in a dict if the shards differ; or "
            "leave counts= out, so that wdsray counts them"
        )


def _pairs(items: Iterable[tuple[Any, Any]]) -> Pairs:
    named = ((os.fspath(name), count) for name, count in items)
    return tuple((n, checks.whole(f"counts[{urls.redact(n)!r}]", count, 0)) for n, count in named)


def _endings(url: str) -> list[str]:
    """From the whole path down to the name. Where that lacks a suffix, the query counts too."""
    if url.startswith(urls.PIPE):
        url = next(iter(urls.paths_named(url)), url)
    path = urls.split(url).path
    parts = (path if urls.names_shard(path) else urls.redact(url)).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _table(pairs: Pairs) -> _Table:
    table: _Table = {}
    for name, count in pairs:
        for ending in _endings(name):
            table[ending] = count if table.get(ending, count) == count else None
    return table | dict(pairs)


def _look_up(table: _Table | int, shard: str) -> int | None:
    """The count for the longest ending of the shard's path that has one."""
    if isinstance(table, int):
        return table
    return next((table[ending] for ending in _endings(shard) if ending in table), None)


def _file_for(pattern: str, shard: str) -> str:
    """A bare name means the file beside the shard, and `*` is the shard's name less its suffix."""
    folder, name = urls.parent(shard)
    if "/" in pattern:
        folder, pattern = urls.parent(pattern)
    return urls.join(folder, pattern.replace("*", urls.stem(name)))


def _load(file: str, storage: Storage) -> _Table | int:
    """The counts in a file of open_clip's or timm's, or the one count in img2dataset's."""
    if (data := storage.read_file(file)) is None:
        raise WdsrayError(
            f"counts= names {urls.redact(file)!r}, which is not there.\nFix: give the name of a "
            "file beside the shards, such as 'sizes.json', or the path or URL of another"
        )
    try:
        content = json.loads(data)
        if "successes" in content:
            return checks.whole("successes", content["successes"], 0)
        if "splits" not in content:
            return _table(_pairs(content.items()))
        splits = content["splits"].values()
        each = (zip(split["filenames"], split["shard_lengths"], strict=True) for split in splits)
        return _table(_pairs(pair for pairs in each for pair in pairs))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise WdsrayError(
            f"{urls.redact(file)!r} holds no counts: {error!r:.200}.\nFix: give JSON from shards' "
            "names to numbers, timm's _info.json, or img2dataset's '*_stats.json'"
        ) from None
