"""Which shards to read, and how their files become samples."""

from __future__ import annotations

from dataclasses import dataclass, field

from wdsray.common.limits import Limits
from wdsray.index.counts import Counts
from wdsray.index.tar.keys import KeyRule
from wdsray.storage.access import Storage


@dataclass(frozen=True)
class ShardSet:
    """The arguments of `read` that decide what the index holds and where it is kept."""

    urls: tuple[str, ...] = field(repr=False)
    storage: Storage
    rule: KeyRule
    limits: Limits
    index_dir: str | None = field(repr=False)
    counts: Counts | None = field(default=None, repr=False)
