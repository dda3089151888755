"""Puts whole samples in as few rows as it quickly can, when a row has several capacities.

Greedy rules do badly here: they use up a row's images while it still has room for tokens, or the
reverse. So the samples are dealt to about as many rows as their totals need, and rows that overflow
then swap samples with others. Rows are added only when swapping stops helping.
"""

from __future__ import annotations

import numpy as np

from wdsray.common.arrays import Ints
from wdsray.plan.bin_packing import rising

# The rows begin with this share of room to spare, without which few swaps would fit.
_SLACK = 0.004

# Until the rows are this full, the emptiest third is packed again, up to so many times.
_GOOD_FILL, _REPACKS = 0.985, 3

# A swap is chosen among so many samples from each of two rows.
_OFFERED = 7

# A capacity's weight in choosing a swap is 2 to a random power below this.
_WEIGHT_BITS = 5

# If so many rounds do not cut the overflow to this share, a row is added for so many that overflow.
_PATIENCE, _PROGRESS, _ADDED = 4, 0.9, 16


def pack_within(sizes: Ints, capacities: Ints, rng: np.random.RandomState) -> Ints:
    """A row for each sample, numbered from 0 with none empty.

    Args:
        sizes: For each capacity, what each sample takes of it: from 0 to all of it.
        capacities: Of about one magnitude, since overflows of all kinds are added up.
        rng: Makes the rows differ.
    """
    rows, scarcest = _by_swaps(sizes, capacities, rng), (sizes.sum(axis=1) / capacities).argmax()
    for _ in range(_REPACKS):
        used = np.bincount(rows, sizes[scarcest])
        if sizes[scarcest].sum() > _GOOD_FILL * (len(used) - 1) * capacities[scarcest]:
            break
        emptiest = np.argsort(used, kind="stable")[: len(used) // 3 + 1]
        samples = np.isin(rows, emptiest)
        if (again := _by_swaps(sizes[:, samples], capacities, rng)).max() + 1 < len(emptiest):
            rows[samples] = len(used) + again
            rows = np.unique(rows, return_inverse=True)[1]
    return rows


def _by_swaps(sizes: Ints, capacities: Ints, rng: np.random.RandomState) -> Ints:
    needed = (sizes.sum(axis=1) / capacities).max()
    large = (2 * sizes > capacities[:, None]).sum(axis=1).max()  # No two of these share a row.
    count = int(max(np.ceil(needed), needed * (1 + _SLACK), large, 1))
    rows = _dealt(sizes, count, rng)
    excess = np.zeros((len(capacities), count), np.int64) - capacities[:, None]
    for own, amounts in zip(excess, sizes, strict=True):
        np.add.at(own, rows, amounts)

    sizes = np.pad(sizes, [(0, 0), (0, 1)])  # Sample -1 is nothing. To swap with it is to move.
    while before := _overflow(excess).sum():
        for _ in range(_PATIENCE):
            _swap(sizes, rows, excess, rng)
        if (after := _overflow(excess)).sum() > _PROGRESS * before:
            added = max(after.sum() // (2 * capacities.max()), np.count_nonzero(after) // _ADDED, 1)
            excess = np.hstack([excess, np.tile(-capacities[:, None], added)])
    return np.unique(rows, return_inverse=True)[1]


def _dealt(sizes: Ints, count: int, rng: np.random.RandomState) -> Ints:
    """Each sample's row, if they are dealt back and forth from the largest down."""
    order = rng.permutation(sizes.shape[1])
    order = order[np.argsort(-sizes.max(axis=0)[order], kind="stable")]
    laps, places = np.divmod(np.arange(len(order)), count)
    rows = np.empty_like(order)
    rows[order] = np.where(laps % 2, count - 1 - places, places)
    return rows


def _overflow(excess: Ints) -> Ints:
    """By how much each row is over its capacities in all."""
    return np.maximum(excess, 0).sum(axis=0)


def _swap(sizes: Ints, rows: Ints, excess: Ints, rng: np.random.RandomState) -> None:
    """Pair rows that overflow with others, and make each pair's best swap in place."""
    over, others = _pairs(excess, rng)
    given, taken = np.split(_offers(rows, np.append(over, others), excess.shape[1], rng), 2)
    moved = sizes[:, given, None] - sizes[:, taken][:, :, None, :]
    after = np.maximum(excess[:, over, None, None] - moved, 0)
    after += np.maximum(excess[:, others, None, None] + moved, 0)
    # Each pair weighs the capacities differently, so a stuck overflow can become one that is not.
    after <<= rng.randint(_WEIGHT_BITS, size=(len(excess), len(over), 1, 1))
    best = after.sum(axis=0).reshape(len(over), (_OFFERED + 1) ** 2).argmin(axis=1)
    pairs, (first, second) = np.arange(len(over)), np.divmod(best, _OFFERED + 1)
    given, taken, moved = given[pairs, first], taken[pairs, second], moved[:, pairs, first, second]
    rows[given[given >= 0]], rows[taken[taken >= 0]] = others[given >= 0], over[taken >= 0]
    excess[:, over] -= moved
    excess[:, others] += moved


def _pairs(excess: Ints, rng: np.random.RandomState) -> tuple[Ints, Ints]:
    """Rows that overflow, and for each another that is likely to have the room that it lacks."""
    order = rng.permutation(excess.shape[1])
    places = np.flatnonzero(_overflow(excess)[order])[: len(order) // 2]
    over, rest = order[places], np.delete(order, places)
    lacking, others = excess[:, over].argmax(axis=0), np.empty_like(over)
    for kind, own in enumerate(excess):
        rest = rest[np.argsort(own[rest] * rng.random_sample(len(rest)), kind="stable")]
        others[lacking == kind], rest = np.split(rest, [np.count_nonzero(lacking == kind)])
    return over, others


def _offers(rows: Ints, chosen: Ints, count: int, rng: np.random.RandomState) -> Ints:
    """For each of the chosen rows, some of its samples, and then -1."""
    wanted = np.zeros(count, bool)
    wanted[chosen] = True
    samples = np.flatnonzero(wanted[rows])
    samples = np.append(samples[rising(rows[samples], count)], -1)
    counts = np.bincount(rows[samples[:-1]], minlength=count)
    starts, counts = (np.cumsum(counts) - counts)[chosen, None], counts[chosen, None]
    turns = np.arange(_OFFERED + 1)
    places = starts + (rng.randint(1 << 30, size=counts.shape) + turns) % np.maximum(counts, 1)
    return samples[np.where(turns < np.minimum(counts, _OFFERED), places, -1)]
