"""Says what a change was, and how the run goes on."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher

from wdsray.resume.history import History
from wdsray.resume.outline import ShardOutline


def changes(old: History, new: History, again: list[str]) -> list[str]:
    """One sentence for each difference, and for each source that is in the middle of a pass.

    `again` are the sources in which a sample that was cut comes again whole.
    """
    whole = (
        f"source {name!r} gives the sample that a batch had cut again, whole" for name in again
    )
    return [*_steps(old.lines, new.lines), *_sources(old, new), *whole]


def _steps(old: list[str], new: list[str]) -> Iterator[str]:
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "replace" and b - a == d - c:
            yield from map("{} is now {}".format, old[a:b], new[c:d])
        elif kind != "equal":
            yield from map("{} is gone".format, old[a:b])
            yield from map("{} is new".format, new[c:d])


def _sources(old: History, new: History) -> Iterator[str]:
    if new.start == old.start:
        return
    before, now, start = old.outline.shards_by_read(), new.outline.shards_by_read(), new.start
    continued = {name: start.renamed.get(name, name) for name in now if name in start.passes}
    yield from (f"source {name!r} is gone" for name in before if name not in continued.values())
    for name, shards in now.items():
        if (was := continued.get(name)) is None or was not in before:
            yield f"source {name!r} is {'back' if name in start.passes else 'new'}"
        else:
            if was != name:
                yield f"source {was!r} is now called {name!r}"
            yield from _shards(name, before[was], shards)
        if left := start.left.get(name):
            total = sum(shard.kept for shard in shards)
            ahead = (left - 1) // total  # Passes that later steps had drawn on, and not yet given.
            number, left = start.passes[name] + 1 - ahead, left - ahead * total
            yield f"source {name!r} goes on in pass {number:,}, with {left:,} of {total:,} to come"


def _shards(name: str, old: list[ShardOutline], new: list[ShardOutline]) -> Iterator[str]:
    for verb, these, those in (("loses", old, new), ("gains", new, old)):
        others = {shard.digest for shard in those}
        if only := [shard.kept for shard in these if shard.digest not in others]:
            shards = f"{len(only):,} shard{'s' * (len(only) > 1)}"
            yield f"source {name!r} {verb} {shards} of {sum(only):,} samples"
