"""What `Samples` and `Batches` have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wdsray import checks
from wdsray.pipeline.description import OrderStep, Pipeline, call
from wdsray.pipeline.planner import Planner
from wdsray.plan import epochs
from wdsray.plan.order import Order

if TYPE_CHECKING:
    import ray.data

    from wdsray.ray_data.datasets import Blocks


class Chain:
    """Lazy, immutable and picklable. Every count is for all ranks together."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def repeat(self, n: int | None = None) -> Self:
        """Make an epoch `n` passes, or endlessly many, each in a new order.

        What has no shuffle of its own comes as it is on the first pass, and shuffled after that.
        """
        n = checks.whole_or_none("n", n)
        return self._then(call("repeat", n=n), epochs.Repeat, times=n)

    def take(self, n: int) -> Self:
        """Keep the first `n` of each epoch. Of an endless stream, each epoch takes the next `n`."""
        n = checks.whole("n", n, 0)
        return self._then(call("take", n), epochs.take, count=n)

    def with_epoch(self, n: int) -> Self:
        """Cut the stream into epochs of `n`, each going on where the last one stopped."""
        n = checks.whole("n", n)
        return self._then(call("with_epoch", n), epochs.with_epoch, count=n)

    def __len__(self) -> int:
        """The true count in the first epoch."""
        if self._pipeline.traits.endless:
            raise TypeError("an endless stream has no len(): add with_epoch(n) or take(n)")
        return Planner(self._pipeline).order.length(0)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(self._pipeline.describe()) or 'as stored'}>"

    def _then(
        self, text: str, make: Callable[..., Order], reads: Sequence[str] = (), **options: Any
    ) -> Self:
        return type(self)(self._pipeline.then(OrderStep(text, make, options, tuple(reads))))

    def _open(self, use: str, epoch: int, columns: Sequence[str] = ()) -> Planner:
        """A planner, for a `use` that needs a whole epoch."""
        checks.whole("epoch", epoch, 0)
        if self._pipeline.traits.endless:
            raise ValueError(f"{use} needs an end, and this has none: add with_epoch(n) or take(n)")
        return Planner(self._pipeline, columns)

    def _dataset(self, epoch: int, blocks: Blocks) -> ray.data.Dataset:
        from wdsray.ray_data import datasets

        planner = self._open("to_ray()", epoch)
        count = planner.order.length(epoch)
        work = planner.work(epoch, np.arange(count)) if count else None
        return datasets.planned(work, planner.policies, planner.readers, blocks)
