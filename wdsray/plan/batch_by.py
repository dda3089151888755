"""`batch_by`: each batch is one group, a piece of one, or pieces of a few."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from wdsray.common.arrays import Ints, Mask, ranges
from wdsray.common.arrow import to_python
from wdsray.errors import examples
from wdsray.plan import pieces as cutting
from wdsray.plan.carry import Carry, GroupCarry
from wdsray.plan.group_windows import GroupWindows
from wdsray.plan.groups import Missing, encode, group_codes, group_hashes, group_names, members
from wdsray.plan.order import Order, Unchanged
from wdsray.plan.pieces import Groups, Pieces
from wdsray.plan.regroup import Partition, Pool, Regroup
from wdsray.plan.selection import Selection, concat
from wdsray.plan.shuffle import renewed
from wdsray.plan.step import BatchStep, PlanStep, arguments_of, call


@dataclass(frozen=True)
class BatchByStep(BatchStep):
    """`quota` pairs values of `quota_column` with how many such samples every piece has."""

    columns: tuple[str, ...]
    size: int | None = None
    drop_last: bool = False
    missing: Missing = "error"
    quota_column: str = ""
    quota: tuple[tuple[Any, int], ...] = ()
    groups: int | None = None
    even: bool = False
    together: bool = False

    method = "batch_by"

    @property
    def text(self) -> str:
        options = arguments_of(self.record())
        if self.quota:
            options["quota"] = options.pop("quota_column"), dict(self.quota)
        return call("batch_by", *options.pop("columns"), **options)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.columns, self.quota_column) if self.quota else self.columns

    @property
    def needs_whole_groups(self) -> str | None:
        """The option, if any, that needs all of a group at once."""
        needs = {
            "without a size": self.size is None,
            "with quota=": self.quota,
            "with even=True": self.even,
            "with together=True": self.together,
        }
        return next((text for text, used in needs.items() if used), None)

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchBy(parent, self)

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        return ContinuedQuotas(parent, self) if self.quota else BatchBy(parent, self)


class BatchBy(Regroup):
    """Groups keep their members' order. Batches are shuffled if the samples were.

    After a window, plain pieces are cut from one window at a time. The options that need whole
    groups are cut from the whole pass, and their pieces are then put in windows.
    """

    def __init__(self, parent: Order, step: BatchByStep, *, may_shuffle: bool = True) -> None:
        traits, option = parent.traits, step.needs_whole_groups
        if option and traits.endless:
            raise ValueError(
                f"batch_by() {option} needs all of a group at once, but an endless stream shows "
                f"only a part of it: {'drop that option' if step.size else 'pass size='}, or drop "
                "that step (repeat() and with_epoch() work on the batches)"
            )
        self._windows = None
        if option and traits.window:
            self._windows = GroupWindows(traits.window, traits.run)
            parent = Unchanged(parent, window=None)
        same_length = traits.same_samples and not step.groups
        super().__init__(parent, same_length=same_length, varies=traits.varies)
        self._step, self._shuffles = step, may_shuffle and traits.varies

    def reshuffled(self) -> Order | None:
        if not self._step.together:
            return None
        order = type(self)(renewed(self.parent), self._step, may_shuffle=False)
        order.step = self._step
        return order

    def carry(self) -> Carry:
        hashes = partial(group_hashes, self.metadata, self._step.columns)
        return GroupCarry(hashes, self._step.size or 1)

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        codes = group_codes(self.metadata, self._step.columns, pool.samples.ids, self._step.missing)
        return self.cut_groups(codes, pool, rng)

    def cut_groups(self, codes: Ints, pool: Pool, rng: np.random.RandomState) -> Partition:
        """Cut a pool whose samples are in the groups `codes`, or in none where that is -1."""
        step, samples = self._step, pool.samples
        groups = Groups(*members(codes))
        if self._windows:
            groups = self._windows.shuffled(groups, rng)
        leftovers = groups.places[:0]
        if step.size and not step.quota and (step.drop_last or not pool.last):
            spare = groups.sizes % step.size
            groups = replace(groups, sizes=groups.sizes - spare)
            if not pool.last:
                leftovers = groups.places[ranges(groups.starts + groups.sizes, spare)]
        pieces = self._pieces(groups, samples)
        order = self._order(pieces, rng if self._shuffles else None)
        if self._windows and len(order):
            in_a_row = step.together or step.size is None
            pieces = self._windows.arranged(pieces, order, samples, in_a_row=in_a_row)
        else:
            pieces = pieces.take(order)
        if step.groups:
            return self._side_by_side(pieces, step.groups, pool, leftovers)
        return _partition(pieces, np.sort(leftovers))

    def _pieces(self, groups: Groups, samples: Selection) -> Pieces:
        step = self._step
        if step.size is None:
            return cutting.whole(groups)
        if step.quota:
            return self._with_quotas(groups, samples, step.size)
        if step.groups and not step.even:
            return cutting.topped_up(groups, step.size)
        return cutting.of_size(groups, step.size, even=step.even)

    def _order(self, pieces: Pieces, rng: np.random.RandomState | None) -> Ints:
        if self._step.together:
            count = int(pieces.owners.max(initial=0)) + 1
            turns = np.arange(count) if rng is None else rng.permutation(count)
            return np.argsort(turns[pieces.owners], kind="stable")
        if self._step.groups:
            return cutting.spread_out(pieces, rng)
        if rng is None:
            return np.argsort(pieces.places[pieces.starts], kind="stable")
        return rng.permutation(len(pieces.sizes))

    def _side_by_side(self, pieces: Pieces, width: int, pool: Pool, leftovers: Ints) -> Partition:
        batches = cutting.side_by_side(pieces.owners, width)
        pieces = pieces.take(np.argsort(batches, kind="stable")).compact()
        counts = np.bincount(batches)
        bounds = np.append(0, np.cumsum(pieces.sizes))[np.append(0, np.cumsum(counts))]
        full, given = int((counts == width).sum()), len(counts)
        if not pool.last:
            # Short batches wait, up to a window's worth: one group may outweigh all the others.
            most = max(len(pool.samples.ids) - pool.carried, width * (self._step.size or 0))
            given = max(full, int(np.searchsorted(bounds, bounds[-1] - most)))
            leftovers = np.append(leftovers, pieces.places[bounds[given] :])
        bounds = bounds[: (full if self._step.drop_last else given) + 1]
        partition = _partition(pieces, np.sort(leftovers))
        return replace(partition, starts=bounds[:-1], sizes=np.diff(bounds))

    def _with_quotas(self, groups: Groups, samples: Selection, size: int) -> Pieces:
        """Samples that arrive marked as reused fill quotas only where the others are too few."""
        step, reused = self._step, samples.mark("reused")
        kinds, due = self._by_kind(groups, samples.ids, reused > 0)
        quotas = [count for _, count in step.quota]
        pieces = cutting.with_quotas(kinds, due, quotas, size, even=step.even, full=step.drop_last)
        assert pieces.reused is not None
        return replace(pieces, reused=pieces.reused | reused[pieces.places])

    def _kinds(self, ids: Ints) -> tuple[Ints, list[Any]]:
        """For each sample, the number of its quota from 1 up, or 0; and the column's values."""
        codes, dictionary = encode(self.metadata.values(self._step.quota_column, ids))
        wanted, found = [value for value, _ in self._step.quota], to_python(dictionary)
        kinds = [wanted.index(value) + 1 if value in wanted else 0 for value in found]
        return np.array([*kinds, 0])[codes], found

    def _by_kind(self, groups: Groups, ids: Ints, reused: Mask) -> tuple[Groups, Ints]:
        """Each group's ordinary samples, then those of each quota; and how many of each must come.

        Groups that lack the samples for a quota are reported and left out.
        """
        step, width = self._step, len(self._step.quota) + 1
        kinds, found = self._kinds(ids)
        places = groups.places[ranges(groups.starts, groups.sizes)]
        owners = np.repeat(np.arange(len(groups.sizes)), groups.sizes)
        readable = ~self.metadata.unreadable(step.quota_column, ids[places])
        places, owners = places[readable], owners[readable]
        kinds, count = owners * width + kinds[places], len(groups.sizes) * width
        sizes = np.bincount(kinds, minlength=count).reshape(-1, width)
        due = sizes - np.bincount(kinds[reused[places]], minlength=count).reshape(-1, width)
        starts = np.cumsum(sizes).reshape(-1, width) - sizes
        places = places[np.argsort(2 * kinds + reused[places], kind="stable")]
        complete = sizes[:, 1:].all(axis=1)
        for group in np.flatnonzero(~complete & due.any(axis=1)).tolist():
            own = ids[places[starts[group, 0] :][: sizes[group].sum()]]
            [name] = group_names(self.metadata, step.columns, own[:1])
            value, _ = step.quota[sizes[group, 1:].argmin()]
            problem = f"its group {name!r} has no sample with {value!r} to fill the quota"
            fix = (
                f"the column holds {examples(found, 10)}. If {value!r} is spelled right, leave the "
                "group out with where(), or pass on_error='warn' to read()"
            )
            self.metadata.reject(own, step.quota_column, problem, fix)
        return Groups(places, starts[complete].ravel(), sizes[complete].ravel()), due[complete]


class ContinuedQuotas(BatchBy):
    """Fills the quotas in the rest of a pass, whose groups may have used up their quota samples.

    Those that have been delivered are taken from the next pass, and are marked as reused.
    """

    def fresh(self, epoch: int, window: int) -> Selection:
        own = super().fresh(epoch, window)
        if epoch or not len(own.ids):
            return own
        others = self.parent.whole(1).ids
        others = others[np.sort(np.unique(others, return_index=True)[1])]
        others = others[~np.isin(others, own.ids)]
        spare = others[self._kinds(others)[0] > 0] if len(others) else others
        return concat([own, Selection(spare, marks={"reused": np.ones_like(spare)})])


def _partition(pieces: Pieces, leftovers: Ints) -> Partition:
    """A batch for each piece."""
    marks = {} if pieces.reused is None else {"reused": pieces.reused}
    return Partition(
        pieces.places, pieces.starts, pieces.sizes, leftovers, marks, neighbours=pieces.neighbours
    )
