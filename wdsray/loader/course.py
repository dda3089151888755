"""One rank's way through the plan, which runs ahead of what the rank has been given."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wdsray.errors import WdsrayError
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.ray_data.execution import outcomes
from wdsray.reader.read import BatchResult
from wdsray.reader.request import ReadRequest

_MOST_BATCHES_SEARCHED = 512


@dataclass(frozen=True)
class Delivery:
    """One step of a rank.

    Attributes:
        after: The position once it has been taken.
        last: Whether the rank's epoch ends with it.
        padding: Whether it repeats an early batch.
        passes: Through each source, by all ranks, after this step.
        planned: How the batch that the plan has here turned out.
        outcome: The batch to give, which is another if that one came out empty; or None.
    """

    after: Position
    last: bool
    padding: bool = False
    passes: tuple[float, ...] = ()
    planned: BatchResult | None = None
    outcome: BatchResult | None = None


class RankCourse:
    """The `Course` of a feed. It plans no further than the epoch `horizon`."""

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        position: Position,
        convert: Callable[[Any], Any],
        copies: bool,
    ) -> None:
        self._planner, self._rank_spec, self._next, self._convert = (
            planner,
            rank_spec,
            position,
            convert,
        )
        self.horizon, self.copies = position.epoch, copies
        self._stand_in: tuple[int, bytes] | None = None

    def may_plan(self) -> bool:
        return self._next.epoch <= self.horizon

    def plan(self, batches: int) -> tuple[list[Delivery], ReadRequest | None]:
        planner, start = self._planner, self._next
        epoch, order = start.epoch, planner.order
        with planner.lock:
            planner.probe(epoch)  # Now, so that `state_dict` finds it without planning again.
            hand = self._rank_spec.deal(order, start, batches)
            if not len(hand.numbers):
                self._next = Position(epoch + 1)
                return [Delivery(start, last=True)], None
            work = planner.work(epoch, hand.numbers)
            passes = order.passes(epoch, hand.dealt)
        steps = zip(hand.dealt.tolist(), hand.padding.tolist(), passes.tolist(), strict=True)
        deliveries = [
            Delivery(Position(epoch, step, dealt), False, padding, tuple(made))
            for step, (dealt, padding, made) in enumerate(steps, start.step + 1)
        ]
        deliveries[-1] = replace(deliveries[-1], last=hand.final)
        self._next = Position(epoch + 1) if hand.final else deliveries[-1].after
        return deliveries, work

    def finish(self, tag: Delivery, outcome: BatchResult) -> Delivery:
        # A repeated batch's bad samples are counted where the plan has them.
        delivery = replace(tag, planned=None if tag.padding else outcome)
        if not outcome.keys:
            if (
                not outcome.planned
                or self._rank_spec.tail == "uneven"
                or self._raises(outcome, tag)
            ):
                return delivery
            outcome, delivery = self._early_batch(tag.after.epoch), replace(delivery, padding=True)
        outcome.batch = self._convert(outcome.batch)
        return replace(delivery, outcome=outcome)

    def _raises(self, outcome: BatchResult, tag: Delivery) -> bool:
        policies = (self._planner.policies[leaf] for leaf, _ in outcome.errors)
        return not tag.padding and any(policy.on_error == "raise" for policy in policies)

    def _early_batch(self, epoch: int) -> BatchResult:
        """The epoch's first batch that has a sample: the same whenever a run was resumed."""
        if self._stand_in is None or self._stand_in[0] != epoch:
            from ray import cloudpickle

            self._stand_in = epoch, cloudpickle.dumps(self._search(epoch))
        return pickle.loads(self._stand_in[1])

    def _search(self, epoch: int) -> BatchResult:
        planner, start, latest = self._planner, 0, None
        while start < _MOST_BATCHES_SEARCHED:
            with planner.lock:
                stop = min(start + min(start + 1, 16), planner.order.length(epoch, start + 16))
                if stop <= start:
                    break
                work = planner.work(epoch, np.arange(start, stop))
            for outcome in outcomes(work, planner.readers):
                if outcome.fatal:
                    raise outcome.fatal
                if outcome.keys:
                    return outcome
                latest = outcome.errors[-1][1]
            start = stop
        raise WdsrayError(
            f"Every sample in the first {start:,} batches of epoch {epoch} was skipped, so there "
            f"is nothing to train on. The latest is {latest}"
        )
