"""Cuts groups into pieces, and puts pieces of different groups side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from wdsray.common.arrays import Ints, Mask, ranges


@dataclass(frozen=True)
class Groups:
    """Group i is `places[starts[i]:][:sizes[i]]`, where `places` are those in a pool."""

    places: Ints
    starts: Ints
    sizes: Ints


@dataclass(frozen=True)
class Pieces:
    """Piece i is `places[starts[i]:][:sizes[i]]`, and is cut from group `owners[i]`.

    `reused` is 1 for each of the `places` that is a sample's extra turn. It is None if none is.
    `neighbours` are the hints for the `places`, if they differ from those in the pool.
    """

    places: Ints
    starts: Ints
    sizes: Ints
    owners: Ints
    reused: Ints | None = None
    neighbours: Ints | None = None

    def take(self, chosen: Ints) -> Pieces:
        starts, sizes, owners = self.starts[chosen], self.sizes[chosen], self.owners[chosen]
        return replace(self, starts=starts, sizes=sizes, owners=owners)

    def compact(self) -> Pieces:
        """The same pieces, with their `places` laid end to end."""
        slots, starts = ranges(self.starts, self.sizes), np.cumsum(self.sizes) - self.sizes
        reused = None if self.reused is None else self.reused[slots]
        neighbours = None if self.neighbours is None else self.neighbours[slots]
        return Pieces(self.places[slots], starts, self.sizes, self.owners, reused, neighbours)


def whole(groups: Groups) -> Pieces:
    """Each group as one piece."""
    return Pieces(groups.places, groups.starts, groups.sizes, np.arange(len(groups.sizes)))


def of_size(groups: Groups, size: int, *, even: bool) -> Pieces:
    """As few pieces of at most `size` as there can be: full but for the last, or else `even`."""
    owners, begins, ends = _bounds(groups.sizes, -(-groups.sizes // size), size, np.array(even))
    return Pieces(groups.places, groups.starts[owners] + begins, ends - begins, owners)


def topped_up(groups: Groups, size: int) -> Pieces:
    """Pieces of exactly `size`. A group's last one is filled with its first samples again."""
    owners, turns = _numbered(-(-groups.sizes // size))
    return _in_turn(groups, owners, owners, turns * size, (turns + 1) * size)


def with_quotas(
    kinds: Groups, due: Ints, quotas: list[int], size: int, *, even: bool, full: bool
) -> Pieces:
    """Pieces that have their quota of each kind of sample, taken in turn.

    Args:
        kinds: For each group in turn, its ordinary samples and then those of each quota.
        due: How many samples of each group (rows) and kind (columns) must get a place.
        quotas: How many of each kind a piece has.
        size: The most samples in a piece.
        even: Whether to spread the ordinary samples evenly.
        full: Whether to make only pieces of `size`. Otherwise all that are due get a place.
    """
    room, width = size - sum(quotas), len(quotas) + 1
    needed = -(-due // [room, *quotas])
    ordinary = kinds.sizes[::width]
    counts = ordinary // room if full else needed.max(axis=1)
    # Where the quotas call for more pieces, none should be left without ordinary samples.
    owners, begins, ends = _bounds(ordinary, counts, room, even | (counts > needed[:, 0]))
    turns = _numbered(counts)[1][:, None]
    begins, ends = np.c_[begins, turns * quotas], np.c_[ends, (turns + 1) * quotas]
    return _in_turn(kinds, owners, owners[:, None] * width + np.arange(width), begins, ends)


def _numbered(counts: Ints) -> tuple[Ints, Ints]:
    """For groups with these counts of pieces, each piece's group and its number within it."""
    return np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)


def _bounds(sizes: Ints, counts: Ints, size: int, even: Mask) -> tuple[Ints, Ints, Ints]:
    """Each piece's group, and where in that group it begins and ends."""
    owners, turns = _numbered(counts)
    total = np.where(even, sizes, counts * size)[owners]
    begins, ends = turns * total // counts[owners], (turns + 1) * total // counts[owners]
    return owners, begins, np.minimum(ends, sizes[owners])


def _in_turn(groups: Groups, owners: Ints, chosen: Ints, begins: Ints, ends: Ints) -> Pieces:
    """Piece i has turns `begins[i]` to `ends[i]` of groups `chosen[i]`, which go round."""
    counts = ends - begins
    turns, sources = ranges(begins.ravel(), counts.ravel()), chosen.repeat(counts.ravel())
    laps, offsets = np.divmod(turns, groups.sizes[sources])
    sizes = counts if counts.ndim == 1 else counts.sum(axis=1)
    places = groups.places[groups.starts[sources] + offsets]
    return Pieces(places, np.cumsum(sizes) - sizes, sizes, owners, np.minimum(laps, 1))


def spread_out(pieces: Pieces, rng: np.random.RandomState | None) -> Ints:
    """An order in which each group's pieces are evenly spaced, so that none piles up at the end."""
    counts = np.bincount(pieces.owners)
    shifts = 0.5 if rng is None else rng.random_sample(len(pieces.owners))
    return np.argsort((_numbered(counts)[1] + shifts) / counts[pieces.owners], kind="stable")


def side_by_side(owners: Ints, width: int) -> Ints:
    """For each piece, the first batch that has fewer than `width` and none of its group.

    No batch ends up with more pieces than the one before it.
    """
    next_free = [0] * (int(owners.max(initial=0)) + 1)
    filled, batches, first_open = [0] * len(owners), [], 0
    for owner in owners.tolist():
        batch = max(first_open, next_free[owner])
        batches.append(batch)
        next_free[owner] = batch + 1
        filled[batch] += 1
        first_open += filled[batch] == width
    return np.array(batches, np.int64)
