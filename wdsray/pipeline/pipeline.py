"""A pipeline as an immutable, picklable tree, and the order that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar, cast

from wdsray.columns.provider import ColumnProvider
from wdsray.common.rng import derive
from wdsray.errors import examples
from wdsray.index.shardset import ShardSet
from wdsray.pipeline.map_batches import MapBatchesStep
from wdsray.pipeline.mixture import Mixture
from wdsray.plan.order import Metadata, Order, Stored, Traits
from wdsray.plan.step import FilterStep, PlanStep
from wdsray.reader.failures import Policy
from wdsray.reader.recipe import Recipe
from wdsray.reader.resources import Readers, combined
from wdsray.reader.spec import BatchMap
from wdsray.reader.steps import ContentStep
from wdsray.storage.urls import redact

S = TypeVar("S", bound=PlanStep)


@dataclass(frozen=True)
class ShardSource:
    """One `read`, with all that the reader does to its samples. These are the tree's leaves."""

    shards: ShardSet
    policy: Policy
    readers: Readers
    recipe: Recipe = field(default_factory=Recipe)
    providers: tuple[ColumnProvider, ...] = ()


@dataclass(frozen=True)
class Branch:
    """A leaf, with its name in the mixes above it and all the steps that apply to it."""

    leaf: ShardSource
    source: str | None
    steps: tuple[PlanStep, ...]

    def find(self, kind: type[S]) -> list[S]:
        """Its steps of one kind."""
        return [step for step in self.steps if isinstance(step, kind)]


@dataclass(frozen=True)
class Pipeline:
    """A read or a mix, then the steps of the plan. Content steps live in the leaves."""

    root: ShardSource | Mixture
    steps: tuple[PlanStep, ...] = ()

    @cached_property
    def traits(self) -> Traits:
        """Raises ValueError if the steps cannot work together."""
        return self.order(cast(Metadata, None)).traits

    def then(self, step: PlanStep) -> Pipeline:
        """This pipeline with one more step, which is refused now if it cannot work."""
        place = len(self.steps)
        while place and step.precedes(self.steps[place - 1]):
            place -= 1
        if isinstance(step, FilterStep) and not place and isinstance(self.root, Mixture):
            longer = replace(self, root=self.root.each_source(lambda source: source.then(step)))
        else:
            longer = replace(self, steps=(*self.steps[:place], step, *self.steps[place:]))
        _ = longer.traits
        return longer

    def each_leaf(self, change: Callable[[ShardSource], ShardSource]) -> Pipeline:
        if isinstance(self.root, ShardSource):
            return replace(self, root=change(self.root))
        return replace(self, root=self.root.each_source(lambda source: source.each_leaf(change)))

    def with_content(self, make: Callable[[ShardSource], ContentStep]) -> Pipeline:
        """This pipeline with one more content step in every leaf."""
        return self.each_leaf(lambda leaf: replace(leaf, recipe=leaf.recipe.then(make(leaf))))

    def branches(self) -> list[Branch]:
        """The leaves, in the order that numbers them."""
        if isinstance(self.root, ShardSource):
            return [Branch(self.root, None, self.steps)]
        return [
            Branch(b.leaf, f"{name}/{b.source}" if b.source else name, b.steps + self.steps)
            for name, source in self.root.sources.items()
            for b in source.branches()
        ]

    @property
    def readers(self) -> Readers:
        """What a task needs that may read any leaf. Raises ValueError if no node can have that."""
        return combined([branch.leaf.readers for branch in self.branches()])

    def batch_maps(self, first: int = 0) -> Iterator[tuple[BatchMap, range]]:
        """Each `map_batches` with the leaves whose batches it gets, in the order they apply."""
        stop = first
        for source in self.root.sources.values() if isinstance(self.root, Mixture) else ():
            yield from source.batch_maps(stop)
            stop += len(source.branches())
        leaves = range(first, first + len(self.branches()))
        yield from ((s.batch_map, leaves) for s in self.steps if isinstance(s, MapBatchesStep))

    def order(self, metadata: Metadata) -> Order:
        return self._order(metadata, itertools.count(), 0, ())

    def _order(
        self, metadata: Metadata, leaves: Iterator[int], entropy: int, outer: tuple[PlanStep, ...]
    ) -> Order:
        """`outer` are the steps that follow the mixes that this pipeline is a source of."""
        root, steps = self.root, self.steps + outer
        if isinstance(root, ShardSource):
            order: Order = Stored(metadata, next(leaves), entropy)
        else:
            sources = {
                name: source._order(metadata, leaves, derive(entropy, root.seed, number), steps)
                for number, (name, source) in enumerate(root.sources.items())
            }
            order = root.order(sources, steps)
        for place, step in enumerate(self.steps, 1):
            order = step.order(order, steps[place:])
        return order

    def require_end(self, use: str) -> None:
        if self.traits.endless:
            raise ValueError(f"{use} needs an end, and this has none: add with_epoch(n) or take(n)")

    def __str__(self) -> str:
        """The source and the steps, without secrets."""
        if isinstance(self.root, ShardSource):
            start = f"read({examples(map(redact, self.root.shards.urls), 3)})"
            return ".".join([start, *self.describe()])
        sources = ", ".join(f"{name!r}: {source}" for name, source in self.root.sources.items())
        start = self.root.text.replace("mix(", f"mix({{{sources}}}, ", 1)
        return ".".join([start, *(step.text for step in self.steps)])

    def describe(self) -> list[str]:
        """One line for each step. Saved states hold a digest of these."""
        if isinstance(self.root, ShardSource):
            lines = [step.text for step in self.root.recipe.steps]
        else:
            sources = self.root.sources.items()
            lines = [f"{name}: {line}" for name, source in sources for line in source.describe()]
            lines.append(self.root.text)
        return lines + [step.text for step in self.steps]
