"""A pipeline as an immutable, picklable tree of reads, mixes and steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import cast

from wdsray.columns.indexed import Branch, ShardSource
from wdsray.common.caching import cached_property
from wdsray.errors import examples
from wdsray.plan.mix import MixStep
from wdsray.plan.order import Metadata, Order, Traits
from wdsray.plan.step import FilterStep, PlanStep, Record, record_of
from wdsray.plan.tree import Plan, Tree
from wdsray.reader.resources import Readers, combined
from wdsray.reader.spec import BatchMap
from wdsray.reader.steps import ContentStep
from wdsray.storage.urls import redact

AnyStep = ContentStep | PlanStep | MixStep


@dataclass(frozen=True)
class MapBatchesStep(PlanStep):
    """`map_batches`. It is among the plan's steps because its place says whose batches it gets."""

    batch_map: BatchMap

    method = "map_batches"
    changes_order, adapts_midway = False, True

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return parent


@dataclass(frozen=True)
class Mixture:
    """A mix as the root of a pipeline."""

    sources: Mapping[str, Pipeline]
    step: MixStep

    def each_source(self, change: Callable[[Pipeline], Pipeline]) -> Mixture:
        return replace(self, sources={name: change(s) for name, s in self.sources.items()})

    def filtered(self, step: FilterStep) -> Mixture:
        """With the step in each source, so that shares count only the samples that it keeps."""
        sources, stop = {}, 0
        for name, source in self.sources.items():
            start, stop = stop, stop + len(source.branches())
            sources[name] = source.then(step.within(slice(start, stop)))
        return replace(self, sources=sources)


@dataclass(frozen=True)
class Pipeline:
    """A read or a mix, then the steps of the plan. Content steps live in the leaves."""

    root: ShardSource | Mixture
    steps: tuple[PlanStep, ...] = ()

    @cached_property
    def traits(self) -> Traits:
        """Raises ValueError if the steps cannot work together."""
        return Plan(self.tree, cast(Metadata, None)).order.traits

    def then(self, step: PlanStep) -> Pipeline:
        """This pipeline with one more step, which is refused now if it cannot work."""
        place = self._place_of(step)
        if isinstance(step, FilterStep) and not place and isinstance(self.root, Mixture):
            longer = replace(self, root=self.root.filtered(step))
        else:
            longer = replace(self, steps=(*self.steps[:place], step, *self.steps[place:]))
        _ = longer.traits
        return longer

    def _place_of(self, step: PlanStep) -> int:
        place = len(self.steps)
        while place and step.precedes(self.steps[place - 1]):
            place -= 1
        return place

    def precedes_mix(self, step: FilterStep) -> bool:
        """Whether `then` would put the filter into each source of a mix."""
        return isinstance(self.root, Mixture) and not self._place_of(step)

    def filters(self) -> list[tuple[PlanStep, ...]]:
        """For each leaf, the steps that leave out the same samples in every pass."""
        if isinstance(self.root, ShardSource):
            first = tuple(takewhile(lambda step: step.fixed_subset, self.steps))
            inner, steps = [first], self.steps[len(first) :]
        else:
            inner = [own for source in self.root.sources.values() for own in source.filters()]
            steps = self.steps
        later = [step for step in steps if isinstance(step, FilterStep)]
        return [own + _of_leaf(later, number) for number, own in enumerate(inner)]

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
        inner = (
            (f"{name}/{branch.source}" if branch.source else name, branch)
            for name, source in self.root.sources.items()
            for branch in source.branches()
        )
        return [
            Branch(branch.leaf, name, branch.steps + _of_leaf(self.steps, number))
            for number, (name, branch) in enumerate(inner)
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

    @property
    def tree(self) -> Tree:
        """All that decides the order."""
        steps = tuple(step for step in self.steps if step.changes_order)
        if isinstance(self.root, ShardSource):
            return Tree(steps)
        sources = {name: source.tree for name, source in self.root.sources.items()}
        return Tree(steps, self.root.step, sources)

    def require_end(self, use: str) -> None:
        if self.traits.endless:
            raise ValueError(f"{use} needs an end, and this has none: add with_epoch(n) or take(n)")

    def __str__(self) -> str:
        """The source and the steps, without secrets."""
        if isinstance(self.root, ShardSource):
            start = f"read({examples(map(redact, self.root.shards.urls), 3)})"
            return ".".join([start, *self.describe()])
        sources = ", ".join(f"{name!r}: {source}" for name, source in self.root.sources.items())
        start = self.root.step.text.replace("mix(", f"mix({{{sources}}}, ", 1)
        return ".".join([start, *(step.text for step in self.steps)])

    def all_steps(self) -> Iterator[tuple[tuple[str, ...], AnyStep]]:
        """Every step, with the names of the nested sources that it belongs to."""
        if isinstance(self.root, ShardSource):
            yield from (((), step) for step in self.root.recipe.steps)
        else:
            for name, source in self.root.sources.items():
                yield from (((name, *names), step) for names, step in source.all_steps())
            yield (), self.root.step
        yield from (((), step) for step in self.steps)

    def describe(self) -> list[str]:
        """A line for each step, for people to read."""
        return [": ".join([*names, step.text]) for names, step in self.all_steps()]

    def records(self) -> list[tuple[tuple[str, ...], Record]]:
        """`all_steps` as JSON, for saved states. A content step goes by the name of its class."""

        def record(step: AnyStep) -> Record:
            if isinstance(step, PlanStep | MixStep):
                return step.record()
            return record_of(type(step).__name__, step)

        return [(names, record(step)) for names, step in self.all_steps()]


def _of_leaf(steps: Sequence[PlanStep], number: int) -> tuple[PlanStep, ...]:
    return tuple(step.within(slice(number, number + 1)) for step in steps)
