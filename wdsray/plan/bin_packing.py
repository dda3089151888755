"""Puts whole samples in as few rows of one length as it quickly can, differently for each seed.

Best-fit decreasing fills rows well, but takes a Python step for each sample and tends to pair the
same lengths. So samples are first placed in rounds, in which every row takes one at once. That is
faster and more random, and as good where lengths vary widely. Elsewhere best-fit takes over.
"""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from wdsray.common.arrays import Ints

# With fewer rows than this, a round costs more than placing its samples one by one.
_FEWEST_ROWS = 128

# Rows that are this full are not packed a second time.
_GOOD_FILL = 0.998

# For best-fit, samples whose lengths differ by less than this share may change places: among
# those that the rounds left, and among all.
_WIDE_JITTER, _JITTER = 0.5, 0.02


def pack(lengths: Ints, capacity: int, rng: np.random.RandomState) -> Ints:
    """A row for each sample, numbered from 0 with none empty. Lengths are from 1 to `capacity`."""
    rows, gaps, left = _in_rounds(lengths, capacity, rng)
    left = left[_falling(lengths[left], _WIDE_JITTER, rng)]
    rows[left] = _best_fit(lengths[left], gaps, capacity)
    if rows.max() * capacity * _GOOD_FILL < lengths.sum():
        return rows
    order, other = _falling(lengths, _JITTER, rng), np.empty_like(rows)
    other[order] = _best_fit(lengths[order], gaps[:0], capacity)
    return other if other.max() < rows.max() else rows


def _in_rounds(lengths: Ints, capacity: int, rng: np.random.RandomState) -> tuple[Ints, Ints, Ints]:
    """The samples' rows, the rows' gaps, and the samples that have no row yet."""
    rows = np.empty(len(lengths), np.int64)
    left = rng.permutation(len(lengths))
    left = left[rising(lengths[left], capacity)]

    # The longest samples open as many rows as are certain to be needed.
    count = max(int(lengths.sum()) // capacity, int((2 * lengths > capacity).sum()), 1)
    left, first = left[:-count], left[-count:]
    rows[first], gaps = np.arange(count), capacity - lengths[first]

    def place(samples: Ints, takers: Ints) -> Ints:
        """Put the samples at these places of `left` in rows, and return those that stay."""
        rows[left[samples]] = takers
        gaps[takers] -= lengths[left[samples]]
        return np.delete(left, samples)

    while len(left) and len(roomy := np.flatnonzero(gaps >= lengths[left[0]])) >= _FEWEST_ROWS:
        roomy = roomy[rising(gaps[roomy], capacity)]
        found = _exact(gaps[roomy], lengths[left])
        left, roomy = place(found[found >= 0], roomy[found >= 0]), roomy[found < 0]
        if not len(left):
            break
        # A row leaves room for a sample drawn at random, which the next round may find exactly.
        spare = lengths[left[rng.randint(len(left), size=len(roomy))]]
        wanted = gaps[roomy] - np.where(gaps[roomy] >= 2 * spare, spare, 0)
        order = rising(wanted, capacity)
        found = _longest(wanted[order], lengths[left])
        left = place(found[found >= 0], roomy[order][found >= 0])
    return rows, gaps, left


def _falling(lengths: Ints, jitter: float, rng: np.random.RandomState) -> Ints:
    return np.argsort(-lengths * rng.uniform(1, 1 + jitter, len(lengths)), kind="stable")


def rising(values: Ints, most: int) -> Ints:
    """A stable argsort of numbers from 0 to `most`. NumPy sorts 16-bit numbers in linear time."""
    return np.argsort(values.astype(np.min_scalar_type(most)), kind="stable")


def _exact(gaps: Ints, lengths: Ints) -> Ints:
    """For each gap, a sample of its own that fills it, or -1. Both are in rising order."""
    turns = np.arange(len(gaps))
    turns -= np.maximum.accumulate(np.where(np.diff(gaps, prepend=-1), turns, 0))
    found = np.searchsorted(lengths, gaps, side="right") - 1 - turns
    return np.where((found >= 0) & (lengths.take(found, mode="clip") == gaps), found, -1)


def _longest(gaps: Ints, lengths: Ints) -> Ints:
    """For each gap, the longest sample that fits and that no wider gap took, or below 0."""
    turns = np.arange(len(gaps))
    found = np.searchsorted(lengths, gaps, side="right") - 1
    return np.minimum.accumulate((found - turns)[::-1])[::-1] + turns


def _best_fit(lengths: Ints, gaps: Ints, capacity: int) -> list[int]:
    """For each sample in turn, the row whose gap it fills best, or else a new row."""
    count, base, rows = len(gaps), len(gaps) + len(lengths), []
    roomy = np.flatnonzero(gaps >= lengths.min(initial=capacity))
    free = np.sort(gaps[roomy] * base + roomy).tolist()  # A gap and its row, as one number.
    for need in (lengths * base).tolist():
        if (place := bisect_left(free, need)) < len(free):
            entry = free.pop(place)
        else:
            entry, count = capacity * base + count, count + 1
        rows.append(entry % base)
        insort(free, entry - need)
    return rows
