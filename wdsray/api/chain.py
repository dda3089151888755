"""What `Samples` and `Batches` have in common."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Self

from wdsray.common import checks
from wdsray.common.caching import cached_property
from wdsray.errors import WdsrayError
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.plan.repeat import RepeatStep
from wdsray.plan.step import PlanStep
from wdsray.plan.take import TakeStep, WithEpochStep
from wdsray.reader.failures import Failures
from wdsray.reader.result import BatchResult

Columns = str | Sequence[str]
MISSING = ("error", "drop", "keep")


class Chain:
    """Lazy, immutable and picklable. Every count is for all ranks together."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def repeat(self, n: int | None = None) -> Self:
        """Make an epoch several passes, each in a new order.

        Without a shuffle, the first pass is in stored order and the later ones are shuffled.

        Example:
            >>> len(samples.repeat(3)) == 3 * len(samples)
            True

        Args:
            n: The number of passes, or None for no end.

        Returns:
            A new pipeline of the same kind.
        """
        return self._then(RepeatStep(checks.whole_or_none("n", n)))

    def take(self, n: int) -> Self:
        """Keep the first items of each epoch. Of an endless stream, each epoch takes the next.

        Example:
            >>> len(samples.take(5))
            5

        Args:
            n: The most samples, or batches, in an epoch.

        Returns:
            A new pipeline of the same kind.
        """
        return self._then(TakeStep(checks.whole("n", n, 0)))

    def with_epoch(self, n: int) -> Self:
        """Cut the stream into epochs of one length, each going on where the last one stopped.

        Example:
            >>> len(samples.shuffle().batch(8).with_epoch(1000))
            1000

        Args:
            n: The samples, or batches, in an epoch.

        Returns:
            A new pipeline of the same kind.
        """
        return self._then(WithEpochStep(checks.whole("n", n)))

    def __len__(self) -> int:
        """The true count in the first epoch, with the shards that the first lookup found."""
        if self._pipeline.traits.endless:
            raise TypeError("an endless stream has no len(): add with_epoch(n) or take(n)")
        return self._planner.order.length(0)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._pipeline}>"

    def _repr_html_(self) -> str:
        from wdsray.api import notebook

        return notebook.preview(self._pipeline, repr(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._pipeline,)

    def _then(self, step: PlanStep) -> Self:
        return type(self)(self._pipeline.then(step))

    def _open(self, use: str, epoch: int, columns: Sequence[str] = ()) -> Planner:
        """A planner, for a `use` that needs a whole epoch."""
        checks.whole("epoch", epoch, 0)
        self._pipeline.require_end(use)
        return Planner(self._pipeline, columns)

    @cached_property
    def _planner(self) -> Planner:
        """For `len` and lookups, which would be slow if each listed the shards and planned anew."""
        return Planner(self._pipeline, failures=Failures(remember=True))

    def _position(self, index: Any) -> int:
        """The place in epoch 0 that an index means."""
        if isinstance(index, slice | str):
            fix = "get(key)" if isinstance(index, str) else "take(n)"
            raise TypeError(f"an index must be a whole number, not {index!r}: use {fix}")
        position, order = operator.index(index), self._planner.order
        if position < 0 and not order.traits.endless:
            position += order.length(0)
        if not 0 <= position < order.length(0, max(position, 0) + 1):
            raise IndexError(f"index {index} is out of range")
        return position

    @staticmethod
    def _content_of(result: BatchResult) -> Any:
        """What a lookup made. If that is nothing, skipping is no answer, so it raises."""
        if result.keys:
            return result.batch
        if error := result.fatal or next((error for _, error in result.errors), None):
            raise error
        raise WdsrayError("What stands at this index was dropped by filter(), or is damaged")
