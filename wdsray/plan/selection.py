"""What an order gives: the ids of some samples, alone or cut into batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from wdsray.common.arrays import Ints, Mask, by_label, inverse, ranges

# An id is a leaf (one `read` in a pipeline) in the high bits and a row of its index below.
ROW_BITS = 44
ROW_MASK = (1 << ROW_BITS) - 1


@dataclass(frozen=True)
class Selection:
    """Samples in delivery order.

    Attributes:
        ids: One id per sample.
        neighbours: For each sample, the first and last id of a stretch around it that will be
            read at about the same time, and so is fetched in one request. None without such hints.
        sizes: The size of each batch, or None if the items are single samples.
        marks: What a batch step says of each sample; a mark that is absent counts as 0.
            `reused` is 1 for a sample's extra turns in a pass. Packing puts items `start` to
            `stop` of the sample's `length` in a `row` of the batch. `height` and `width` are its
            bucket's. `upcoming` is one more than the id of a sample whose shard will be needed
            soon, and so should be indexed.
    """

    ids: Ints
    neighbours: Ints | None = None
    sizes: Ints | None = None
    marks: Mapping[str, Ints] = field(default_factory=dict)

    def mark(self, name: str) -> Ints:
        return self.marks[name] if name in self.marks else np.zeros_like(self.ids)

    @property
    def counted(self) -> Mask:
        """True once for each sample that a pass draws, however often it is reused or cut."""
        return (self.mark("reused") == 0) & (self.mark("start") == 0)

    def samples(self) -> Selection:
        """Each sample once: no batches, no extra turns, and only the first piece of a cut one."""
        ids, starts, stops = self.ids, self.mark("start"), self.mark("stop")
        firsts = self.mark("reused") == 0
        firsts[1:] &= (starts[1:] == 0) | (ids[1:] != ids[:-1]) | (starts[1:] != stops[:-1])
        return Selection(ids[firsts], marks={"start": starts[firsts]})

    def take(self, items: Ints) -> Selection:
        """The given items: whole batches if there are batches, else samples."""
        if self.sizes is None:
            return self._samples(items, None)
        starts = np.cumsum(self.sizes) - self.sizes
        return self.batches(starts[items], self.sizes[items])

    def batches(self, starts: Ints, sizes: Ints) -> Selection:
        """One batch for each stretch of samples."""
        return self._samples(ranges(starts, sizes), sizes)

    def _samples(self, places: Ints, sizes: Ints | None) -> Selection:
        neighbours = None if self.neighbours is None else self.neighbours.take(places, axis=0)
        marks = {name: mark[places] for name, mark in self.marks.items()}
        return Selection(self.ids[places], neighbours, sizes, marks)


NOTHING = Selection(np.empty(0, np.int64))


def concat(parts: Sequence[Selection]) -> Selection:
    """The parts, one after another."""
    parts = [part for part in parts if len(part.ids)] or [parts[0]]
    if len(parts) == 1:
        return parts[0]
    neighbours = None
    if any(part.neighbours is not None for part in parts):
        neighbours = np.concatenate(
            [
                np.column_stack([p.ids, p.ids]) if p.neighbours is None else p.neighbours
                for p in parts
            ]
        )
    sizes = [part.sizes for part in parts if part.sizes is not None]
    ids = np.concatenate([part.ids for part in parts])
    names = dict.fromkeys(name for part in parts for name in part.marks)
    marks = {name: np.concatenate([part.mark(name) for part in parts]) for name in names}
    return Selection(ids, neighbours, np.concatenate(sizes) if sizes else None, marks)


def gather(labels: Ints, positions: Ints, pick: Callable[[int, Ints], Selection]) -> Selection:
    """Call `pick` once for each label's positions, and return the items in the order asked."""
    groups = list(by_label(labels))
    parts = [pick(label, positions[places]) for label, places in groups]
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    return concat(parts).take(inverse([places for _, places in groups]))
