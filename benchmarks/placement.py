"""A simulation of how often a cluster fetches each byte. It uses the real windows and homes."""

from __future__ import annotations

import numpy as np

from benchmarks.throughput import Figures
from wdsray.common.arrays import ranges
from wdsray.plan.window import RUN, Strata
from wdsray.workers.ray_core.peers import homes

SHARDS, PER_SHARD, SAMPLE_BYTES = 400, 8192, 110_000
WINDOW, BATCH = 16_384, 256
TOTAL = SHARDS * PER_SHARD
REPLACED = 10  # Nodes that are lost and replaced in the course of a pass.
STALE = 4  # Windows for which workers disagree about the nodes after that.


def _pass(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The first sample of each run, and its length. Both are (window, run)."""
    strata = Strata(TOTAL, WINDOW, RUN, np.random.RandomState(seed))
    starts, lengths = zip(*map(strata.runs, range(TOTAL // WINDOW)), strict=True)
    return np.array(starts) % TOTAL, np.array(lengths)


def _homes(starts: np.ndarray, nodes: list[str]) -> np.ndarray:
    shards, rows = np.divmod(starts.ravel(), PER_SHARD)
    return homes(shards.astype(str).tolist(), rows * SAMPLE_BYTES, nodes).reshape(starts.shape)


def _holders(seed: int, nodes: list[str]) -> np.ndarray:
    """The node from which each sample comes in one pass."""
    starts, lengths = _pass(seed)
    holders = np.empty(TOTAL, np.int64)
    samples = ranges(starts.ravel(), lengths.ravel()) % TOTAL
    holders[samples] = np.repeat(_homes(starts, nodes), lengths.ravel())
    return holders


def simulate(count: int) -> Figures:
    """Bytes fetched over the data's size, on `count` nodes whose caches are large enough."""
    rng, nodes = np.random.default_rng(0), [f"node {n}" for n in range(count)]
    starts, _ = _pass(0)

    # Each batch is read on some node, which without homes fetches the runs of all its samples.
    readers = rng.integers(count, size=WINDOW // BATCH)[rng.permutation(WINDOW) // BATCH]
    alone = np.mean([len(set(run)) for run in readers.reshape(-1, RUN).tolist()])

    first, second = _holders(0, nodes), _holders(1, nodes)
    twice, now = 0, nodes
    for turn, window in enumerate(np.linspace(0, len(starts) - STALE, REPLACED).astype(int)):
        then, now = now, [*now[1:], f"new node {turn}"]
        disputed = starts[window : window + STALE]
        twice += (
            np.array(then)[_homes(disputed, then)] != np.array(now)[_homes(disputed, now)]
        ).sum()
    return {
        "without homes": alone,
        f"first pass, {REPLACED} nodes replaced": 1 + twice / starts.size,
        "second pass": (first != second).mean(),
        "busiest home / mean": np.bincount(first).max() / (TOTAL / count),
    }
