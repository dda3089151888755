"""`batch_by`: each batch is one group, a piece of one, or pieces of a few."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wdsray.common.arrays import Ints, ranges
from wdsray.common.arrow import to_python
from wdsray.errors import examples
from wdsray.plan import pieces as cutting
from wdsray.plan.carry import Carry, GroupCarry
from wdsray.plan.groups import Missing, encode, group_codes, group_hashes, group_names, members
from wdsray.plan.order import Order
from wdsray.plan.pieces import Groups, Pieces
from wdsray.plan.regroup import Partition, Pool, Regroup
from wdsray.plan.shuffle import renewed
from wdsray.plan.step import BatchStep, PlanStep, call


@dataclass(frozen=True)
class BatchByStep(BatchStep):
    grouping: Grouping

    @property
    def text(self) -> str:
        options = asdict(self.grouping)
        return call("batch_by", *options.pop("columns"), **options)

    @property
    def reads(self) -> tuple[str, ...]:
        quota = self.grouping.quota
        return (*self.grouping.columns, *([quota.column] if quota else []))

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchBy(parent, self.grouping)


@dataclass(frozen=True)
class Quota:
    """Every piece has `counts[i]` samples whose `column` is `values[i]`."""

    column: str
    values: tuple[Any, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Grouping:
    """The arguments of `batch_by`."""

    columns: tuple[str, ...]
    size: int | None
    drop_last: bool
    missing: Missing
    quota: Quota | None = None
    groups: int | None = None
    even: bool = False
    together: bool = False


class BatchBy(Regroup):
    """Groups keep their members' order. Batches are shuffled if the samples were."""

    def __init__(self, parent: Order, grouping: Grouping, *, may_shuffle: bool = True) -> None:
        if parent.traits.window or parent.traits.endless:
            _refuse_whole(grouping, "a window" if parent.traits.window else "an endless stream")
        same_length = parent.traits.same_samples and not grouping.groups
        super().__init__(parent, same_length=same_length, varies=parent.traits.varies)
        self._grouping, self._shuffles = grouping, may_shuffle and parent.traits.varies

    def reshuffled(self) -> Order | None:
        if not self._grouping.together:
            return None
        return BatchBy(renewed(self.parent), self._grouping, may_shuffle=False)

    def carry(self) -> Carry:
        hashes = partial(group_hashes, self.metadata, self._grouping.columns)
        return GroupCarry(hashes, self._grouping.size or 1)

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        grouping, ids = self._grouping, pool.samples.ids
        groups = Groups(
            *members(group_codes(self.metadata, grouping.columns, ids, grouping.missing))
        )
        leftovers = groups.places[:0]
        if grouping.size and not grouping.quota and (grouping.drop_last or not pool.last):
            spare = groups.sizes % grouping.size
            groups = replace(groups, sizes=groups.sizes - spare)
            if not pool.last:
                leftovers = groups.places[ranges(groups.starts + groups.sizes, spare)]
        pieces = self._pieces(groups, ids)
        pieces = pieces.take(self._order(pieces, rng if self._shuffles else None))
        if grouping.groups:
            return self._side_by_side(pieces, grouping.groups, pool, leftovers)
        marks = {} if pieces.reused is None else {"reused": pieces.reused}
        return Partition(pieces.places, pieces.starts, pieces.sizes, np.sort(leftovers), marks)

    def _pieces(self, groups: Groups, ids: Ints) -> Pieces:
        size, quota, even = self._grouping.size, self._grouping.quota, self._grouping.even
        if size is None:
            return cutting.whole(groups)
        if quota:
            kinds, full = self._by_kind(groups, quota, ids), self._grouping.drop_last
            return cutting.with_quotas(kinds, list(quota.counts), size, even=even, full=full)
        if self._grouping.groups and not even:
            return cutting.topped_up(groups, size)
        return cutting.of_size(groups, size, even=even)

    def _order(self, pieces: Pieces, rng: np.random.RandomState | None) -> Ints:
        if self._grouping.together:
            count = int(pieces.owners.max(initial=0)) + 1
            turns = np.arange(count) if rng is None else rng.permutation(count)
            return np.argsort(turns[pieces.owners], kind="stable")
        if self._grouping.groups:
            return cutting.spread_out(pieces, rng)
        if rng is None:
            return np.argsort(pieces.places[pieces.starts], kind="stable")
        return rng.permutation(len(pieces.sizes))

    def _side_by_side(self, pieces: Pieces, width: int, pool: Pool, leftovers: Ints) -> Partition:
        batches = cutting.side_by_side(pieces.owners, width)
        pieces = pieces.take(np.argsort(batches, kind="stable"))
        slots = ranges(pieces.starts, pieces.sizes)
        counts = np.bincount(batches)
        bounds = np.append(0, np.cumsum(pieces.sizes))[np.append(0, np.cumsum(counts))]
        full, given = int((counts == width).sum()), len(counts)
        if not pool.last:
            # Short batches wait, up to a window's worth: one group may outweigh all the others.
            most = max(len(pool.samples.ids) - pool.carried, width * (self._grouping.size or 0))
            given = max(full, int(np.searchsorted(bounds, bounds[-1] - most)))
            leftovers = np.append(leftovers, pieces.places[slots[bounds[given] :]])
        bounds = bounds[: (full if self._grouping.drop_last else given) + 1]
        marks = {} if pieces.reused is None else {"reused": pieces.reused[slots]}
        places = pieces.places[slots]
        return Partition(places, bounds[:-1], np.diff(bounds), np.sort(leftovers), marks)

    def _by_kind(self, groups: Groups, quota: Quota, ids: Ints) -> Groups:
        """Each group's ordinary samples, then those of each quota. Groups lacking one go."""
        codes, dictionary = encode(self.metadata.values(quota.column, ids))
        held, width = to_python(dictionary), len(quota.values) + 1
        known = [quota.values.index(value) + 1 if value in quota.values else 0 for value in held]
        places = groups.places[ranges(groups.starts, groups.sizes)]
        owners = np.repeat(np.arange(len(groups.sizes)), groups.sizes)
        readable = ~self.metadata.unreadable(quota.column, ids[places])
        places, owners = places[readable], owners[readable]
        kinds = owners * width + np.array([*known, 0])[codes[places]]
        sizes = np.bincount(kinds, minlength=len(groups.sizes) * width).reshape(-1, width)
        starts = np.cumsum(sizes).reshape(-1, width) - sizes
        places = places[np.argsort(kinds, kind="stable")]
        complete = sizes[:, 1:].all(axis=1)
        for group in np.flatnonzero(~complete & sizes.any(axis=1)).tolist():
            own = ids[places[starts[group, 0] :][: sizes[group].sum()]]
            [name] = group_names(self.metadata, self._grouping.columns, own[:1])
            value = quota.values[sizes[group, 1:].argmin()]
            problem = f"its group {name!r} has no sample with {value!r} to fill the quota"
            fix = (
                f"the column holds {examples(held, 10)}. If {value!r} is spelled right, leave the "
                "group out with where(), or pass on_error='warn' to read()"
            )
            self.metadata.reject(own, quota.column, problem, fix)
        return Groups(places, starts[complete].ravel(), sizes[complete].ravel())


def _refuse_whole(grouping: Grouping, step: str) -> None:
    """Refuse the options that need a whole group, after a step that shows a part at a time."""
    needs = {
        "without a size": grouping.size is None,
        "with quota=": grouping.quota,
        "with even=True": grouping.even,
        "with together=True": grouping.together,
    }
    if option := next((text for text, used in needs.items() if used), None):
        raise ValueError(
            f"batch_by() {option} needs all of a group at once, but {step} shows only a part of "
            f"it: {'drop that option' if grouping.size else 'pass size='}, or drop that step "
            "(repeat() and with_epoch() work on the batches)"
        )
