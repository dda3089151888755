"""`batch_packed`: rows of one length, filled with whole samples or with pieces of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import frexp, ldexp

import numpy as np

from wdsray.common.arrays import Floats, Ints, ranges
from wdsray.errors import WdsrayError, examples
from wdsray.plan.bin_packing import pack, rising
from wdsray.plan.look_ahead import LookAhead
from wdsray.plan.order import Order
from wdsray.plan.regroup import LEAVE_OUT, SIMILAR_BATCHES, Partition, Pool, Regroup, lengths_of
from wdsray.plan.selection import Selection
from wdsray.plan.shuffle import renewed
from wdsray.plan.step import BatchStep, PlanStep, call
from wdsray.plan.vector_packing import pack_within

# Whole samples are packed a stretch at a time, so that the order of a mix or a curriculum survives.
# A stretch has at least this many samples, and enough for this many batches.
_STRETCH, _STRETCH_BATCHES = 16_384, 128

# Rows below this fill may be packed again with later samples, up to this share of all rows.
_POOR_FILL, _MOST_WAITING = 0.99, 1 / 8

# With split=True, batches in a row should cost about the same. If a batch has enough rows, long and
# short samples are interleaved within blocks. If not, the lengths rise and fall slowly, in waves.
_BLOCK, _ENOUGH_ROWS, _WAVE_BATCHES = 233, 8, 128
_GOLDEN = (5**0.5 - 1) / 2

# With limits, a row's length and each limit are counted in about 2 to this power units.
_UNIT_BITS = 36


@dataclass(frozen=True)
class BatchPackedStep(BatchStep):
    """A batch is `rows` rows of `length` items, and `column` counts a sample's items.

    `limits` pairs other columns with the most that they may add up to in a row.
    """

    column: str
    length: int
    rows: int = 1
    split: bool = False
    limits: tuple[tuple[str, float], ...] = ()

    method = "batch_packed"

    @property
    def text(self) -> str:
        options = {"rows": self.rows, "split": self.split, "limits": dict(self.limits)}
        return call(self.method, self.column, self.length, **options)

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.column, *dict(self.limits))

    @property
    def splits_samples(self) -> bool:
        return self.split

    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        if self.split and self.limits:
            raise ValueError(
                "batch_packed(split=True) cannot keep limits=, since no column says which part of "
                "a cut sample holds what they count. Pack whole samples, or drop the limits"
            )
        return PackSplit(parent, self) if self.split else PackWhole(parent, self)


class _Pack(Regroup):
    """Gives every pool's samples a `length` mark: -1 for those that are reported and left out."""

    def __init__(
        self, parent: Order, step: BatchPackedStep, *, same_length: bool, varies: bool
    ) -> None:
        super().__init__(parent, same_length=same_length, varies=varies)
        self._step = step
        self._ahead = LookAhead(super().fresh, self.marks, parent.span)

    def fresh(self, epoch: int, window: int) -> Selection:
        return self._ahead.window(epoch, window)

    def marks(self, ids: Ints) -> dict[str, Ints]:
        """What `cut` needs to know of the samples."""
        return {"length": self._lengths(ids)}

    def _lengths(self, ids: Ints) -> Ints:
        column = self._step.column
        lengths = (
            lengths_of(self.metadata, column, ids, "batch_packed") if len(ids) else np.empty(0)
        )
        counts = np.where(np.isfinite(lengths), lengths, -1).astype(np.int64)
        if len(odd := lengths[(counts != lengths) & ~np.isnan(lengths)]):
            raise WdsrayError(
                f"batch_packed counts items, but {column!r} holds {examples(odd[:6].tolist())}. "
                "Name a column of whole numbers, such as 'wav.frames'"
            )
        return counts


class PackWhole(_Pack):
    """Each sample lies in one row. Attention costs about the same in `SIMILAR_BATCHES` batches."""

    def __init__(self, parent: Order, step: BatchPackedStep) -> None:
        super().__init__(parent, step, same_length=False, varies=True)
        self._limits = {f"limit {column}": (column, most) for column, most in step.limits}

    def marks(self, ids: Ints) -> dict[str, Ints]:
        """Also what each sample takes of each limit, in that limit's `_units`."""
        marks = super().marks(ids)
        for name, (column, most) in self._limits.items():
            amounts = self._amounts(column, most, ids) if len(ids) else np.empty(0)
            marks["length"][np.isnan(amounts)] = -1
            marks[name] = _units(np.nan_to_num(amounts), most)
        return marks

    def _amounts(self, column: str, most: float, ids: Ints) -> Floats:
        """A limited column's values; NaN for the samples that were reported and are left out."""
        amounts = lengths_of(self.metadata, column, ids, "batch_packed(limits=)", "amount")
        if (over := amounts > most).any():
            problem = f"it is over a whole row's limit of {most:,} by itself"
            fix = f"raise the limit to {amounts[over].max():,.10g}, {LEAVE_OUT}"
            self.metadata.reject(ids[over], column, problem, fix)
        return np.where(over, np.nan, amounts)

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        step, ids, lengths = self._step, pool.samples.ids, pool.samples.marks["length"]
        if (over := lengths > step.length).any():
            problem = f"it is longer than a whole row of {step.length:,}"
            fix = f"cut it with chunk(), raise the length, {LEAVE_OUT}"
            fix = fix if step.limits else f"pass split=True, {fix}"
            self.metadata.reject(ids[over], step.column, problem, fix)
        places = np.flatnonzero(usable := (lengths >= 0) & ~over)
        waiting, fresh = np.split(places, [np.searchsorted(places, pool.carried)])
        batches = lengths.sum(where=usable) // (step.length * step.rows)
        count = max(min(len(fresh) // _STRETCH, batches // _STRETCH_BATCHES), 1)

        given, slots, rows = [], [], 0
        for number, stretch in enumerate(np.array_split(fresh, count), 1):
            samples, last = np.append(waiting, stretch), pool.last and number == count
            amounts = [pool.samples.marks[name][samples] for name in self._limits]
            own = self._slots(np.maximum(lengths[samples], 1), amounts, len(waiting), last, rng)
            order = rising(own + 1, len(own))[np.count_nonzero(own < 0) :]
            given.append(samples[order])
            slots.append(rows + own[order])
            waiting, rows = samples[own < 0], rows + own.max(initial=-1) + 1
        places = np.concatenate(given)
        kept = {name: pool.samples.marks[name][waiting] for name in ("length", *self._limits)}
        sizes = lengths[places]
        marks = {"start": np.zeros_like(places), "stop": sizes, "length": sizes}
        return _partition(places, np.concatenate(slots), step, waiting, marks, kept)

    def _slots(
        self,
        lengths: Ints,
        amounts: list[Ints],
        waited: int,
        last: bool,
        rng: np.random.RandomState,
    ) -> Ints:
        """Each sample's row, counted through the batches; or -1 if it waits for the next ones."""
        length, width = self._step.length, self._step.rows
        unit = SIMILAR_BATCHES * width
        if lengths.sum() < (1 if last else unit * length):
            return np.full_like(lengths, -1)
        rows, fill = self._rows(lengths, amounts, rng)
        count = len(fill)
        if not last:
            poor = min(int((fill < _POOR_FILL).sum()), int(count * _MOST_WAITING))
            count = max((count - poor) // unit, 1) * unit
            fill[rows[:waited]] += 1  # These go first, so that no sample waits for ever.
        chosen = np.argsort(-fill, kind="stable")[:count]
        full, rest = np.split(chosen, [count - count % width])
        costs = np.bincount(rows, np.square(lengths, dtype=float)).astype(float)
        slots = np.full(len(fill), -1)
        slots[np.append(full[_balanced(costs[full], width, rng)], rest)] = np.arange(count)
        return slots[rows]

    def _rows(
        self, lengths: Ints, amounts: list[Ints], rng: np.random.RandomState
    ) -> tuple[Ints, Floats]:
        """Each sample's row, and how full each row is: of items, or of a limit if that is more."""
        length = self._step.length
        if not amounts:
            rows = pack(lengths, length, rng)
            return rows, np.bincount(rows, lengths) / length
        sizes = np.stack([_units(lengths.astype(float), length), *amounts])
        limits = [length, *dict(self._step.limits).values()]
        capacities = np.concatenate([_units(np.array([most], float), most) for most in limits])
        rows = pack_within(sizes, capacities, rng)
        used = np.stack([np.bincount(rows, own) for own in sizes])
        return rows, (used / capacities[:, None]).max(axis=0)


class PackSplit(_Pack):
    """Samples are laid end to end and cut into rows, so only a batch's last one can be partial.

    A sample that arrives with a `start` mark begins at that item.
    """

    def __init__(self, parent: Order, step: BatchPackedStep, *, may_reorder: bool = True) -> None:
        traits = parent.traits
        super().__init__(parent, step, same_length=traits.same_samples, varies=traits.varies)
        self._reorders = may_reorder and traits.varies

    def reshuffled(self) -> Order:
        return PackSplit(renewed(self.parent), self._step, may_reorder=False)

    def cut(self, pool: Pool, rng: np.random.RandomState) -> Partition:
        length, width = self._step.length, self._step.rows
        lengths = pool.samples.marks["length"]
        if not len(places := np.flatnonzero(lengths >= 0)):
            return Partition(places, places, places, places)
        if self._reorders:
            fresh = places[np.searchsorted(places, pool.carried) :]
            if width >= _ENOUGH_ROWS:
                fresh[:] = fresh[_interleaved(lengths[fresh], rng)]
            else:
                fresh[:] = fresh[_in_waves(lengths[fresh], _WAVE_BATCHES * width * length, rng)]
        lengths, begun = lengths[places], pool.samples.mark("start")[places]
        ends = np.cumsum(lengths - begun)
        origins = ends - lengths  # Where each sample's item 0 lies, or would.
        last_rows = np.maximum(ends - 1, 0) // length
        first_rows = np.minimum((origins + begun) // length, last_rows)  # It may be empty.
        counts = last_rows - first_rows + 1
        owners, slots = np.repeat(np.arange(len(places)), counts), ranges(first_rows, counts)
        edges = slots * length - origins[owners]
        starts = np.maximum(edges, begun[owners])

        # The last batch waits for the next window, which may fill it.
        given = len(slots) if pool.last else np.searchsorted(slots, slots[-1] // width * width)
        waiting = given + np.unique(owners[given:], return_index=True)[1]
        marks = {"start": starts[:given], "length": lengths[owners[:given]]}
        marks["stop"] = np.minimum(edges[:given] + length, marks["length"])
        kept = {"start": starts[waiting], "length": lengths[owners[waiting]]}
        places = places[owners]
        return _partition(places[:given], slots[:given], self._step, places[waiting], marks, kept)


def _units(amounts: Floats, most: float) -> Ints:
    """Amounts up to `most` as whole numbers, whose sums are exact, and alike for every limit.

    They are scaled by a power of 2 and rounded up, while `most` itself is rounded down.
    """
    scale = ldexp(1, _UNIT_BITS - frexp(most)[1])
    return np.minimum(np.ceil(amounts * scale), int(most * scale)).astype(np.int64)


def _partition(
    places: Ints,
    slots: Ints,
    step: BatchPackedStep,
    leftovers: Ints,
    marks: dict[str, Ints],
    leftover_marks: dict[str, Ints],
) -> Partition:
    """`slots` are the rows of the `places`, counted through the batches."""
    batches, rows = np.divmod(slots, step.rows)
    sizes = np.bincount(batches)
    starts = np.cumsum(sizes) - sizes
    return Partition(places, starts, sizes, leftovers, marks | {"row": rows}, leftover_marks)


def _balanced(costs: Floats, width: int, rng: np.random.RandomState) -> Ints:
    """An order of rows in which batches of `width` cost about what their neighbours do.

    Rows are dealt back and forth by cost, so each batch has long samples and short ones.
    """
    dealt = np.argsort(costs, kind="stable").reshape(width, -1)
    dealt[1::2] = dealt[1::2, ::-1]
    batches = dealt.T[np.argsort(costs[dealt].sum(axis=0), kind="stable")]
    whole = len(batches) // SIMILAR_BATCHES
    turns = np.append(rng.permutation(whole), whole)[np.arange(len(batches)) // SIMILAR_BATCHES]
    return batches[np.argsort(turns + rng.random_sample(len(batches)), kind="stable")].ravel()


def _interleaved(lengths: Ints, rng: np.random.RandomState) -> Ints:
    """An order in which any few samples in a row have long, middling and short ones among them."""
    whole, orders = len(lengths) - len(lengths) % _BLOCK, []
    for first, blocks in (0, lengths[:whole].reshape(-1, _BLOCK)), (whole, lengths[None, whole:]):
        count, size = blocks.shape
        spread = np.argsort(np.argsort(np.arange(size) * _GOLDEN % 1))
        ranks = (spread + rng.randint(size or 1, size=(count, 1))) % (size or 1)
        by_length = rising(blocks, int(blocks.max(initial=0)))
        offsets = first + size * np.arange(count)[:, None]
        orders.append((np.take_along_axis(by_length, ranks, axis=1) + offsets).ravel())
    return np.concatenate(orders)


def _in_waves(lengths: Ints, period: int, rng: np.random.RandomState) -> Ints:
    """An order in which the lengths rise and fall again once in about `period` items."""
    count = max(int(lengths.sum()) // period, 1)
    waves, top = np.arange(len(lengths)) * count // max(len(lengths), 1), lengths.max(initial=0)
    phases = np.where(rng.randint(2, size=len(lengths)), lengths, 2 * top - lengths)
    return np.argsort(waves * (2 * top + 1) + phases, kind="stable")
