"""Random numbers that depend on nothing but a place in the plan.

Saved states rely on these streams, so they use only what NumPy promises to keep as it is:
`SeedSequence`, `PCG64` and the methods of `RandomState`.
"""

from __future__ import annotations

import zlib

import numpy as np
from numpy.typing import NDArray

from wdsray.common.arrays import Floats, Ints


def derive(entropy: int, *place: int | str) -> int:
    """64 bits of entropy for a place below `entropy`, independent of those for any other."""
    parts = [zlib.crc32(part.encode()) if isinstance(part, str) else int(part) for part in place]
    words = [word for part in parts for word in divmod(part, 1 << 32)]
    return int(np.random.SeedSequence(entropy, spawn_key=words).generate_state(1, np.uint64)[0])


def generator(entropy: int, *place: int | str) -> np.random.RandomState:
    """A generator of its own for a place."""
    return np.random.RandomState(np.random.PCG64(derive(entropy, *place)))


def hashed(entropy: int | NDArray[np.uint64], counters: Ints) -> NDArray[np.uint64]:
    """64 random bits for each counter, with no need to draw those before it (SplitMix64)."""
    bits = (counters + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(entropy)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def below(bounds: int | Ints, entropy: int, counters: Ints) -> Ints:
    """For each counter, a uniform draw from `range(bound)`."""
    return (hashed(entropy, counters) % np.asarray(bounds, np.uint64)).astype(np.int64)


def fractions(entropy: int, counters: Ints) -> Floats:
    """For each counter, a uniform draw from 0 up to 1."""
    return (hashed(entropy, counters) >> np.uint64(11)) / (1 << 53)
