"""The numbered shards of one `write`: their names, their indexes and the job that owns them."""

from __future__ import annotations

import hashlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from wdsray.common.concurrency import concurrently
from wdsray.common.hashing import digest
from wdsray.common.limits import Limits
from wdsray.errors import WdsrayError, examples
from wdsray.index.indexer import edge_ranges, sidecar_facts, sidecar_index
from wdsray.index.shard_index import scan
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.keys import KeyRule
from wdsray.storage import unfinished, urls
from wdsray.storage.access import Storage
from wdsray.storage.disk import pread

FORMAT = 2
_PATTERN = re.compile(r"([^%]*)%(?:0\d+)?d([^%]*\.tar)")
_NO_LIMITS = Limits(member_bytes=sys.maxsize)
_STEP = 8 << 20


@dataclass(frozen=True)
class Output:
    """The files in `folder` whose names are `pattern % number`, and their indexes.

    Attributes:
        job: The digest of the job, which an `OutputLock` fills in. Shards are then stored
            only while the job file has that digest.
        outline: The job's digest without the names of wdsray's own classes and functions.
        channels: The `channels=` that readers need for these shards. It goes into their indexes.
    """

    storage: Storage
    folder: str
    pattern: str
    job: str = ""
    outline: str = ""
    channels: str | None = None

    @classmethod
    def parse(cls, out: str | os.PathLike[str] | Output, filesystem: Any = None) -> Output:
        """From a pattern, or from a folder."""
        if isinstance(out, Output):
            return out
        storage, url = Storage(filesystem), os.fspath(out)
        if url and storage.is_local(url):
            url = urls.local_path(url)
        folder, name = urls.parent(url)
        if not re.search(r"%\d*d", url) and not urls.SHARD_SUFFIX.search(name):
            folder, name = url, "part-%06d.tar"
        if not url or not _PATTERN.fullmatch(name):
            raise ValueError(
                f"Cannot write to {urls.redact(url)!r}: give a folder, or a pattern such as "
                "'out/part-%06d.tar', whose file name has one %d and ends in .tar"
            )
        return cls(storage, folder, name)

    def url(self, number: int) -> str:
        return urls.join(self.folder, self.pattern % number)

    def numbers(self, *, indexes: bool = True) -> list[int]:
        """The numbers of the shards that exist. With `indexes`, a lone index counts too."""
        before, after = map(re.escape, _PATTERN.findall(self.pattern)[0])
        names = self.storage.names(self.folder)
        if indexes:
            names = {name.removeprefix(".wdsray-").removesuffix(".index") for name in names}
        found = filter(None, (re.fullmatch(f"{before}([0-9]+){after}", name) for name in names))
        return sorted(int(match[1]) for match in found if self.pattern % int(match[1]) == match[0])

    def protect(self, numbers: Iterable[int], inputs: Iterable[str]) -> None:
        """Raise if these shards or their folder are among the inputs, by any spelling or link."""
        own = {_canonical(self.storage, self.url(number)) for number in numbers}
        own |= {_canonical(self.storage, self.folder)} if own else set()
        if own and (both := [urls.redact(u) for u in inputs if _canonical(self.storage, u) in own]):
            raise WdsrayError(
                f"write() would replace its own input: {examples(both, 3)}.\nFix: write to another "
                "folder. Not even overwrite=True replaces an input"
            )

    def conflict(self, numbers: Iterable[int], problem: str) -> WdsrayError:
        return WdsrayError(
            f"{urls.redact(self.folder)!r} already has "
            f"{examples((self.pattern % number for number in numbers), 3)}, {problem}.\nFix: write "
            f"elsewhere, or pass overwrite=True (--overwrite) to replace every {self.pattern!r}"
        )

    def contested(self, how: str) -> WdsrayError:
        return WdsrayError(
            f"Cannot write {self.pattern!r} in {urls.redact(self.folder)!r}: another write {how}.\n"
            "Fix: give each write a folder or pattern of its own. Or, once the other has ended, "
            "pass overwrite=True (--overwrite) to replace its shards"
        )

    def owner(self) -> str | None:
        """The digest in the job file, if there is one that this release understands."""
        return self._job_file().get("job")

    def possibly_same_job(self) -> str | None:
        """The digest in the job file, if another release might have given it to this job.

        That is so if the outlines are equal, or if the file is of version 1 and so has none.
        """
        stored = self._job_file()
        return stored.get("job") if stored.get("outline", self.outline) == self.outline else None

    def _job_file(self) -> dict[str, Any]:
        with suppress(ValueError, KeyError, TypeError):
            stored = json.loads(self.storage.read_file(self._job_url) or b"")
            return stored if stored["format"] in (1, FORMAT) else {}
        return {}

    def replace_owner(self, old: list[int]) -> None:
        """Delete the old shards, and write this job's job file."""
        self.mark_unfinished()
        if old:  # The job file goes first, so that no job resumes a half-deleted set of shards.
            self.storage.delete(self._job_url)
        for url in map(self.url, old):
            for file in (*urls.sidecar_urls(url), url):
                self.storage.delete(file)
        stored = json.dumps({"format": FORMAT, "job": self.job, "outline": self.outline})
        self.storage.write_file(self._job_url, stored.encode())

    def mark_unfinished(self) -> None:
        """Make readers refuse these shards."""
        self.storage.write_file(*unfinished.marker(self.folder, self.pattern))

    def mark_finished(self) -> None:
        url, _ = unfinished.marker(self.folder, self.pattern)
        if self.storage.stat(url):
            self.storage.delete(url)

    def read(self, number: int, offset: int, size: int) -> bytes:
        if not size or (shard := self.storage.stat(self.url(number))) is None:
            return b""
        with self.storage.reader(shard) as reader:
            return reader.pread(offset, size)

    def expect_ownership(self) -> None:
        if self.job and self.owner() != self.job:
            raise self.contested("has taken this one's place")

    @property
    def _job_url(self) -> str:
        return urls.join(self.folder, f".wdsray-job-{digest(self.pattern, 4)}.json")

    def finished(self, numbers: list[int]) -> dict[int, dict[str, Any]]:
        """What `put` recorded, for the shards that are whole, indexed and no other job's."""
        shards = ShardSet((), self.storage, KeyRule(), _NO_LIMITS, None)

        def record(number: int) -> dict[str, Any] | None:
            shard = self.storage.stat(self.url(number))
            index = shard and sidecar_index(shards, replace(shard, sidecar=True))
            written = index.facts.get("written") if index else None
            # A run that overwrite=True has replaced may still have stored one more shard.
            return written if written and written.get("job") == self.job else None

        return {n: r for n, r in zip(numbers, concurrently(record, numbers), strict=True) if r}

    def put(self, number: int, pieces: Iterable[Any], record: dict[str, Any]) -> None:
        """Write a shard atomically, then its index. Raises if it exists with other bytes."""
        url, content = self.url(number), hashlib.sha256()
        with self.storage.create(url) as file:
            for piece in pieces:
                with self._disk(url):
                    file.write(piece)
                content.update(piece)
            with self._disk(url):
                file.flush()
            size, fd = file.tell(), file.fileno()
            # The readers' own scan makes the index, so the two cannot disagree.
            index = scan(lambda at, n: pread(fd, at, n), size, rule=KeyRule(), limits=_NO_LIMITS)
            if index.problems:
                raise index.problems[0].at(shard=urls.redact(url))
            facts = sidecar_facts(size, [pread(fd, *edge) for edge in edge_ranges(size)])
            self.expect_ownership()
            if self._checksum(url) not in (None, content.hexdigest()):
                raise self.conflict([number], "with other contents")
        facts["written"] = {**record, "sha256": content.hexdigest(), "job": self.job}
        if self.channels is not None:
            facts["channels"] = self.channels
        self.storage.write_file(urls.sidecar_url(url), replace(index, facts=facts).to_bytes())

    @contextmanager
    def _disk(self, url: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            local = self.storage.is_local(url)
            disk = "its disk" if local else f"{tempfile.gettempdir()!r}, which it passes through"
            raise WdsrayError(
                f"{urls.redact(url)!r} cannot be written: {error.strerror}.\nFix: free some space "
                f"on {disk}, and run this again without overwrite. Finished shards are kept"
            ) from None

    def _checksum(self, url: str) -> str | None:
        if (shard := self.storage.stat(url)) is None:
            return None
        store, steps = self.storage.store(url), range(0, shard.size, _STEP)
        return checksum(store.get(shard, at, min(at + _STEP, shard.size)) for at in steps)


def checksum(pieces: Iterator[Any]) -> str:
    content = hashlib.sha256()
    for piece in pieces:
        content.update(piece)
    return content.hexdigest()


def _canonical(storage: Storage, url: str) -> str:
    # Ray Data and file system objects name an object without its scheme.
    if storage.is_local(url) and urls.is_path(url):
        return os.path.realpath(urls.local_path(url))
    return urls.split(url).path.strip("/")
