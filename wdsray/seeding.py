"""Seeds the global generators of Python, NumPy and (if it is loaded) torch."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def seed_globals(seed: int) -> None:
    """Give each generator a stream of its own from 64 random bits.

    All three are Mersenne Twisters, and with one seed they would give related numbers.
    """
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed & 0xFFFF_FFFF)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators for a block, and put their states back after it."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
