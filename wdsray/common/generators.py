"""Finds and seeds the random generators that a user's code may draw from."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_DEEPEST = 8
_LONGEST = 64  # A container with more items holds data, not generators.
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
    restorers = list(map(_restorer, [*_global_generators(), *own]))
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


def _global_generators() -> list[Any]:
    torch = sys.modules.get("torch")
    methods: list[Any] = [random.random, np.random.rand]
    return [method.__self__ for method in methods] + ([torch.default_generator] if torch else [])


def _restorer(generator: Any) -> partial[None]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def held_by(function: Any) -> list[Any]:
    """The generators in a callable's attributes, closure, defaults and the globals it names.

    They come in the same order in every process.
    """
    torch = sys.modules.get("torch")
    kinds = (random.Random, np.random.RandomState, np.random.Generator)
    kinds += (torch.Generator,) if torch else ()  # type: ignore[assignment]
    # The global ones can be reached too, as through `from random import choice`.
    seen = {id(thing): thing for thing in _global_generators()}
    level, found = [function], []
    for _ in range(_DEEPEST):
        level = [seen.setdefault(id(thing), thing) for thing in level if id(thing) not in seen]
        found += [thing for thing in level if isinstance(thing, kinds)]
        level = [part for thing in level for part in _parts(thing)]
    return [thing for thing in found if not isinstance(thing, random.SystemRandom)]


def is_installed(module: str | None) -> bool:
    """Whether a module is a library's, and not the user's own code."""
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in ("wdsray", *sys.stdlib_module_names) or "-packages" in path


def _parts(thing: Any) -> Iterator[Any]:
    if isinstance(thing, list | tuple | dict):
        if len(thing) <= _LONGEST:
            yield from thing.values() if isinstance(thing, dict) else thing
    elif isinstance(thing, partial):
        yield from (thing.func, *thing.args, *thing.keywords.values())
    elif isinstance(thing, MethodType):
        yield from (thing.__self__, thing.__func__)
    elif isinstance(thing, FunctionType):
        yield from (thing.__defaults__, thing.__kwdefaults__)
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                yield cell.cell_contents
        if not is_installed(thing.__module__):
            yield from map(thing.__globals__.get, _names(thing.__code__))
    elif inspect.isclass(thing):
        if not is_installed(thing.__module__):
            yield from (value for _, value in sorted(vars(thing).items()))
    elif inspect.isbuiltin(thing):
        yield thing.__self__
    elif not inspect.ismodule(thing) and hasattr(thing, "__dict__"):
        yield from (*vars(thing).values(), type(thing))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
