"""Checks on the arguments of steps, made when a step is written."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

from wdsray.errors import examples

T = TypeVar("T")


def whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r:.80}: give a whole number, {least} or more")
    if int(value) < least:
        raise ValueError(f"{name}={value!r}: give a whole number, {least} or more")
    return int(value)


def whole_or_none(name: str, value: Any) -> int | None:
    return None if value is None else whole(name, value)


def amount(name: str, value: Any, *, zero: bool = False) -> float:
    """A finite number above 0, or from 0 up."""
    fix = f"{name}={value!r:.80}: give a number {'from 0 up' if zero else 'above 0'}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(fix)
    if not 0 <= float(value) < math.inf or not (zero or value):
        raise ValueError(fix)
    return float(value)


def one_of(name: str, value: T, allowed: Sequence[Any]) -> T:
    if value not in allowed:
        raise ValueError(f"{name}={value!r:.80}: give one of {examples(allowed, 10)}")
    return value


def names(name: str, value: Any, *, empty: bool = False) -> tuple[str, ...]:
    """One name of a field or column, or a list of them."""
    found = (value,) if isinstance(value, str) else value
    if not isinstance(found, list | tuple) or not all(isinstance(n, str) and n for n in found):
        raise TypeError(f"{name}={value!r:.80}: give a name such as 'json.plate', or several")
    if not found and not empty:
        raise ValueError(f"{name}: give at least one name")
    return tuple(found)


def function(name: str, value: T) -> T:
    if not callable(value):
        raise TypeError(f"{name}={value!r:.80}: give a function")
    return value


def amounts(name: str, value: Any, known: Sequence[str] | None = None) -> dict[str, float]:
    """A dict from names, among `known` if that is given, to numbers from 0 up."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name}={value!r:.80}: give a dict from names to numbers")
    if known is not None and (unknown := [key for key in value if key not in known]):
        raise ValueError(f"{name} names {examples(unknown)}, but the sources are {examples(known)}")
    return {key: amount(f"{name}[{key!r}]", number, zero=True) for key, number in value.items()}
