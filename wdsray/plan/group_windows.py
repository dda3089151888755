"""Puts the pieces of `batch_by` in windows, after they have been cut from a whole pass.

A window holds whole pieces, and all the pieces of a group that fits in it. So a plate's wells are
fetched in a few long requests, and its controls are still in the cache when they are reused. A
larger group is spread over the pass, as the `window` step has spread its samples.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from wdsray.common.arrays import Ints, ranges
from wdsray.plan.pieces import Groups, Pieces
from wdsray.plan.selection import Selection
from wdsray.plan.window import neighbours_of


@dataclass(frozen=True)
class GroupWindows:
    """Windows of about `size` samples, of which up to `run` neighbours share a request."""

    size: int
    run: int

    def shuffled(self, groups: Groups, rng: np.random.RandomState) -> Groups:
        """Shuffle each group that fits in a window, so that a piece is no run of neighbours."""
        small = groups.sizes <= self.size
        slots = ranges(groups.starts[small], groups.sizes[small])
        starts, order = (
            groups.starts[small].repeat(groups.sizes[small]),
            rng.permutation(len(slots)),
        )
        places = groups.places.copy()
        places[np.sort(slots)] = places[slots[order[np.argsort(starts[order], kind="stable")]]]
        return replace(groups, places=places)

    def arranged(
        self, pieces: Pieces, order: Ints, samples: Selection, *, in_a_row: bool
    ) -> Pieces:
        """The pieces window by window, with hints that name neighbours in the same window only.

        Args:
            pieces: Sorted by group.
            order: The order that they have within a window.
            samples: The pass that they were cut from.
            in_a_row: Whether the pieces of a large group, too, must follow one another.
        """
        pieces = pieces.compact()
        windows = self._windows(pieces, samples, in_a_row)
        hints = neighbours_of(samples.ids[pieces.places], windows.repeat(pieces.sizes), self.run)
        order = order[np.argsort(windows[order], kind="stable")]
        return replace(pieces, neighbours=hints).take(order)

    def _windows(self, pieces: Pieces, samples: Selection, in_a_row: bool) -> Ints:
        """Each piece's window. Pieces that must share one form a bundle, and bundles fill them."""
        weights = pieces.sizes
        if pieces.reused is not None:
            weights = weights - np.add.reduceat(pieces.reused, pieces.starts)
        _, firsts, owners = np.unique(pieces.owners, return_index=True, return_inverse=True)
        large = np.add.reduceat(weights, firsts)[owners] > self.size
        turns, lowest = (of[owners] for of in _turns(pieces, pieces.starts[firsts], samples))
        parts = np.zeros_like(owners)
        if in_a_row:
            # Each part of a large group has a window to itself, so that nothing comes between.
            before = np.cumsum(weights) - weights
            parts = np.where(large, (before - before[firsts][owners]) // self.size, 0)
            weights = np.where(large, self.size, weights)
        else:
            # The large groups' pieces that began in one window of the pass stay together.
            began = pieces.places[pieces.starts] // self.size * self.size
            turns, lowest = np.where(large, began, turns), np.where(large, -1, lowest)
        keys = np.stack([parts, lowest, turns])
        order = np.lexsort(keys)
        begins = np.append(True, np.diff(keys[:, order]).any(axis=0))
        filled = self._fill(np.add.reduceat(weights[order], np.flatnonzero(begins)))
        windows = np.empty_like(order)
        windows[order] = filled[np.cumsum(begins) - 1]
        return windows

    def _fill(self, weights: Ints) -> Ints:
        """Each bundle's window. A window takes bundles while they fit, and at least one."""
        bounds, windows = np.append(0, np.cumsum(weights)), np.empty_like(weights)
        start = 0
        while start < len(weights):
            fitting = int(np.searchsorted(bounds, bounds[start] + self.size, side="right")) - 1
            stop = max(fitting, start + 1)
            windows[start:stop], start = start, stop
        return windows


def _turns(pieces: Pieces, group_starts: Ints, samples: Selection) -> tuple[Ints, Ints]:
    """For each group, where in the pass it has its turn, and its lowest id.

    Its turn comes with that one sample, so that large groups come no sooner than small ones. Groups
    whose lowest ids lie in one run have their turn together, so that they can share a request.
    """
    ids, sizes = samples.ids[pieces.places], np.diff(group_starts, append=len(pieces.places))
    lowest = np.minimum.reduceat(ids, group_starts)
    matches = np.where(ids == lowest.repeat(sizes), pieces.places, len(samples.ids))
    places = np.minimum.reduceat(matches, group_starts)
    runs = lowest if samples.neighbours is None else samples.neighbours[places, 0]
    distinct, runs = np.unique(runs, return_inverse=True)
    turns = np.full(len(distinct), len(samples.ids))
    np.minimum.at(turns, runs, places)
    return turns[runs], lowest
