"""`batch_with`: the user's own sampler, run whole and unchanged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wdsray.common.arrays import Floats, Ints
from wdsray.common.caching import cached_property
from wdsray.common.rng import derive
from wdsray.errors import WdsrayError, examples
from wdsray.plan.epochs import Restarted
from wdsray.plan.order import ENDLESS, Order, PassCounter
from wdsray.plan.sampler import Sampler
from wdsray.plan.selection import Selection
from wdsray.plan.step import BatchStep, PlanStep, Record


@dataclass(frozen=True)
class BatchWithStep(BatchStep):
    sampler: Sampler
    columns: tuple[str, ...] = ()
    seed: int = 0

    method = "batch_with"
    adapts_midway = False  # Only the sampler knows which samples make a pass.

    @property
    def reads(self) -> tuple[str, ...]:
        return self.columns

    def record(self) -> Record:
        keys = self.sampler.keys
        return super().record() | ({} if keys is None else {"keys": len(keys)})

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        return BatchWith(parent, self.sampler, self.columns, self.seed)

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        return ContinuedBatchWith(parent, self.sampler, self.columns, self.seed)


@dataclass(frozen=True)
class _Drawn:
    selection: Selection
    bounds: Ints
    counter: PassCounter


class BatchWith(Restarted):
    """Every rank runs a fresh copy of the sampler with the same seeds, so all get one plan."""

    def __init__(
        self, parent: Order, sampler: Sampler, columns: tuple[str, ...], seed: int
    ) -> None:
        traits = parent.traits
        if traits.endless or traits.window:
            raise ValueError(
                "batch_with() shows the sampler all samples at once, so it cannot follow window() "
                "or an endless step: drop that step (repeat() and with_epoch() work on the batches)"
            )
        if traits.varies and not sampler.is_factory and sampler.keys is None:
            raise ValueError(
                "batch_with(): an earlier step reorders the samples in each epoch, so the indexes "
                "of a ready-made sampler would name other samples each time. Drop that step and "
                "let the sampler shuffle, pass keys=, or pass a function that makes the sampler "
                "from the frame"
            )
        super().__init__(parent, batched=True, varies=True, same_samples=False, same_length=False)
        self.entropy = derive(parent.entropy, "sampler", seed)
        self._sampler, self._columns = sampler, columns
        self._epoch = lru_cache(2)(self._draw)
        self._lengths: dict[int, int] = {}  # Saving a state asks for one, and should run nothing.
        self._checked = False

    def _pass_number(self, epoch: int) -> int:
        """What the sampler's `set_epoch` is given."""
        return epoch

    def _draw(self, epoch: int) -> _Drawn:
        samples = self.parent.whole(epoch)
        frame = (
            self.metadata.frame(self._columns, samples.ids) if self._sampler.is_factory else None
        )
        run = partial(
            self._sampler.run, frame, len(samples.ids), self._pass_number(epoch), self.entropy
        )
        items, sizes = self.metadata.isolated(run)
        if not self._checked:
            again = self.metadata.isolated(run)
            if not items.equals(again[0]) or not np.array_equal(sizes, again[1]):
                raise WdsrayError(DISAGREEMENT.format("two runs with the same seeds differ"))
            self._checked = True
        if pa.types.is_integer(items.type):
            self._sampler.inform()
            selection = samples.take(items.to_numpy())
        else:
            selection = samples.take(self._rows(items, samples.ids))
        return _Drawn(
            selection, np.append(0, np.cumsum(sizes)), PassCounter(self, lambda: selection.ids)
        )

    def _rows(self, keys: pa.Array, ids: Ints) -> Ints:
        """Where the samples with these keys are among `ids`."""
        ids, places = np.unique(ids, return_index=True)  # A sample may come more than once.
        ours = self.metadata.values("__key__", ids).cast(keys.type)
        found = pc.index_in(keys, ours)
        if found.null_count:
            lacking = keys.filter(found.is_null()).unique()
            raise WdsrayError(
                f"batch_with(): the sampler names {len(lacking):,} keys that no sample has, such "
                f"as {examples(lacking[:6].to_pylist())}. The samples' keys look like "
                f"{examples(ours[:4].to_pylist(), 3)}.\nFix: spell them alike, and build the "
                "sampler only on samples that where(), split() and join() have kept"
            )
        rows = found.to_numpy()
        if (shared := np.bincount(pc.index_in(ours, ours).to_numpy())[rows] > 1).any():
            raise WdsrayError(
                f"batch_with(): several samples have the key {keys[shared.argmax()].as_py()!r}, so "
                "it names none.\nFix: leave the others out with where(), or pass a function that "
                "makes the sampler from the frame and yields its row numbers"
            )
        return places[rows]

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        if epoch not in self._lengths:
            self._lengths[epoch] = len(self._epoch(epoch).bounds) - 1
        return self._lengths[epoch]

    def at(self, epoch: int, positions: Ints) -> Selection:
        drawn = self._epoch(epoch)
        starts = drawn.bounds[positions]
        return drawn.selection.batches(starts, drawn.bounds[positions + 1] - starts)

    def passes_within(self, epoch: int, counts: Ints) -> Floats:
        drawn = self._epoch(epoch)
        return drawn.counter.after(drawn.bounds[counts])

    def consumed(self, epoch: int, count: int) -> tuple[int, Selection]:
        drawn, rest = super().consumed(epoch, count)
        return drawn, Selection(np.unique(rest.ids))  # A sampler may give a sample many times.


class ContinuedBatchWith(BatchWith):
    """Goes on counting from the passes that were made before the run changed."""

    @cached_property
    def _made_before(self) -> Floats:
        return self.parent.passes_at(0, 0)

    def _pass_number(self, epoch: int) -> int:
        return round(self._made_before.max()) + epoch

    def passes(self, epoch: int, counts: Ints) -> Floats:
        return self._made_before + super().passes(epoch, counts)


DISAGREEMENT = (
    "batch_with(): ranks would disagree on the batches, as {}. The sampler takes randomness from "
    "something that cannot be seeded, such as numpy.random.default_rng() without a seed, the "
    "clock, the rank or the order of a set.\nFix: use the global generators, or seed your own from "
    "the number given to set_epoch()"
)
