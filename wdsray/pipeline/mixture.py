"""A mix as the root of a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from wdsray.plan.mix import Mix, Stop
from wdsray.plan.order import Order
from wdsray.plan.schedule import Shares
from wdsray.plan.shuffle import Shuffle
from wdsray.plan.step import PlanStep, call, draw_seed
from wdsray.plan.weigh import mean_size
from wdsray.plan.window import WindowStep

if TYPE_CHECKING:
    from wdsray.pipeline.pipeline import Pipeline


@dataclass(frozen=True)
class Mixture:
    """The arguments of `mix`."""

    sources: Mapping[str, Pipeline]
    shares: Shares
    stop: Stop
    max_passes: Mapping[str, float]
    seed: int
    weigh_by: str | None = None

    @property
    def text(self) -> str:
        first, *later = (dict(zip(self.sources, row, strict=True)) for row in self.shares.rows)
        options = {"stop": self.stop, "max_passes": self.max_passes, "seed": self.seed}
        then = dict(zip(self.shares.points[1:], later, strict=True))
        return call("mix", first, **options, then=then, ramp=self.shares.ramp)

    def each_source(self, change: Callable[[Pipeline], Pipeline]) -> Mixture:
        return replace(self, sources={name: change(s) for name, s in self.sources.items()})

    def order(self, sources: Mapping[str, Order], later: Sequence[PlanStep]) -> Order:
        """The mix of the sources' orders. `later` are all the steps that follow it."""
        orders = {name: scattered(order, later) for name, order in sources.items()}
        return Mix(orders, self.shares, self.stop, self.max_passes, self.size_of)

    def size_of(self, name: str, source: Order) -> float:
        """What an item of a source counts for in the shares."""
        return 1.0 if self.weigh_by is None else mean_size(source, self.weigh_by, name)


@dataclass(frozen=True)
class WeighStep(PlanStep):
    """Ends each source of a mix with `weigh_by`, so that the column is extracted for it."""

    column: str
    keeps_all = True

    @property
    def text(self) -> str:
        return call("weigh_by", self.column)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column,)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return parent


def scattered(source: Order, later: Sequence[PlanStep]) -> Order:
    """A source in stored order gets the window and the shuffle that follow its mix.

    They could not undo the bias afterwards, since a mix may take only the start of a source.
    """
    if source.traits.varies or source.traits.batched:
        return source
    if window := next((step for step in later if isinstance(step, WindowStep)), None):
        source = window.order(source, later)
    seed = draw_seed(later)
    return source if seed is None else Shuffle(source, seed)
