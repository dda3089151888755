"""Tells whether kept results are still what the user's code gives, from a few of them.

A digest cannot see the files or variables that a function reads. But results may also differ for no
lasting reason: floats are summed in another order, or a draw comes from a generator that we cannot
seed. So a difference counts only if it is far larger than those between fresh runs.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wdsray.common.arrays import Ints
from wdsray.errors import printable

_FEWEST, _MOST = 4, 16  # Samples to compute again.
_FURTHER_RUNS = 5
_NOISE_MARGIN = 10
_ROUNDING = 1e-5  # As a share of the value: what float32 sums differ by between machines.

_Path = tuple[Any, ...]  # The keys that lead to a part of a result.


def some_of(count: int, samples: int | None = None) -> Ints:
    """A few rising places below `count`, one from each equal part. They are always the same.

    There are more of them for more `samples`, which is `count` unless they stand for others.
    """
    parts = min(count, max(_FEWEST, min((samples or count) // 8, _MOST)))
    bounds = np.linspace(0, count, parts + 1).astype(np.int64)
    return np.random.RandomState(0).randint(bounds[:-1], bounds[1:])


def first_change(
    kept: Sequence[Any], compute: Callable[[], Sequence[Any]]
) -> tuple[int, _Path] | None:
    """Which result is no longer what `compute` gives, and in what part. None if all still hold."""
    old, new = ([dict(_parts(one, ())) for one in results] for results in (kept, compute()))
    sizes = defaultdict[_Path, list[float]](list)
    for path, value in (part for result in new for part in result.items()):
        sizes[path].append(_rounding(value))
    changes = [
        (place, path, distance)
        for place, path, distance in _differences(old, new)
        if distance > _rounding(new[place].get(path)) + np.median(sizes[path] or [0])
    ]
    for _ in range(_FURTHER_RUNS):
        if not changes:
            break
        noise = defaultdict[_Path, float](float)
        for _, path, distance in _differences(new, [dict(_parts(one, ())) for one in compute()]):
            noise[path] = max(noise[path], distance)
        changes = [change for change in changes if change[2] > _NOISE_MARGIN * noise[change[1]]]
    return changes[0][:2] if changes else None


def tell(message: str) -> None:
    """Say what was reused. That is no warning, so it goes where the progress bars do."""
    print(printable(message), file=sys.stderr)


def _parts(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    """The innermost values, with numbers and even lists of them as arrays."""
    if isinstance(value, Mapping) and value:
        for name, inner in value.items():
            yield from _parts(inner, (*path, name))
        return
    with suppress(ValueError, TypeError):  # It is ragged, or of a type that NumPy lacks.
        if not isinstance(value, str | bytes) and (array := np.asarray(value)).dtype.kind in "biuf":
            yield path, array
            return
    if isinstance(value, list | tuple):
        yield from _parts(dict(enumerate(value)), path)
    else:
        yield path, value if isinstance(value, str | bytes) else (repr(value),)


def _differences(
    these: list[dict[_Path, Any]], those: list[dict[_Path, Any]]
) -> Iterator[tuple[int, _Path, float]]:
    for place, (one, other) in enumerate(zip(these, those, strict=True)):
        for path in one | other:
            if distance := _distance(one.get(path), other.get(path)):
                yield place, path, distance


def _distance(one: Any, other: Any) -> float:
    if not (isinstance(one, np.ndarray) and isinstance(other, np.ndarray)):
        return 0 if type(one) is type(other) and one == other else math.inf
    if one.shape != other.shape:
        return math.inf
    differing = (one != other) & ~(np.isnan(one) & np.isnan(other))
    gaps = np.abs(one[differing].astype(float) - other[differing].astype(float))
    # A gap of 0 is between integers too large for floats, and NaN is a gap on one side.
    return float(np.where(gaps > 0, gaps, math.inf).max(initial=0))


def _rounding(value: Any) -> float:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return 0
    share = max(_ROUNDING, float(np.finfo(value.dtype).eps))
    return share * float(np.abs(value[np.isfinite(value)]).max(initial=0))
