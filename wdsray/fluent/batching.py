"""The methods of `Samples` that make `Batches`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from wdsray import checks
from wdsray.batches import Batches
from wdsray.fluent.chain import MISSING, Chain, Columns
from wdsray.pipeline.batching import BatchByLengthStep, BatchByStep, BatchWithStep, FixedBatchStep
from wdsray.pipeline.pipeline import ShardSource
from wdsray.pipeline.step import BatchStep
from wdsray.plan.groups import Missing
from wdsray.transforms.collate import collate as default_collate
from wdsray.transforms.recipe import Collate


class BatchMethods(Chain):
    def batch(
        self, size: int, drop_last: bool = False, *, collate: Collate | None = None
    ) -> Batches:
        """Batches of a fixed size."""
        return self._batched(FixedBatchStep(checks.whole("size", size), bool(drop_last)), collate)

    def batch_by(
        self,
        column: Columns,
        size: int | None = None,
        drop_last: bool = False,
        *,
        missing: Missing = "error",
        collate: Collate | None = None,
    ) -> Batches:
        """One group per batch: all of it, or pieces of `size`.

        After `shuffle`, the batches come in a new random order on each pass. Samples without a
        value are an "error", or you "drop" them, or "keep" them as one more group.
        """
        columns, size = checks.names("column", column), checks.whole_or_none("size", size)
        if drop_last and size is None:
            raise ValueError("batch_by(drop_last=True) drops short pieces, so it needs size=")
        checks.one_of("missing", missing, MISSING)
        return self._batched(BatchByStep(columns, size, bool(drop_last), missing), collate)

    def batch_by_length(
        self,
        column: str,
        budget: float,
        max_size: int | None = None,
        *,
        collate: Collate | None = None,
    ) -> Batches:
        """Samples of similar length, so that longest x count <= budget.

        Membership varies by pass. A sample that is over the budget alone follows `on_error`.
        """
        [column], budget = checks.names("column", [column]), checks.amount("budget", budget)
        max_size = checks.whole_or_none("max_size", max_size)
        return self._batched(BatchByLengthStep(column, budget, max_size), collate)

    def batch_with(
        self, sampler: Any, columns: Columns = (), *, seed: int = 0, collate: Collate | None = None
    ) -> Batches:
        """Batches from your own sampler, whose indexes are the rows of `metadata`.

        `sampler` is an iterable of index lists, or a function from `metadata(*columns)` to one.
        In each epoch a fresh copy of it runs with seeded generators, after `set_epoch`.
        """
        if isinstance(sampler, Iterator) or not (callable(sampler) or hasattr(sampler, "__iter__")):
            raise TypeError(
                f"batch_with({sampler!r:.80}): give something that can be iterated in every "
                "epoch, or a function of the metadata frame that returns or yields the batches"
            )
        columns, seed = checks.names("columns", columns, empty=True), checks.whole("seed", seed, 0)
        return self._batched(BatchWithStep(sampler, columns, seed), collate)

    def _batched(self, step: BatchStep, collate: Collate | None) -> Batches:
        chosen = checks.function("collate", collate or default_collate)

        def collated(leaf: ShardSource) -> ShardSource:
            return replace(leaf, recipe=replace(leaf.recipe, collate=chosen))

        return Batches(self._pipeline.each_leaf(collated).then(step))
