"""NumPy types and index arithmetic that every layer uses."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


def ranges(starts: Ints, sizes: Ints) -> Ints:
    """`range(start, start + size)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def by_label(labels: Ints) -> Iterator[tuple[int, Ints | slice]]:
    """Each distinct label, rising, with the places that hold it."""
    if not len(labels):
        return
    if labels.min() == labels.max():
        yield int(labels[0]), slice(None)
        return
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[places[0]]), places


def inverse(places: Sequence[Ints | slice]) -> Ints:
    """What puts results gathered in the order of `by_label` back in the order asked."""
    order: Ints = np.concatenate(places)  # type: ignore[arg-type]
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return back


def is_tensor(value: Any) -> bool:
    """It imports nothing: no tensor can exist unless torch is loaded."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_unpicklable_tensor(value: Any) -> bool:
    """torch cannot unpickle its own unsigned integers of 16 bits and more."""
    return is_tensor(value) and str(value.dtype) in ("torch.uint16", "torch.uint32", "torch.uint64")
