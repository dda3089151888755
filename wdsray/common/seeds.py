"""Every seed that the user's code and the random transforms get. Each depends only on a place."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from wdsray.common.arrays import Ints, ranges
from wdsray.common.rng import derive, hashed

Seeds = NDArray[np.uint64]

CHUNK = 32  # Samples that are not batched are seeded as if they were, this many to a batch.
CONSTRUCTOR = derive(0, "constructor")
_ALL_BITS = (1 << 64) - 1


def of_batches(entropy: int, epoch: int, numbers: Ints, sizes: Ints) -> Seeds:
    """A seed for each sample of an epoch's batches `numbers`, which have these sizes."""
    of_batch = np.repeat(hashed(derive(entropy, epoch), numbers), sizes)
    return hashed(of_batch, ranges(np.zeros_like(sizes), sizes))


def of_samples(entropy: int, epoch: int, positions: Ints) -> Seeds:
    """A seed for each of an epoch's samples, where there is no batch step."""
    return hashed(hashed(derive(entropy, epoch), positions // CHUNK), positions % CHUNK)


def for_collate(first: int) -> int:
    """From the seed of the batch's first sample."""
    return first ^ _ALL_BITS


def for_batch_map(first: int, number: int) -> int:
    """From the seed of the batch's first sample, for the pipeline's nth `map_batches`."""
    return derive(first, "map_batches", number)


def for_codecs(seed: int) -> int:
    """From a sample's seed, so that a codec's draws are not those of the `map` after it."""
    return (seed * 0xD1342543DE82EF95 + 1) & _ALL_BITS
