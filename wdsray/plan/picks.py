"""What a plan deals in: sample ids, alone or cut into batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

# An id is a leaf (one `read` in a pipeline) in the high bits and a row of its index below.
ROW_BITS = 44
ROW_MASK = (1 << ROW_BITS) - 1


@dataclass(frozen=True)
class Picks:
    """Samples in delivery order.

    Attributes:
        ids: One id per sample.
        reach: Per sample, the first and last id of the neighbours that will be wanted at about
            the same time. Readers fetch them in one request. None where there is no such hint.
        sizes: The size of each batch, or None if the items are single samples.
    """

    ids: Ints
    reach: Ints | None = None
    sizes: Ints | None = None

    def take(self, items: Ints) -> Picks:
        """The given items: whole batches if there are batches, else samples."""
        if self.sizes is None:
            return Picks(self.ids[items], None if self.reach is None else self.reach[items])
        starts = np.cumsum(self.sizes) - self.sizes
        return self.batches(starts[items], self.sizes[items])

    def batches(self, starts: Ints, sizes: Ints) -> Picks:
        """One batch for each stretch of samples."""
        rows = ranges(starts, sizes)
        return Picks(self.ids[rows], None if self.reach is None else self.reach[rows], sizes)


NOTHING = Picks(np.empty(0, np.int64))


def concat(parts: Sequence[Picks]) -> Picks:
    """The parts, one after another."""
    parts = [part for part in parts if len(part.ids)] or [parts[0]]
    if len(parts) == 1:
        return parts[0]
    reach = None
    if any(part.reach is not None for part in parts):
        reach = np.concatenate(
            [np.column_stack([p.ids, p.ids]) if p.reach is None else p.reach for p in parts]
        )
    sizes = [part.sizes for part in parts if part.sizes is not None]
    ids = np.concatenate([part.ids for part in parts])
    return Picks(ids, reach, np.concatenate(sizes) if sizes else None)


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """`range(start, start + size)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def by_label(labels: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each distinct label, rising, with the places that hold it."""
    if not len(labels):
        return
    if labels.min() == labels.max():
        yield int(labels[0]), slice(None)
        return
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[places[0]]), places


def inverse(places: Sequence[Ints | slice]) -> Ints:
    """What puts results gathered in the order of `by_label` back in the order asked."""
    order: Ints = np.concatenate(places)  # type: ignore[arg-type]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return back


def gather(labels: Ints, positions: Ints, pick: Callable[[int, Ints], Picks]) -> Picks:
    """Call `pick` once for each label's positions, and return the items in the order asked."""
    groups = list(by_label(labels))
    parts = [pick(label, positions[places]) for label, places in groups]
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    return concat(parts).take(inverse([places for _, places in groups]))
