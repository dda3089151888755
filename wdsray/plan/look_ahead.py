"""Looks up a column for several windows at once, since each window touches hundreds of shards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

from wdsray.common.arrays import Ints
from wdsray.plan.selection import Selection, concat

_MOST_SAMPLES = 1 << 20


class LookAhead:
    """Gives windows with their marks. While they are asked for in turn, each look covers more.

    Args:
        samples: Those of an epoch's window.
        marks: What a step needs to know of some ids.
        span: The size of an epoch's windows.
    """

    def __init__(
        self,
        samples: Callable[[int, int], Selection],
        marks: Callable[[Ints], dict[str, Ints]],
        span: Callable[[int], int],
    ) -> None:
        self._samples, self._marks, self._span = samples, marks, span
        self._ahead: dict[tuple[int, int], Selection] = {}
        self._next, self._stride = (0, 0), 1

    def window(self, epoch: int, window: int) -> Selection:
        if (epoch, window) not in self._ahead:
            count = self._stride if self._next == (epoch, window) else 1
            keys = [(epoch, number) for number in range(window, window + count)]
            parts = [self._samples(*key) for key in keys]
            bounds = pairwise([0, *accumulate(len(part.ids) for part in parts)])
            marks, self._ahead = self._marks(concat(parts).ids), {}
            for key, part, (start, stop) in zip(keys, parts, bounds, strict=True):
                own = {name: mark[start:stop] for name, mark in marks.items()}
                self._ahead[key] = replace(part, marks={**part.marks, **own})
            self._next = epoch, window + count
            self._stride = min(2 * count, max(_MOST_SAMPLES // self._span(epoch), 1))
        return self._ahead.pop((epoch, window))
