"""Seeds the random generators that a user's code may draw from."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

_GOLDEN = 0x9E3779B97F4A7C15


def seed_all(seed: int, own: Sequence[Any] = ()) -> None:
    """Seed Python's, NumPy's and torch's global generators, and the user's `own`, from 64 bits.

    Most are Mersenne Twisters, which would give related numbers, so each gets other bits.
    """
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed & 0xFFFF_FFFF)
    for number, generator in enumerate(own, 1):
        reseed(generator, (seed + number) * _GOLDEN % (1 << 64))


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of Python, NumPy or torch from 64 bits."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.RandomState):
        generator.seed(seed >> 32)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.manual_seed(seed)


@contextmanager
def preserved(own: Sequence[Any] = ()) -> Iterator[None]:
    """Put the global generators and the user's `own` back as they were, after a block."""
    restorers = list(map(_restorer, [*global_generators(), *own]))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a block, and put them back after it."""
    with preserved():
        seed_all(seed)
        yield


def generator_types() -> tuple[type, ...]:
    """The kinds of generator that can be seeded."""
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    return (*kinds, torch.Generator) if torch else kinds


def global_generators() -> list[Any]:
    """Those behind `random.random`, `np.random.rand` and `torch.rand`."""
    torch = sys.modules.get("torch")
    methods: list[Any] = [random.random, np.random.rand]
    return [method.__self__ for method in methods] + ([torch.default_generator] if torch else [])


def _restorer(generator: Any) -> partial[None]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
