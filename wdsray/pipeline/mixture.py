"""A mix as the root of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from wdsray.pipeline.ordering import WindowStep
from wdsray.pipeline.step import PlanStep, call, draw_seed
from wdsray.plan.mix import Mix, Stop
from wdsray.plan.order import Order
from wdsray.plan.shuffle import Shuffle

if TYPE_CHECKING:
    from wdsray.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class Mixture:
    """The arguments of `mix`."""

    sources: Mapping[str, Pipeline]
    weights: Mapping[str, float]
    stop: Stop
    max_passes: Mapping[str, float]
    seed: int

    @property
    def text(self) -> str:
        return call("mix", self.weights, stop=self.stop, max_passes=self.max_passes, seed=self.seed)

    def each_source(self, change: Callable[[Pipeline], Pipeline]) -> Mixture:
        return replace(self, sources={name: change(s) for name, s in self.sources.items()})

    def order(self, sources: Mapping[str, Order], later: Sequence[PlanStep]) -> Order:
        """The mix of the sources' orders. `later` are all the steps that follow it."""
        scattered = {name: _scattered(order, later) for name, order in sources.items()}
        return Mix(scattered, self.weights, self.stop, self.max_passes)


def _scattered(source: Order, later: Sequence[PlanStep]) -> Order:
    """A source in stored order gets the window and the shuffle that follow its mix.

    They could not undo the bias afterwards, since a mix may take only the start of a source.
    """
    if source.traits.varies or source.traits.batched:
        return source
    if window := next((step for step in later if isinstance(step, WindowStep)), None):
        source = window.order(source, later)
    seed = draw_seed(later)
    return source if seed is None else Shuffle(source, seed)
