"""`batch_by_shape`: each batch holds images of about one aspect ratio, and has a shape for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isqrt

import numpy as np

from wdsray.common.arrays import Floats, Ints
from wdsray.common.arrow import to_floats, to_python
from wdsray.common.field_names import FieldName
from wdsray.errors import WdsrayError, examples
from wdsray.plan.batch_by import BatchBy, BatchByStep
from wdsray.plan.carry import Carry, GroupCarry
from wdsray.plan.look_ahead import LookAhead
from wdsray.plan.order import Metadata, Order
from wdsray.plan.regroup import LEAVE_OUT, Partition, Pool
from wdsray.plan.selection import Selection
from wdsray.plan.step import BatchStep, PlanStep

Shape = tuple[int, int]  # A height and a width.

# The shapes made from a pixel count have sides in these steps, and at most this aspect ratio.
SIDE_STEP, _WIDEST = 64, 4

_MARKED = 2  # Is added to a bucket's number, or to -1, so that a mark of 0 means unknown.


@dataclass(frozen=True)
class BatchByShapeStep(BatchStep):
    """`shapes` lists the buckets, or is the pixel count that they are made from."""

    field: str
    size: int
    shapes: tuple[Shape, ...] | int
    drop_last: bool = False

    method = "batch_by_shape"

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(map(FieldName(self.field).column, ("height", "width")))

    @property
    def buckets(self) -> list[Shape]:
        """The shapes, from the tallest to the widest."""
        shapes = _shapes_within(self.shapes) if isinstance(self.shapes, int) else self.shapes
        return sorted(shapes, key=lambda shape: shape[1] / shape[0])

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchByShape(parent, self)


class BatchByShape(BatchBy):
    """`batch_by` with the buckets as groups. Samples are marked with their bucket's shape."""

    def __init__(self, parent: Order, step: BatchByShapeStep) -> None:
        super().__init__(parent, BatchByStep(step.reads, step.size, step.drop_last))
        self._bucketing = step
        shapes = np.array(step.buckets)
        # Every sample gets a copy of its shape, so small numbers save memory.
        self._heights, self._widths = shapes.astype(np.min_scalar_type(shapes.max())).T
        self._ahead = LookAhead(super().fresh, self._marks, parent.span)

    def fresh(self, epoch: int, window: int) -> Selection:
        return (self._ahead.window if self.traits.scans else super().fresh)(epoch, window)

    def _marks(self, ids: Ints) -> dict[str, Ints]:
        return {"bucket": self._buckets(ids) + _MARKED if len(ids) else ids}

    def carry(self) -> Carry:
        return GroupCarry(self._buckets, self._bucketing.size)

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        ids, marks = pool.samples.ids, pool.samples.marks.get("bucket")
        buckets = self._buckets(ids) if marks is None else marks - _MARKED
        if marks is not None and not marks.all():  # Leftovers that piled up have lost their marks.
            buckets[marks == 0] = self._buckets(ids[marks == 0])
        partition = self.cut_groups(buckets, pool, rng)
        own, waiting = buckets[partition.places], buckets[partition.leftovers]
        shapes = {"height": self._heights[own], "width": self._widths[own]}
        return replace(partition, marks=shapes, leftover_marks={"bucket": waiting + _MARKED})

    def _buckets(self, ids: Ints) -> Ints:
        """Each sample's bucket; -1 for those that were reported and are left out.

        On a log scale, the bound between two ratios is the root of their product. Comparing
        squares needs no logarithm, whose rounding differs between machines.
        """
        ratios = aspect_ratios(self.metadata, self._bucketing, ids)
        own = self._widths / self._heights
        buckets = np.searchsorted(own[:-1] * own[1:], np.square(ratios))
        buckets[np.isnan(ratios)] = -1
        return buckets


def aspect_ratios(metadata: Metadata, step: BatchByShapeStep, ids: Ints) -> Floats:
    """Each sample's width over its height; NaN for those that were reported and are left out."""
    heights, widths = (_sides(metadata, column, ids) for column in step.reads)
    ratios = widths / heights
    if len(lacking := ids[np.isnan(ratios)]):
        reported = np.any([metadata.unreadable(column, lacking) for column in step.reads], axis=0)
        problem = "batch_by_shape() finds no height and width for it"
        fix = f"name every field that may hold the image, as in 'jpg;png', {LEAVE_OUT}"
        metadata.reject(lacking[~reported], step.field, problem, fix)
    return ratios


def _sides(metadata: Metadata, column: str, ids: Ints) -> Floats:
    """The column's values; NaN for those that no image can have."""
    values = metadata.values(column, ids)
    if (sides := to_floats(values)) is None:
        raise WdsrayError(
            f"batch_by_shape needs numbers, but {column!r} holds "
            f"{examples(to_python(values[:6]))}. Name the image's own field, such as 'jpg'"
        )
    return np.where((sides > 0) & (sides < np.inf), sides, np.nan)


def _shapes_within(pixels: int) -> set[Shape]:
    """The largest square, and for each shorter side the longest shape within the pixel count."""
    cells = pixels // SIDE_STEP**2
    side = isqrt(cells)
    wide = [(side, side), *((short, cells // short) for short in range(1, side + 1))]
    wide = [(SIDE_STEP * h, SIDE_STEP * w) for h, w in wide if w <= _WIDEST * h]
    return {*wide, *((width, height) for height, width in wide)}
