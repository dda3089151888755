"""Turns paths, folders, globs and brace patterns into shards, in few requests.

braceexpand and fnmatch do the matching. The walk is ours, so that it lists only folders that can
still match. fsspec's glob lists the whole tree under the first wildcard: for `*/shards/*.tar`
beside 20,000 other files, that takes over 30 times as long, even on a local disk.
"""

from __future__ import annotations

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from braceexpand import braceexpand

from wdsray.common.concurrency import concurrently
from wdsray.errors import WdsrayError, examples, warn
from wdsray.storage import unfinished, urls
from wdsray.storage.retry import AccessError
from wdsray.storage.store import Entries, FileInfo, Shard, Store

_MOST_NAMES = 10_000_000
_WORTH_LISTING = 3  # Fewer names in a folder are asked for singly, as the folder may be huge.
_RANGE = re.compile(r"\{[^{},]+\.\.[^{},]+}")
_LINES = re.compile(r"\.((jsonl|ndjson)(\.(gz|bz2|xz|zstd?))?|json\.(gz|bz2|xz|zstd?))$", re.I)
_CLUTTER = re.compile(
    r"\.(idx|tmp|temp|part|partial|crdownload|lock|csv|tsv|parquet|xlsx|json|txt|md|ya?ml"
    r"|md5|sha\d+)$|~$|^_SUCCESS$",
    re.IGNORECASE,
)


class FileKind(NamedTuple):
    """What a listing looks for.

    Attributes:
        noun: What messages call such a file.
        names: Patterns of file names. A folder gives the matches of the first that has any.
        advice: What to say when nothing is found.
    """

    noun: str
    names: Sequence[re.Pattern[str]]
    advice: str


SHARDS = FileKind(
    "shard",
    (urls.SHARD_SUFFIX, _LINES),
    "A folder gives only the .tar files directly in it, or else its .jsonl files, compressed or "
    "not; 'folder/**/*.tar' looks deeper, and 'folder/*' takes other names.",
)


class Lister:
    """One listing, which asks for each folder once."""

    def __init__(self, store_for: Callable[[str], Store], kind: FileKind) -> None:
        self._store_for, self._kind = store_for, kind
        self._folders: dict[str, Entries] = {}
        self._waits = [0.0]

    def find(self, patterns: Iterable[str]) -> list[Shard]:
        """See `Storage.list`."""
        names = [name for pattern in patterns for name in self._expand_braces(pattern)]
        wanted, (noun, _, advice) = [url for url, _ in names], self._kind
        self._list_crowded_folders(wanted)
        local = all(map(self._is_local, wanted))
        found = list(map(self._shards, wanted)) if local else concurrently(self._shards, wanted)
        # Of a glob's alternatives, as in *.{tar,tgz}, one that matches is enough.
        matched = {group for (_, group), shards in zip(names, found, strict=True) if shards}
        missing = []
        for (url, group), shards in zip(names, found, strict=True):
            if not shards and not (group in matched and self._is_glob(url)):
                missing.append(url)
            elif not shards and re.match(r"[^*?]*\{[^*?]*,", group[0]):  # A name may be misspelt.
                warn(f"Found no {noun} at {urls.redact(url)!r}, so only its alternatives are read.")
        if missing:
            count = f" ({len(missing):,} of {len(wanted):,} names)" if len(wanted) > 1 else ""
            raise WdsrayError(
                f"Found no {noun} at {examples(map(urls.redact, missing))}{count}. Check the "
                f"spelling and any range. {advice}"
            )
        files = [shard for shards in found for shard in shards]
        self._refuse_unfinished(files)
        time.sleep(max(self._waits))
        return files

    def _refuse_unfinished(self, shards: list[Shard]) -> None:
        """This lists no further remote folder, and lets one shard be read by its name."""
        by_folder = defaultdict[str, list[str]](list)
        for folder, name in (urls.parent(shard.url) for shard in shards):
            by_folder[folder].append(name)
        for folder, own in by_folder.items():
            names: Iterable[str] = self._folders.get(folder, ())
            if not names and len(own) > 1 and self._is_local(folder):
                with suppress(OSError):
                    names = os.listdir(folder)
            unfinished.refuse(folder, names, own, self._read)

    def _read(self, url: str) -> bytes | None:
        store = self._store_for(url)
        return store.retry_or_none(store.read_file, url)

    def _is_local(self, url: str) -> bool:
        return url.startswith("/") and not self._store_for(url).remote

    def _is_glob(self, url: str) -> bool:
        return self._store_for(url).lists and bool(urls.WILDCARD.search(urls.split(url).path))

    def _expand_braces(self, pattern: str) -> list[tuple[str, tuple[str, ...]]]:
        """Each name with its group: the pattern, and the values that its ranges took.

        Names in one group differ only in their alternatives, as in `{a,b}`.
        """
        if "{" not in pattern:
            return [(pattern, (pattern,))]
        # Braces in the name of an existing folder or file are only text.
        kept = pattern if self._is_local(pattern) else ""
        while kept and not os.path.exists(kept):
            kept = os.path.dirname(kept)
        with suppress(ValueError):
            # NULs around each range let its value be found again in the result.
            expanded = braceexpand(_RANGE.sub("\0\\g<0>\0", pattern[len(kept) :]), escape=False)
            endings = [end.split("\0") for end in islice(expanded, _MOST_NAMES + 1)]
            if len(endings) <= _MOST_NAMES:
                return [(kept + "".join(end), (pattern, *end[1::2])) for end in endings]
        raise WdsrayError(
            f"The braces in {urls.redact(pattern)!r} do not pair up, or give over {_MOST_NAMES:,} "
            "names. Write them like 'part-{000..099}.tar' or '{train,val}.tar'."
        )

    def _list_crowded_folders(self, wanted: list[str]) -> None:
        """List each remote folder that holds several of these names."""
        counts = Counter(urls.parent(url)[0] for url in wanted if not url.startswith(urls.PIPE))
        for folder, count in counts.items():
            if count >= _WORTH_LISTING and not urls.WILDCARD.search(urls.split(folder).path):
                store = self._store_for(folder)
                if store.lists and store.remote:
                    with suppress(AccessError):  # Some buckets allow reading but not listing.
                        self._entries(folder)

    def _shards(self, url: str) -> list[Shard]:
        """The files that this URL names or matches, or else the shards in such folders."""
        matches = dict(self._glob(url)) if self._is_glob(url) else {url: self._stat(url)}
        files = {file: info for file, info in matches.items() if info}
        if not files and self._store_for(url).lists:
            for folder in matches:
                files |= self._in_folder(folder)
        return [self._shard(file, files[file]) for file in sorted(files)]

    def _in_folder(self, folder: str) -> dict[str, FileInfo]:
        files = {n: info for n, info in self._entries(folder).items() if info and n[:1] != "."}
        fitting = (list(filter(pattern.search, files)) for pattern in self._kind.names)
        return {urls.join(folder, name): files[name] for name in next(filter(None, fitting), [])}

    def _glob(self, url: str) -> Iterator[tuple[str, FileInfo | None]]:
        """The matches. A final `/` keeps only folders, and a final `*` leaves out clutter."""
        parts = urls.split(url)
        steps = parts.path.rstrip("/").split("/")
        first = next(at for at, step in enumerate(steps) if urls.WILDCARD.search(step))
        root = "/".join(steps[:first]) or ("/" if first else "")
        found = list(self._walk(str(parts._replace(path=root)), steps[first:]))
        unwanted = self._clutter([name for _, name, info in found if info])
        for folder, name, info in found:
            is_clutter = parts.path.endswith("*") and name in unwanted
            if not info or not (parts.path.endswith("/") or is_clutter):
                yield urls.join(folder, name), info

    def _clutter(self, names: list[str]) -> set[str]:
        """JSON Lines beside tars are their metadata. By themselves, they are the shards."""
        own = {name for name in names if any(one.search(name) for one in self._kind.names)}
        clutter = {name for name in names if name not in own and _CLUTTER.search(name)}
        lines = set(filter(_LINES.search, names)) if self._kind is SHARDS else set()
        return clutter | lines if set(names) - clutter - lines else clutter

    def _walk(self, folder: str, steps: list[str]) -> Iterator[tuple[str, str, FileInfo | None]]:
        """The (folder, name, info) of all that matches `steps`, which are a glob's segments."""
        step, *rest = steps
        entries = self._entries(folder)
        names = [name for name in entries if step.startswith(".") or not name.startswith(".")]
        if step == "**":
            if len(folder) > 1000 or (folder.startswith("/") and _links_upwards(folder)):
                raise WdsrayError(
                    f"Links form a loop at {urls.redact(folder)[:200]!r}. Remove that link, or "
                    "name the folders without '**'."
                )
            yield from self._walk(folder, rest or ["*"])
            rest = steps  # In each folder below, it all applies again.
        # A name such as "run[1]" means itself if it exists.
        for name in [step] if step in entries else (n for n in names if fnmatchcase(n, step)):
            info = entries[name]
            if not rest:
                yield folder, name, info
            elif info is None or info.also_folder:
                yield from self._walk(urls.join(folder, name), rest)

    def _entries(self, folder: str) -> Entries:
        key = urls.parent(urls.join(folder, "_"))[0]  # The same with or without a last slash.
        if key not in self._folders:
            store = self._store_for(key)
            self._folders[key] = store.retry_or_none(store.entries, key, "listed") or {}
        return self._folders[key]

    def _stat(self, url: str) -> FileInfo | None:
        store, (folder, name) = self._store_for(url), urls.parent(url)
        if folder in self._folders:
            return self._folders[folder].get(name)
        info = store.retry_or_none(store.stat, url) if name or not store.lists else None
        if info and not info.size and store.remote and store.lists:
            with suppress(AccessError):  # An empty object may only mark a folder.
                return None if self._entries(url) else info
        return info

    def _shard(self, url: str, info: FileInfo) -> Shard:
        # A rewrite within one tick of the file's clock would keep the stamp. Waiting out the tick
        # before anything is read means that every later rewrite shows.
        tick = 1.05 if info.mtime % 1 == 0 else 0.02
        if (wait := info.mtime + tick - time.time()) > 0:
            self._waits.append(min(wait, tick))
        store, index = self._store_for(url), None
        if not store.lists:  # Whether it has an index is found out when that is needed.
            return store.shard(url, info, sidecar=not url.startswith(urls.PIPE))
        with suppress(AccessError):
            index = next(filter(None, map(self._stat, urls.sidecar_urls(url))), None)
        return store.shard(url, info, sidecar=index is not None and index.mtime >= info.mtime)


def _links_upwards(folder: str) -> bool:
    """Whether this is a link to one of the folders on the way to it."""
    path = Path(folder)
    return path.is_symlink() and any(map(path.samefile, path.parents))
