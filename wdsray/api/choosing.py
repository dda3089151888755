"""The methods of `Samples` that compute columns, or choose samples by them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from wdsray.api.chain import Columns
from wdsray.api.column_steps import ColumnMethods
from wdsray.columns.computed import AddComputed, Computed, ComputedStep
from wdsray.columns.derived import Derived
from wdsray.columns.mixed_filter import Answers, MixedFilterStep
from wdsray.columns.read_rows import PARENT
from wdsray.common import checks
from wdsray.errors import examples
from wdsray.plan.split import SplitStep
from wdsray.plan.unique import UniqueStep
from wdsray.plan.where import WhereStep
from wdsray.reader.steps import ToTuple


class ChoosingMethods(ColumnMethods):
    def with_column(
        self, name: str, fn: Callable[..., Any], columns: Columns | None = None
    ) -> Self:
        """Add a column, and a field, that a function computes from each sample or from columns.

        From samples, it is computed once and cached, and again when the function, the steps before
        it or a shard changes. Samples for which it fails follow `on_error`.

        Example:
            >>> measured = samples.decode().with_column("mean", lambda s: s["png"].mean())
            >>> sized = samples.with_column("area", lambda w, h: w * h, ["png.width", "png.height"])

        Args:
            name: The column's name.
            fn: Takes a sample, after the content steps so far, and returns a small value.
            columns: With these, no sample is read. `fn` gets each as one NumPy array, as in
                `where`, and returns an array with a value for each sample.

        Returns:
            New `Samples`.
        """
        [name], fn = checks.names("name", [name]), checks.function("fn", fn)
        given = () if columns is None else checks.names("columns", columns)
        self._refuse_known("with_column", [name], "choose another name")
        if name in given:
            raise ValueError(f"with_column(): {name!r} is one of its columns; choose another name")
        ends = (step for b in self._pipeline.branches() for step in b.leaf.recipe.steps[-1:])
        field = None if any(isinstance(step, ToTuple) for step in ends) else AddComputed((name,))
        step, filters = ComputedStep(name, given), iter(self._pipeline.filters())
        if given:  # The first read takes all the filters.
            return self._add(lambda _: Derived(name, fn, given, tuple(filters)), step, field)
        return self._add(
            lambda b: Computed.of(name, fn, b.leaf.recipe.steps, next(filters)), step, field
        )

    def where(self, column: Columns, test: Any) -> Self:
        """Keep samples by the values of columns. Batches stay full, and `len` true.

        Example:
            >>> ones = samples.where("cls", 1)
            >>> wide = samples.where(["png.width", "png.height"], lambda w, h: w >= h)

        Args:
            column: One column, or for a function, several.
            test: A value, a collection of values, or a function that gets each column as one
                NumPy array and returns an array of booleans. After a mix, it gets the samples of
                all sources together.

        Returns:
            New `Samples`.
        """
        columns = checks.names("column", column)
        if not callable(test):
            if len(columns) > 1:
                raise TypeError("where(): with several columns, give a function of as many arrays")
            many = isinstance(test, Collection) and not isinstance(test, str | bytes)
            items = list(test) if many else [test]
            test = frozenset(
                item.item() if isinstance(item, np.generic) else item for item in items
            )
            if columns == ("__source__",):
                self._require_sources(test)
        step = WhereStep(columns, test)
        return self._comparing(step) if callable(test) else self._then(step)

    def _require_sources(self, names: Collection[Any]) -> None:
        sources = [branch.source for branch in self._pipeline.branches()]
        if any(sources) and (unknown := [name for name in names if name not in sources]):
            raise ValueError(
                f"where('__source__') names {examples(unknown)}, but the sources are "
                f"{examples(sources, 20)}"
            )

    def unique(self, column: Columns, best: str | None = None) -> Self:
        """Keep one sample of each value: the same one in every pass, and across a mix too.

        Samples without a value are all kept.

        Example:
            >>> largest = samples.unique("json.experiment", best="png.nbytes")

        Args:
            column: One column, or several that must all be equal.
            best: A column of numbers. The sample with the largest is kept, and any number beats a
                gap. Among equals, and without `best`, it is the first as they are stored. In a
                mix, earlier sources come first.

        Returns:
            New `Samples`.
        """
        if best is not None:
            [best] = checks.names("best", [best])
        return self._comparing(UniqueStep(checks.names("column", column), best))

    def _comparing(self, step: WhereStep | UniqueStep) -> Self:
        """Add a filter that must see the samples of all sources together."""
        if not self._pipeline.precedes_mix(step):
            return self._then(step)
        added = max(len(branch.leaf.providers) for branch in self._pipeline.branches())
        mixed = MixedFilterStep(step, f"__kept_{added}__")
        filters = iter(self._pipeline.filters())  # The first read takes them all.
        return self._add(lambda _: Answers(mixed, tuple(filters)), mixed)

    def split(
        self, shares: Mapping[str, float], by: Columns | None = None, seed: int = 0
    ) -> dict[str, Self]:
        """Divide the samples by a stable hash, so that adding or moving shards moves none.

        Example:
            >>> parts = samples.split({"train": 9, "val": 1}, by="json.experiment")

        Args:
            shares: Each part's name and share. Shares are met on average.
            by: Columns whose groups stay whole. By default, the key of the stored sample, so
                that all of its pieces lie in one part.
            seed: Another gives another division.

        Returns:
            `Samples` for each name.
        """
        shares, seed = checks.amounts("shares", shares), checks.whole("seed", seed, 0)
        branches = self._pipeline.branches()
        in_pieces = any(one.makes_pieces for b in branches for one in b.leaf.providers)
        key = PARENT if in_pieces else "__key__"
        columns = (key,) if by is None else checks.names("by", by)
        edges = [0.0, *accumulate(shares.values())]
        if not edges[-1]:
            raise ValueError("split(): give at least one part a share above 0")
        depths = tuple(len(branch.find(SplitStep)) for branch in branches)
        parts = {}
        for name, (low, high) in zip(shares, pairwise(e / edges[-1] for e in edges), strict=True):
            step = SplitStep(columns, low, high, seed, name, depths, depths)
            parts[name] = self._then(step.within(slice(None)))
        return parts
