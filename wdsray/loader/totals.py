"""Sums over all ranks' batches of a step. They come from the plan, and only when asked for.

The caller's thread waits for the planner's lock, which the prefetching thread also takes. So while
steps are asked for one after another, each look at the plan covers more of them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from wdsray.columns.indexed import ShardSource
from wdsray.common import arrow
from wdsray.common.arrays import Floats, Ints, Mask
from wdsray.errors import WdsrayError, examples
from wdsray.pipeline.planner import Planner
from wdsray.plan.groups import complain
from wdsray.plan.order import Metadata, Order
from wdsray.plan.ranks import Position, RankSpec
from wdsray.plan.selection import Selection
from wdsray.workers import processes

_MOST_SAMPLES = 1 << 16  # About the most in one look at the plan.


@dataclass(frozen=True)
class Step:
    """The step that all ranks take from a position. It stays the same when the loader moves on."""

    order: Order
    rank_spec: RankSpec
    position: Position


@dataclass(frozen=True)
class _Amounts:
    """What each of some samples adds to a sum, and which of them lack a value."""

    values: Floats
    lacking: Mask
    integers: bool


@dataclass(frozen=True)
class _Stretch:
    """Consecutive steps. `bounds` has where each one's samples start, and where the last end."""

    first: Step
    samples: Selection
    bounds: Ints
    columns: dict[str, _Amounts] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def place_of(self, step: Step) -> int:
        """How many steps it comes after the first. Negative if it does not follow from that."""
        first, batches = self.first, step.position.batch - self.first.position.batch
        place, rest = divmod(batches, step.rank_spec.world_size)
        same_plan = step.order is first.order and step.rank_spec == first.rank_spec
        follows = same_plan and step.position.epoch == first.position.epoch and not rest
        return place if follows else -1


class Totals:
    """Serves the steps of one loader. With `local`, columns are extracted in this process."""

    def __init__(self, planner: Planner, local: bool) -> None:
        self._planner, self._local = planner, local
        self._stretch: _Stretch | None = None
        self._metadata: dict[str, Metadata] = {}

    def samples(self, step: Step) -> int:
        _, own = self._find(step)
        return own.stop - own.start

    def sum(self, step: Step, column: str) -> int | float:
        if column not in self._metadata:
            self._metadata[column] = self._metadata_with(column)
        metadata, (stretch, own) = self._metadata[column], self._find(step)
        if column not in stretch.columns:
            with processes.no_fork, self._planner.lock:  # In the prefetching thread's order.
                stretch.columns[column] = _amounts(metadata, column, stretch.samples)
        amounts = stretch.columns[column]
        if (lacking := amounts.lacking[own]).any():
            problem = f"of this step have no {column!r} for total_of() to add up"
            fix = "fill the gaps, as with_column('filled', np.nan_to_num, columns=[...]) does"
            with processes.no_fork, self._planner.lock:
                raise complain(metadata, stretch.samples.ids[own], lacking, problem, fix)
        total = float(amounts.values[own].sum())
        return int(total) if amounts.integers and total.is_integer() else total

    def _find(self, step: Step) -> tuple[_Stretch, slice]:
        """A stretch that holds the step, and the step's samples among its own."""
        stretch, count = self._stretch, 1
        place = -1 if stretch is None else stretch.place_of(step)
        if stretch is None or not 0 <= place < len(stretch):
            if stretch is not None and place == len(stretch):
                count = max(min(2 * place, _MOST_SAMPLES * place // int(stretch.bounds[-1])), 1)
            self._stretch = stretch = self._look(step, count)
            place = 0
        return stretch, slice(*stretch.bounds[place : place + 2].tolist())

    def _look(self, first: Step, count: int) -> _Stretch:
        with processes.no_fork, self._planner.lock:
            numbers = first.rank_spec.deal_to_all(first.order, first.position, count)
            samples = first.order.at(first.position.epoch, numbers)
        assert samples.sizes is not None
        sizes = np.add.reduceat(samples.sizes, range(0, len(numbers), first.rank_spec.world_size))
        return _Stretch(first, samples, np.append(0, np.cumsum(sizes)))

    def _metadata_with(self, column: str) -> Metadata:
        """The loader's own, if it has the column. Otherwise the shards are opened again for it."""
        planner = self._planner
        reads = zip(planner.metadata.leaves, planner.pipeline.branches(), strict=True)
        if all(
            leaf.is_added(column) or any(column in step.reads for step in branch.steps)
            for leaf, branch in reads
        ):
            return planner.metadata
        again = Planner(planner.pipeline.each_leaf(_quietly), [column], local=self._local)
        if _numbering(again) != _numbering(planner):
            raise WdsrayError(
                f"total_of({column!r}): the shards have changed since the loader was made.\n"
                "Fix: make the loader again"
            )
        return again.metadata


def _quietly(leaf: ShardSource) -> ShardSource:
    """The loader has told of what is skipped, or will when it reads it."""
    raises = leaf.policy.on_error == "raise"
    return leaf if raises else replace(leaf, policy=replace(leaf.policy, on_error="skip"))


def _numbering(planner: Planner) -> list[tuple[list[str], list[int]]]:
    """What decides which sample an id means."""
    leaves = planner.metadata.leaves
    return [(leaf.catalog.summary.digests, leaf.shard_starts.tolist()) for leaf in leaves]


def _amounts(metadata: Metadata, column: str, samples: Selection) -> _Amounts:
    """A sample that packing has cut counts by the share of its items that are here."""
    values = arrow.decoded(metadata.values(column, samples.ids))
    values = values.cast(pa.int64()) if pa.types.is_boolean(values.type) else values
    if (numbers := arrow.to_floats(values)) is None:
        raise WdsrayError(
            f"total_of({column!r}) needs numbers, but the column holds "
            f"{examples(arrow.to_python(values.drop_null()[:6]))}"
        )
    unreadable = metadata.unreadable(column, samples.ids)
    numbers, lengths = np.where(unreadable, 0, numbers), samples.mark("length")
    items = samples.mark("stop") - samples.mark("start")
    cut = items < lengths
    numbers[cut] = numbers[cut] * items[cut] / lengths[cut]
    return _Amounts(numbers, np.isnan(numbers), pa.types.is_integer(values.type))
