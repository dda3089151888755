"""A pipeline as an immutable, picklable tree, and the orders that it stands for."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from wdsray.failures import Policy
from wdsray.index.shardset import ShardSet
from wdsray.pipeline.join import Join
from wdsray.plan.mix import Mix, Stop
from wdsray.plan.order import Facts, Order, Stored, Traits
from wdsray.plan.rng import derive
from wdsray.plan.shuffle import Shuffle
from wdsray.readers import Readers
from wdsray.transforms.recipe import Recipe
from wdsray.transforms.steps import ContentStep, ToTuple

# Filters go before these steps, where one look at the index serves every pass.
_FILTERS = {"where", "split", "join"}
_KEEP_ALL_SAMPLES = {"shuffle", "window", "resample", "repeat"}

# These work on one pass at a time, so they go before `repeat`.
_PER_PASS = {"shuffle", "window", "batch_by", "batch_by_length", "batch_with"}

_DRAW_RUNS = {"shuffle", "resample"}


def call(name: str, *values: Any, **options: Any) -> str:
    """A step as text, for people and for saved states.

    Options that are None, False or empty are left out, so that adding one changes no old text.
    """
    shown = [json.dumps(value, default=str) for value in values]
    shown += [f"{k}={json.dumps(v)}" for k, v in options.items() if v or type(v) is int]
    return f"{name}({', '.join(shown)})"


@dataclass(frozen=True)
class OrderStep:
    """`make(parent, **options)` gives the step's order, which reads `columns`."""

    text: str
    make: Callable[..., Order]
    options: Mapping[str, Any]
    columns: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.text.partition("(")[0]


@dataclass(frozen=True)
class ShardSource:
    """One `read`, with all that happens to its samples inside Ray tasks."""

    shards: ShardSet
    policy: Policy
    readers: Readers
    joins: tuple[Join, ...] = ()
    recipe: Recipe = field(default_factory=Recipe)


@dataclass(frozen=True)
class Mixture:
    sources: Mapping[str, Pipeline]
    weights: Mapping[str, float]
    stop: Stop
    max_passes: Mapping[str, float]
    seed: int

    @property
    def text(self) -> str:
        return call("mix", self.weights, stop=self.stop, max_passes=self.max_passes, seed=self.seed)


@dataclass(frozen=True)
class Branch:
    """A leaf as the planner needs it: with its source's name and the steps above it."""

    leaf: ShardSource
    source: str | None
    steps: tuple[OrderStep, ...]


@dataclass(frozen=True)
class Pipeline:
    """A read or a mix, then order steps. Content steps live in the leaves."""

    root: ShardSource | Mixture
    steps: tuple[OrderStep, ...] = ()

    @cached_property
    def traits(self) -> Traits:
        """Raises ValueError if the steps cannot work together."""
        return self.order(cast(Facts, None)).traits

    def then(self, step: OrderStep) -> Pipeline:
        """This pipeline with one more order step, which is refused now if it cannot work."""
        passed = _KEEP_ALL_SAMPLES if step.name in _FILTERS else set()
        passed = {"repeat"} if step.name in _PER_PASS else passed
        place = len(self.steps)
        while place and self.steps[place - 1].name in passed:
            place -= 1
        if step.name in _FILTERS and not place and isinstance(self.root, Mixture):
            longer = self._each_source(self.root, lambda source: source.then(step))
        else:
            longer = replace(self, steps=(*self.steps[:place], step, *self.steps[place:]))
        _ = longer.traits
        return longer

    def each_leaf(self, change: Callable[[ShardSource], ShardSource]) -> Pipeline:
        if isinstance(self.root, ShardSource):
            return replace(self, root=change(self.root))
        return self._each_source(self.root, lambda source: source.each_leaf(change))

    def _each_source(self, root: Mixture, change: Callable[[Pipeline], Pipeline]) -> Pipeline:
        sources = {name: change(source) for name, source in root.sources.items()}
        return replace(self, root=replace(root, sources=sources))

    def with_content(self, name: str, make: Callable[[ShardSource], ContentStep]) -> Pipeline:
        """This pipeline with one more content step in every leaf."""

        def add(leaf: ShardSource) -> ShardSource:
            steps = leaf.recipe.steps
            if name not in ("map", "decode") and steps and isinstance(steps[-1], ToTuple):
                raise ValueError(f"{name}() needs field names: put it before to_tuple()")
            return replace(leaf, recipe=replace(leaf.recipe, steps=(*steps, make(leaf))))

        return self.each_leaf(add)

    def branches(self) -> list[Branch]:
        """The leaves, in the order that numbers them."""
        if isinstance(self.root, ShardSource):
            return [Branch(self.root, None, self.steps)]
        return [
            Branch(b.leaf, f"{name}/{b.source}" if b.source else name, b.steps + self.steps)
            for name, source in self.root.sources.items()
            for b in source.branches()
        ]

    def order(self, facts: Facts) -> Order:
        return self._order(facts, itertools.count(), 0, ())

    def _order(
        self, facts: Facts, leaves: Iterator[int], entropy: int, outer: tuple[OrderStep, ...]
    ) -> Order:
        """`outer` are the steps that follow the mixes that this pipeline is a source of."""
        root, steps, order = self.root, self.steps + outer, cast(Order, None)
        if isinstance(root, ShardSource):
            order = Stored(facts, next(leaves), entropy)
        else:
            orders = {}
            for number, (name, source) in enumerate(root.sources.items()):
                own = source._order(facts, leaves, derive(entropy, root.seed, number), steps)
                orders[name] = _scattered(own, steps)
            order = Mix(orders, root.weights, root.stop, root.max_passes)
        for place, step in enumerate(self.steps):
            extra = {"drawn_by": _next_seed(steps[place:])} if step.name == "window" else {}
            order = step.make(order, **step.options, **extra)
        return order

    def describe(self) -> list[str]:
        """One line for each step."""
        if isinstance(self.root, ShardSource):
            lines = [step.text for step in self.root.recipe.steps]
        else:
            sources = self.root.sources.items()
            lines = [f"{name}: {line}" for name, source in sources for line in source.describe()]
            lines.append(self.root.text)
        return lines + [step.text for step in self.steps]


def _next_seed(steps: tuple[OrderStep, ...]) -> int | None:
    return next((step.options["seed"] for step in steps if step.name in _DRAW_RUNS), None)


def _scattered(source: Order, later: tuple[OrderStep, ...]) -> Order:
    """A source in stored order gets the window and the shuffle that follow its mix.

    They could not undo the bias afterwards, since a mix may take only the start of a source.
    """
    if source.traits.varies or source.traits.batched:
        return source
    seed = _next_seed(later)
    if window := next((step for step in later if step.name == "window"), None):
        source = window.make(source, **window.options, drawn_by=seed)
    return source if seed is None else Shuffle(source, seed)
