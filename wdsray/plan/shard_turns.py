"""The windows of counted shards, which take turns so that each is scanned when it is first needed.

Every shard is cut into 16 parts, and gives one part in each of 16 rounds. One more shard opens in
each round, so 16 are open at a time, and they come from 16 equal stretches of the list of shards.
A round's runs are in random order, and the rounds laid end to end are cut into windows.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from wdsray.common.arrays import Ints, ranges
from wdsray.common.rng import generator

OPEN = 16  # Shards at a time, and so parts of a shard.
_ROUNDS_IN_A_WINDOW = 4  # At most. Smaller shards open several in a round, to mix as well.
_ROUNDS_AHEAD = 3


class ShardTurns:
    """Where each window's runs lie in one pass. Memory is a few numbers a shard.

    Args:
        counts: The samples in each shard.
        size: Those in a window.
        run: Those in a run.
        entropy: Of this pass.

    Attributes:
        starts: The position at which each round begins.
    """

    def __init__(self, counts: Ints, size: int, run: int, entropy: int) -> None:
        self.total, self._size, self._run, self._entropy = int(counts.sum()), size, run, entropy
        rng, filled = generator(entropy), np.flatnonzero(counts)
        turns = filled[_from_all_over(len(filled), rng)]
        self._firsts, self._counts = (np.cumsum(counts) - counts)[turns], counts[turns]
        self._each = -(-size * len(turns) // (_ROUNDS_IN_A_WINDOW * self.total))
        self._opens = np.arange(len(turns)) // self._each

        # The first shards have fewer and larger parts, so that the first window needs few shards.
        self._parts = np.minimum(2 * (self._opens + 1), OPEN)
        sizes = np.zeros(self._opens[-1] + OPEN, np.int64)
        for part in range(OPEN):
            begins, ends = self._bounds(slice(None), np.full(len(turns), part))
            np.add.at(sizes, self._opens + part, ends - begins)
        self.starts = np.append(0, np.cumsum(sizes))

        # A shard gives its runs in the order (stride * k + shift) % full. With a stride near the
        # golden section of `full`, each part holds runs from all over the shard.
        self._full = np.maximum(self._counts // run, 1)
        self._shifts = rng.randint(self._full)
        self._strides = self._full * 618 // 1000
        while (unfit := np.gcd(self._strides, self._full) != 1).any():
            self._strides += unfit
        self._round = lru_cache(2 * OPEN)(self._cut)

    def runs(self, window: int) -> tuple[Ints, Ints]:
        """The first position and the length of each run."""
        first, last = self._round_at(window), self._round_at(window + 1)
        starts, lengths = np.concatenate([self._round(n) for n in range(first, last + 1)], axis=1)
        begins = self.starts[first] - window * self._size + np.cumsum(lengths) - lengths
        low, high = np.clip([begins, begins + lengths], 0, self._size)
        return (starts + low - begins)[high > low], (high - low)[high > low]

    def upcoming(self, window: int) -> Ints:
        """A position in each of the shards that open soon after this window, in their order."""
        first, last = self._round_at(window), self._round_at(window + 2) + _ROUNDS_AHEAD
        return self._firsts[(first + 1) * self._each : (last + 1) * self._each]

    def _round_at(self, window: int) -> int:
        """The round in which a window begins, or else the last."""
        position = min(window * self._size, self.total - 1)
        return int(np.searchsorted(self.starts, position, "right")) - 1

    def _bounds(self, turns: Ints | slice, part: Ints) -> tuple[Ints, Ints]:
        """Where in each of these shards a part begins and ends. After its last, parts are empty."""
        counts, parts = self._counts[turns], self._parts[turns]
        begins, ends = np.minimum([part, part + 1], parts) * counts // parts
        return begins, ends

    def _cut(self, number: int) -> Ints:
        """The first positions and the lengths of a round's runs, as two rows."""
        run, each = self._run, self._each
        stop = min((number + 1) * each, len(self._counts))
        turns = np.arange(max(number + 1 - OPEN, 0) * each, stop)
        begins, ends = self._bounds(turns, number - self._opens[turns])
        counts = -(-ends // run) - begins // run
        runs, turns = ranges(begins // run, counts), turns.repeat(counts)
        begins = np.maximum(begins.repeat(counts), runs * run)
        ends = np.minimum(ends.repeat(counts), (runs + 1) * run)
        full = self._full[turns]
        moved = np.where(
            runs < full, (self._strides[turns] * runs + self._shifts[turns]) % full, runs
        )
        starts = self._firsts[turns] + (moved - runs) * run + begins
        order = generator(self._entropy, number).permutation(len(runs))
        return np.stack([starts, ends - begins])[:, order]


def _from_all_over(count: int, rng: np.random.RandomState) -> Ints:
    """A random order of shards in which any 16 in a row come from 16 equal stretches of them."""
    shuffled = rng.permutation(count)
    stretches = rng.permutation(OPEN)[shuffled * OPEN // count]
    sizes = np.bincount(stretches)
    ranks = ranges(np.zeros_like(sizes), sizes)
    return shuffled[np.argsort(stretches, kind="stable")][np.argsort(ranks, kind="stable")]
