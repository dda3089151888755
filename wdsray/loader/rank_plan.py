"""One rank's steps: which batch each is, and what to give when that batch comes out empty."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from wdsray.errors import WdsrayError
from wdsray.pipeline.batch_labels import BatchLabel, batch_labels
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult

_MOST_BATCHES_SEARCHED = 512


@dataclass(frozen=True)
class Delivery:
    """One step of a rank.

    Attributes:
        after: The position once it has been taken.
        last: Whether the rank's epoch ends with it.
        padding: Whether it repeats an early batch.
        passes: Through each source, by all ranks, after this step.
        label: The group of the batch to give, and its reused samples.
        planned: How the batch that the plan has here turned out.
        result: The batch to give, which is another if that one came out empty; or None.
        share: How much of the prefetching budget the batch takes up.
        nbytes: About its size, where that is known.
    """

    after: Position
    last: bool
    padding: bool = False
    passes: tuple[float, ...] = ()
    label: BatchLabel = field(default_factory=BatchLabel)
    planned: BatchResult | None = None
    result: BatchResult | None = None
    share: float = 0
    nbytes: float = math.inf


class RankPlan:
    """Walks the plan from a position on, ahead of what the rank has been given.

    Args:
        planner: The opened pipeline.
        rank_spec: The rank.
        position: Where to begin.
        read: Makes a request's batches at once. Only a search for a stand-in calls it.
    """

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        position: Position,
        read: Callable[[ReadRequest], Iterable[BatchResult]],
    ) -> None:
        self._planner, self._rank_spec, self._read = planner, rank_spec, read
        self.position = position
        self._stand_in: tuple[int, BatchResult, BatchLabel] | None = None

    def advance(
        self, batches: int, least: int | None = None
    ) -> tuple[list[Delivery], ReadRequest | None]:
        """The next steps within one epoch, with their request. With none left, the epoch's end.

        Beyond the `least` steps, it stops before one whose shard is still being indexed.
        """
        planner, start = self._planner, self.position
        epoch, order = start.epoch, planner.order
        with planner.lock:
            planner.probe(epoch)  # Now, so that `state_dict` finds it without planning again.
            steps = self._rank_spec.deal(order, start, batches)
            if not len(steps.numbers):
                self.position = Position(epoch + 1)
                return [Delivery(start, last=True)], None
            if least is not None:
                if not (count := max(planner.ready(epoch, steps.numbers), least)):
                    return [], None
                if count < len(steps.numbers):
                    steps = self._rank_spec.deal(order, start, count)
            request = planner.request(epoch, steps.numbers)
            passes = order.passes(epoch, steps.dealt).tolist()
            labels = batch_labels(planner, epoch, steps.numbers)
        each = zip(steps.dealt.tolist(), steps.padding.tolist(), passes, labels, strict=True)
        deliveries = [
            Delivery(Position(epoch, step, dealt), False, padding, tuple(made), label)
            for step, (dealt, padding, made, label) in enumerate(each, start.step + 1)
        ]
        deliveries[-1] = replace(deliveries[-1], last=steps.final)
        self.position = Position(epoch + 1) if steps.final else deliveries[-1].after
        return deliveries, request

    def fill(self, step: Delivery, result: BatchResult) -> Delivery:
        """The step with its batch. Where that is empty, an early one keeps the ranks in step."""
        if result.fatal:
            raise result.fatal
        # A repeated batch's bad samples are counted where the plan has them.
        step = replace(step, planned=None if step.padding else result, result=result)
        if result.keys:
            return step
        policies = [self._planner.policies[leaf] for leaf, _ in result.errors]
        raises = not step.padding and any(policy.on_error == "raise" for policy in policies)
        if raises or self._rank_spec.tail == "uneven":
            return replace(step, result=None)
        epoch = step.after.epoch
        if self._stand_in is None or self._stand_in[0] != epoch:
            self._stand_in = epoch, *self._first_good(epoch)
        _, early, label = self._stand_in
        return replace(step, padding=True, label=label, result=copy.deepcopy(early))

    def _first_good(self, epoch: int) -> tuple[BatchResult, BatchLabel]:
        """The epoch's first batch that has a sample: the same whenever a run was resumed."""
        planner, start, latest = self._planner, 0, "that filter() dropped them"
        while start < _MOST_BATCHES_SEARCHED:
            with planner.lock:
                stop = min(start + min(start + 1, 16), planner.order.length(epoch, start + 16))
                if stop <= start:
                    break
                request = planner.request(epoch, np.arange(start, stop))
                labels = batch_labels(planner, epoch, np.arange(start, stop))
            for result, label in zip(self._read(request), labels, strict=False):
                if result.fatal:
                    raise result.fatal
                if result.keys:
                    return result, label
                latest = str(result.errors[-1][1]) if result.errors else latest
            start = stop
        raise WdsrayError(
            f"Every sample in the first {start:,} batches of epoch {epoch} was skipped, so there "
            f"is nothing to train on. The latest reason is {latest}"
        )
