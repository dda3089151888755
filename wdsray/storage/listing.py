"""Turns paths, folders, globs and brace patterns into shards, in few requests."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from braceexpand import braceexpand

from wdsray.errors import ShardError, WdsrayError, examples, warn
from wdsray.storage import urls
from wdsray.storage.retry import concurrently
from wdsray.storage.store import Info, Shard, Store

_MOST = 10_000_000
_WORTH_LISTING = 3  # For fewer names than this, a folder may hold far more than we want.
_RANGE = re.compile(r"\{[^{},]+\.\.[^{},]+}")
_NEVER_A_SHARD = re.compile(
    r"\.(idx|tmp|temp|part|partial|crdownload|lock|csv|tsv|parquet|xlsx|jsonl?|txt|md|ya?ml"
    r"|md5|sha\d+)$|~$|(^|/)_SUCCESS$",
    re.IGNORECASE,
)


def list_shards(patterns: Iterable[str], store_for: Callable[[str], Store]) -> list[Shard]:
    """See `Storage.list`."""
    names = [name for pattern in patterns for name in _expand_braces(pattern, store_for)]
    wanted = [url for url, _ in names]
    lister = _Lister(store_for)
    lister.list_crowded_folders(wanted)
    local = all(url.startswith("/") and not store_for(url).remote for url in wanted)
    found = list(map(lister.shards, wanted)) if local else concurrently(lister.shards, wanted)
    # Of a glob's alternatives, as in *.{tar,tgz}, one that matches is enough.
    matched = {group for (_, group), shards in zip(names, found, strict=True) if shards}
    missing = []
    for (url, group), shards in zip(names, found, strict=True):
        if not shards and not (group in matched and _is_glob(url, store_for(url))):
            missing.append(url)
        elif not shards and re.match(r"[^*?]*\{[^*?]*,", group[0]):  # A name may be misspelt.
            warn(f"Found no shard at {urls.redact(url)!r}, so only its alternatives are read.")
    if missing:
        count = f" ({len(missing):,} of {len(wanted):,} names)" if len(wanted) > 1 else ""
        raise WdsrayError(
            f"Found no shard at {examples(map(urls.redact, missing))}{count}. Check the spelling "
            "and any range. A folder gives only the .tar files directly in it, compressed or "
            "not; 'folder/**/*.tar' looks deeper, and 'folder/*' takes other names."
        )
    time.sleep(max(lister.waits))
    return [shard for shards in found for shard in shards]


def _is_glob(url: str, store: Store) -> bool:
    return store.lists and bool(urls.WILDCARD.search(urls.split(url).path))


def _expand_braces(
    pattern: str, store_for: Callable[[str], Store]
) -> list[tuple[str, tuple[str, ...]]]:
    """Each name, with the pattern and the values that its ranges took."""
    if "{" not in pattern:
        return [(pattern, (pattern,))]
    # Braces in the name of an existing folder or file are only text.
    kept = pattern if pattern.startswith("/") and not store_for(pattern).remote else ""
    while kept and not os.path.exists(kept):
        kept = os.path.dirname(kept)
    with suppress(ValueError):
        marked = _RANGE.sub("\0\\g<0>\0", pattern[len(kept) :])
        endings = [end.split("\0") for end in islice(braceexpand(marked, escape=False), _MOST + 1)]
        if len(endings) <= _MOST:
            return [(kept + "".join(end), (pattern, *end[1::2])) for end in endings]
    raise WdsrayError(
        f"The braces in {urls.redact(pattern)!r} do not pair up, or give over {_MOST:,} names. "
        "Write them like 'part-{000..099}.tar' or '{train,val}.tar'."
    )


def _links_upwards(folder: str) -> bool:
    """Whether this is a link to one of the folders on the way to it."""
    path = Path(folder)
    return path.is_symlink() and any(map(path.samefile, path.parents))


class _Lister:
    def __init__(self, store_for: Callable[[str], Store]) -> None:
        self._store_for = store_for
        self._folders: dict[str, dict[str, Info | None]] = {}
        self.waits = [0.0]

    def list_crowded_folders(self, wanted: list[str]) -> None:
        """List each remote folder that holds several of these names."""
        counts = Counter(urls.parent(url)[0] for url in wanted if not url.startswith(urls.PIPE))
        for folder, count in counts.items():
            if count >= _WORTH_LISTING and not urls.WILDCARD.search(urls.split(folder).path):
                store = self._store_for(folder)
                if store.lists and store.remote:
                    with suppress(ShardError):  # Some buckets allow reading but not listing.
                        self._entries(folder)

    def shards(self, url: str) -> list[Shard]:
        """The file at this URL, or else the shards in that folder, or else what it matches."""
        store = self._store_for(url)
        if not store.lists:
            info = store.attempt(url, lambda: store.stat(url))
            return [self._shard(store, url, info, not url.startswith(urls.PIPE))] if info else []
        if wild := _is_glob(url, store):
            matches = () if urls.split(url).path.endswith("/") else self._glob(url)
            files = [file for file in matches if not self._clutter(file, url)]
        elif info := self._stat(store, url):
            return [self._with_sidecar(store, url, info)]
        if not wild or not files:
            folders = self._glob(url, folders=True) if wild else [url]
            files = [
                urls.join(folder, name)
                for folder in folders
                for name, info in self._entries(folder).items()
                if info and urls.SHARD_SUFFIX.search(name) and not name.startswith(".")
            ]
        infos = ((file, self._stat(store, file)) for file in sorted(set(files)))
        return [self._with_sidecar(store, file, info) for file, info in infos if info]

    def _glob(self, url: str, folders: bool = False) -> Iterator[str]:
        parts = urls.split(url)
        steps = parts.path.rstrip("/").split("/")
        first = next(at for at, step in enumerate(steps) if urls.WILDCARD.search(step))
        root = "/".join(steps[:first]) or ("/" if first else "")
        return self._walk(str(parts._replace(path=root)), steps[first:], folders)

    def _walk(self, folder: str, steps: list[str], folders: bool) -> Iterator[str]:
        step, *rest = steps
        entries = self._entries(folder)
        names = [name for name in entries if step.startswith(".") or not name.startswith(".")]
        if step == "**":
            if len(folder) > 1000 or (folder.startswith("/") and _links_upwards(folder)):
                raise WdsrayError(
                    f"Links form a loop at {urls.redact(folder)[:200]!r}. Remove that link, or "
                    "name the folders without '**'."
                )
            yield from self._walk(folder, rest or ["*"], folders)
            for name in names:
                if entries[name] is None:
                    yield from self._walk(urls.join(folder, name), steps, folders)
            return
        # A name such as "run[1]" means itself if it exists.
        for name in [step] if step in entries else (n for n in names if fnmatchcase(n, step)):
            if rest and entries[name] is None:
                yield from self._walk(urls.join(folder, name), rest, folders)
            elif not rest and (entries[name] is None) == folders:
                yield urls.join(folder, name)

    @staticmethod
    def _clutter(file: str, pattern: str) -> bool:
        """Whether a wildcard at the pattern's end caught an index, a table or the like."""
        open_ended = urls.split(pattern).path.endswith("*")
        return open_ended and bool(_NEVER_A_SHARD.search(urls.split(file).path))

    def _entries(self, folder: str) -> dict[str, Info | None]:
        key = urls.parent(urls.join(folder, "_"))[0]  # The same with or without a last slash.
        if key not in self._folders:
            store = self._store_for(key)
            self._folders[key] = store.attempt(key, lambda: store.entries(key), "listed")
        return self._folders[key]

    def _stat(self, store: Store, url: str) -> Info | None:
        folder, name = urls.parent(url)
        if folder in self._folders:
            return self._folders[folder].get(name)
        return store.attempt(url, lambda: store.stat(url)) if name else None

    def _with_sidecar(self, store: Store, url: str, info: Info) -> Shard:
        index = None
        with suppress(ShardError):
            index = self._stat(store, urls.sidecar_url(url))
        return self._shard(store, url, info, index is not None and index.mtime >= info.mtime)

    def _shard(self, store: Store, url: str, info: Info, sidecar: bool) -> Shard:
        # A rewrite within one tick of the file's clock would keep the stamp. Waiting out the tick
        # before anything is read means that every later rewrite shows.
        tick = 1.05 if info.mtime % 1 == 0 else 0.02
        if (wait := info.mtime + tick - time.time()) > 0:
            self.waits.append(min(wait, tick))
        return store.shard(url, info, sidecar)
