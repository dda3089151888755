"""`where`, `split` and the filtering side of `join`: steps that leave samples out."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.arrow import to_numpy, to_python
from wdsray.errors import WdsrayError, examples, warn
from wdsray.plan.groups import Missing, complain, encode
from wdsray.plan.order import ENDLESS, UNMIXED, Facts, MixSource, Order, Step, everything
from wdsray.plan.picks import Floats, Ints, Mask, Picks


class Subset(Step):
    """The samples that `keep` chooses, in the parent's order."""

    def __init__(self, parent: Order, keep: Callable[[Facts, Ints], Mask]) -> None:
        super().__init__(parent, same_length=parent.traits.same_samples)
        if not parent.mixed:
            self.sources = (MixSource(UNMIXED, self.leaves, self),)
        self._keep = keep
        self._choice = lru_cache(2)(self._choose)

    def _choose(self, epoch: int) -> Ints:
        ids = everything(self.parent, epoch).ids
        return np.flatnonzero(self._keep(self.facts, ids)) if len(ids) else ids

    def kept(self, epoch: int) -> Ints:
        """The parent's positions that stay."""
        return self._choice(epoch if self.traits.varies else 0)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return len(self.kept(epoch))

    def at(self, epoch: int, positions: Ints) -> Picks:
        return self.parent.at(epoch, self.kept(epoch)[positions])

    def passes(self, epoch: int, counts: Ints) -> Floats:
        kept = self.kept(epoch)
        if not self.mixed:
            return (epoch + counts / max(len(kept), 1))[:, None]
        return self.parent.passes(epoch, np.append(0, kept + 1)[counts])


@dataclass(frozen=True)
class Matches:
    """Keeps samples whose value is among `test`, or is chosen by that function."""

    column: str
    test: Collection[Any] | Callable[[np.ndarray], Any]

    def __call__(self, facts: Facts, ids: Ints) -> Mask:
        values = facts.values(self.column, ids)
        readable = ~facts.unreadable(self.column, ids)
        if callable(self.test):
            mask = np.zeros(len(ids), bool)
            if not pa.types.is_null(values.type):  # As in a source of a mix that lacks the column.
                mask[readable] = self._call(self.test, to_numpy(values.filter(readable)))
            return mask
        codes, dictionary = encode(values)
        distinct = [*to_python(dictionary), None]  # Code -1 finds the None.
        hits = [not isinstance(v, list | dict) and v in self.test for v in distinct]
        mask = np.array(hits)[codes] & readable
        if not mask.any() and self.column != "__source__":
            warn(
                f"where({self.column!r}, {examples(self.test)}) keeps no sample; the column holds "
                f"{examples(distinct[:-1])}"
            )
        return mask

    def _call(self, test: Callable[[np.ndarray], Any], values: np.ndarray) -> Mask:
        advice = (
            f"where({self.column!r}, test): the function gets the whole column as one NumPy array "
            f"and must return {len(values):,} booleans, as `lambda x: x > 3` does"
        )
        try:
            mask = np.asarray(test(values))
        except Exception as error:
            error.add_note(advice)
            raise
        if mask.shape != values.shape or (mask.dtype != bool and mask.size):
            raise WdsrayError(f"{advice}, but it returned {mask.dtype} of shape {mask.shape}")
        return mask


@dataclass(frozen=True)
class Share:
    """Keeps samples whose value hashes into [low, high). Adding samples moves none."""

    name: str
    columns: tuple[str, ...]
    low: float
    high: float
    seed: int
    depth: int

    def __call__(self, facts: Facts, ids: Ints) -> Mask:
        bits, readable = np.zeros(len(ids), np.uint64), np.ones(len(ids), bool)
        for number, column in enumerate(self.columns):
            codes, dictionary = encode(facts.values(column, ids))
            readable &= ~facts.unreadable(column, ids)
            if (absent := (codes < 0) & readable).any():
                fix = "give them a value, or leave them out with where() before split()"
                raise complain(facts, ids, absent, f"have no {column!r} to split by", fix)
            hashes = [self._hash(number, value) for value in to_python(dictionary)]
            bits ^= np.array([*hashes, 0], np.uint64)[codes]
        fraction = (bits >> np.uint64(11)) / (1 << 53)
        mask = (self.low <= fraction) & (fraction < self.high) & readable
        if not mask.any() and self.low < self.high:
            warn(
                f"split: part {self.name!r} is empty, as none of the {len(np.unique(bits)):,} "
                "groups hashed into it. Try another seed, or choose its groups with where()"
            )
        return mask

    def _hash(self, number: int, value: object) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # One fraction in a new shard makes the whole column float.
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        salted = f"{'>' * self.depth}{self.seed}:{number}:{text}".encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(salted, digest_size=8).digest())


@dataclass(frozen=True)
class HasRow:
    """Deals with samples that have no row in a joined table. `column` is null for those."""

    table: str
    column: str
    keys: str
    missing: Missing

    def __call__(self, facts: Facts, ids: Ints) -> Mask:
        found = facts.values(self.column, ids).is_valid().to_numpy(zero_copy_only=False)
        if not found.all() and (self.missing == "error" or not found.any()):
            fix = (
                f"the table's keys look like {self.keys}. If they are right, pass missing='drop' "
                "to leave such samples out, or missing='keep' to give them None"
            )
            problem = complain(facts, ids, ~found, f"have no row in {self.table}", fix)
            if self.missing == "error":
                raise problem
            warn(str(problem))
        return found | (self.missing == "keep")
