"""`Schedule`: a mix's weights as they change along it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wdsray.common import checks
from wdsray.plan.order import ENDLESS

Weights = Mapping[str, float] | Sequence[float]
Row = tuple[float, ...]


@dataclass(frozen=True)
class Schedule:
    """Weights for `mix` that change as training goes on.

    Example:
        >>> later_more_code = Schedule({0: {"web": 9, "code": 1}, 10_000: {"web": 1, "code": 1}})

    Args:
        weights: The weights at each of some positions, of which one is 0. A position counts the
            mix's samples, or its batches, for all ranks together and across epochs. The last
            weights hold for ever.
        ramp: Whether the shares move in a straight line from each position to the next, instead
            of changing there in one step.
    """

    weights: Mapping[int, Weights]
    ramp: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.weights, Mapping):
            raise TypeError(
                f"Schedule({self.weights!r:.80}): give a dict from positions to weights, such as "
                "{0: {'a': 9, 'b': 1}, 10_000: {'a': 1, 'b': 1}}"
            )
        points = {checks.whole("Schedule: position", p, 0): w for p, w in self.weights.items()}
        if 0 not in points:
            raise ValueError("Schedule: give the weights at position 0 too")
        object.__setattr__(self, "weights", dict(sorted(points.items())))
        object.__setattr__(self, "ramp", bool(self.ramp))


@dataclass(frozen=True)
class Shares:
    """A schedule by source number.

    Attributes:
        points: Rising positions, the first of them 0.
        rows: The sources' weights at each.
        ramp: Whether they move gradually in between.
    """

    points: tuple[int, ...]
    rows: tuple[Row, ...]
    ramp: bool = False

    @property
    def constant(self) -> bool:
        return len(self.points) == 1

    def used(self, source: int) -> bool:
        return any(row[source] for row in self.rows)

    def stretch(self, position: int) -> tuple[Row, Row, int]:
        """The weights at a position, those that they are heading for, and how far off that is."""
        number = bisect_right(self.points, position) - 1
        row = self.rows[number]
        if number + 1 == len(self.points):
            return row, row, ENDLESS
        (start, stop), target = self.points[number : number + 2], self.rows[number + 1]
        if not self.ramp or row == target:
            return row, row, stop - position
        row, target = (tuple(weight / sum(end) for weight in end) for end in (row, target))
        gone = (position - start) / (stop - start)
        now = tuple(a * (1 - gone) + b * gone for a, b in zip(row, target, strict=True))
        return now, target, stop - position
