"""Deals an epoch's batches to ranks: rank r takes batches r, r + W, r + 2W and so on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from wdsray.common.arrays import Ints, Mask
from wdsray.errors import WdsrayError
from wdsray.plan.empty import why_empty
from wdsray.plan.order import ENDLESS, Order

Tail = Literal["pad", "drop", "uneven"]


@dataclass(frozen=True)
class Position:
    """A point in training, the same on every rank.

    Attributes:
        epoch: The epoch.
        step: Steps taken in it.
        batch: Batches of it that all ranks together have been given. This alone decides what
            remains, which is why the number of ranks may change.
    """

    epoch: int = 0
    step: int = 0
    batch: int = 0


@dataclass(frozen=True)
class RankSteps:
    """Some consecutive steps of one rank.

    Attributes:
        numbers: The batch for each step.
        padding: Which of them repeat an early batch, to keep the ranks in step.
        dealt: `Position.batch` after each step.
        final: Whether the epoch ends with these steps.
    """

    numbers: Ints
    padding: Mask
    dealt: Ints
    final: bool


@dataclass(frozen=True)
class RankSpec:
    """One rank among all, and the rule for the last step."""

    rank: int
    world_size: int
    tail: Tail

    def steps_left(self, order: Order, position: Position, most: int = ENDLESS) -> int:
        """This rank's remaining steps in the epoch, counting no further than `most`."""
        enough = min(position.batch + most * self.world_size, ENDLESS)
        left = max(order.length(position.epoch, enough) - position.batch, 0)
        whole, rest = divmod(left, self.world_size)
        extra = {"pad": rest > 0, "drop": False, "uneven": self.rank < rest}[self.tail]
        return min(whole + extra, most)

    def require_steps(self, order: Order, epoch: int) -> None:
        """Raise if no rank has a step in all of an epoch."""
        if not (count := order.length(epoch, self.world_size)):
            raise WdsrayError(f"Epoch {epoch} has no batch, because {why_empty(order, epoch)}")
        if self.tail == "drop" and count < self.world_size:
            raise WdsrayError(
                f"tail='drop' leaves epoch {epoch} empty: its {count:,} batches are too few for "
                f"one step of {self.world_size:,} ranks.\nFix: pass tail='pad', make the batches "
                "smaller, or add repeat(n)"
            )

    def deal(self, order: Order, position: Position, steps: int) -> RankSteps:
        """The next `steps` steps, or as many as the epoch has left."""
        left = self.steps_left(order, position, steps + 1)
        firsts = position.batch + self.world_size * np.arange(min(left, steps))
        total = order.length(position.epoch, position.batch + (steps + 1) * self.world_size)
        numbers = firsts + self.rank
        dealt = np.minimum(firsts + self.world_size, total)
        return RankSteps(numbers % max(total, 1), numbers >= total, dealt, final=left <= steps)

    def deal_to_all(self, order: Order, position: Position, steps: int) -> Ints:
        """The batches of all ranks in this rank's next `steps` steps, padding included."""
        stop = position.batch + self.steps_left(order, position, steps) * self.world_size
        total = order.length(position.epoch, stop)
        return np.arange(position.batch, stop if self.tail == "pad" else min(stop, total)) % total
