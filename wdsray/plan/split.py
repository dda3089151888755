"""`split`: parts chosen by a stable hash, so that adding samples moves none."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from wdsray.common.arrays import Floats, Ints, Mask, by_label
from wdsray.common.arrow import to_python
from wdsray.errors import warn
from wdsray.plan.groups import complain, encode
from wdsray.plan.order import Metadata, Order
from wdsray.plan.selection import ROW_BITS
from wdsray.plan.step import FilterStep, PlanStep, Record, call
from wdsray.plan.subset import Subset


@dataclass(frozen=True)
class SplitStep(FilterStep):
    """Keeps the samples whose `columns` hash into [low, high).

    Attributes:
        name: The part's, for messages.
        depth: The number of splits before it. A part that is split again needs another hash, since
            it holds only one range of the first. Where the sources of a mix differ in this, there
            is a number for each read.
        depths_in_mix: Those numbers, also when the step has been put into one of the sources.
    """

    columns: tuple[str, ...]
    low: float
    high: float
    seed: int
    name: str = field(compare=False)
    depth: int | tuple[int, ...] = field(compare=False)
    depths_in_mix: tuple[int, ...] = field(default=(), compare=False)

    method = "split"

    @property
    def text(self) -> str:
        bounds = round(self.low, 9), round(self.high, 9)
        return call("split", *bounds, by=self.columns, seed=self.seed)

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def record(self) -> Record:
        # Shares of 9 and 1 are the same step as shares of 0.9 and 0.1.
        return super().record() | {"low": round(self.low, 9), "high": round(self.high, 9)}

    def within(self, reads: slice) -> SplitStep:
        if isinstance(self.depth, int):
            return self
        depths = self.depth[reads]
        return replace(self, depth=depths if len(set(depths)) > 1 else depths[0])

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return Subset(parent, partial(self._keep, parent.leaves))

    def _keep(self, leaves: range, metadata: Metadata, ids: Ints) -> Mask:
        depths = np.broadcast_to(self.depth, len(leaves))[(ids >> ROW_BITS) - leaves.start]
        fraction = np.empty(len(ids))
        for depth, places in by_label(depths):
            fraction[places] = self._fractions(metadata, ids[places], depth)
        mask = (self.low <= fraction) & (fraction < self.high)
        if not mask.any() and self.low < self.high:
            warn(
                f"split: part {self.name!r} is empty, as none of the {len(np.unique(fraction)):,} "
                "groups hashed into it. Try another seed, or choose its groups with where()"
            )
        return mask

    def _fractions(self, metadata: Metadata, ids: Ints, depth: int) -> Floats:
        """Each sample's hash, from 0 up to 1. A bad sample has NaN, and so is in no part."""
        bits, readable = np.zeros(len(ids), np.uint64), np.ones(len(ids), bool)
        for number, column in enumerate(self.columns):
            codes, dictionary = encode(metadata.values(column, ids))
            readable &= ~metadata.unreadable(column, ids)
            if (absent := (codes < 0) & readable).any():
                fix = "give them a value, or leave them out with where() before split()"
                raise complain(metadata, ids, absent, f"have no {column!r} to split by", fix)
            hashes = [self._hash(depth, number, value) for value in to_python(dictionary)]
            bits ^= np.array([*hashes, 0], np.uint64)[codes]
        return np.where(readable, (bits >> np.uint64(11)) / (1 << 53), np.nan)

    def _hash(self, depth: int, number: int, value: object) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # One fraction in a new shard makes the whole column float.
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        salted = f"{'>' * depth}{self.seed}:{number}:{text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(salted, digest_size=8).digest())


def refuse_torn_groups(order: Order, keys: Sequence[str]) -> None:
    """Raise if sources that hash differently put a group that they share into two parts.

    A split by one of `keys` shares only samples of the same shard, since keys recur elsewhere.
    """
    uses = defaultdict[tuple[SplitStep, tuple[int, ...]], list[Subset]](list)
    pending = [order]
    while pending:
        pending += (one := pending.pop()).inputs
        step = one.step
        if isinstance(one, Subset) and isinstance(step, SplitStep):
            uses[step, step.depths_in_mix].append(one)
    for (step, depths), subsets in uses.items():
        if len(set(depths)) < 2:
            continue
        ids = np.concatenate([subset.parent.whole(0).ids for subset in subsets])
        kept = np.isin(ids, np.concatenate([subset.whole(0).ids for subset in subsets]))
        columns = (*step.columns, "__url__") if step.columns[0] in keys else step.columns
        groups = replace(step, columns=columns)._fractions(order.metadata, ids, 0)
        if (torn := kept & np.isin(groups, groups[~kept])).any():
            problem = (
                f"would be in part {step.name!r} while another source of the mix has their group "
                "in another part, because the sources have not been split equally often"
            )
            fix = "choose the sources' samples with where() in place of the earlier split()"
            raise complain(order.metadata, ids, torn, problem, fix)
