"""`mix`: several orders interleaved by weight, until a stop rule ends the epoch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from wdsray.common.arrays import Floats, Ints, by_label
from wdsray.common.caching import cached_property
from wdsray.common.rng import derive
from wdsray.errors import WdsrayError, warn
from wdsray.plan.empty import why_empty
from wdsray.plan.epochs import Stream
from wdsray.plan.order import ENDLESS, Cursor, MixSource, Order, Traits
from wdsray.plan.schedule import Row, Shares
from wdsray.plan.selection import ROW_BITS, Selection, gather
from wdsray.plan.shuffle import Shuffle, renewed
from wdsray.plan.step import PlanStep, Record, arguments_of, call, draw_seed, record_of
from wdsray.plan.turns import Turns
from wdsray.plan.window import WindowStep

Stop = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement", "never"]


@dataclass(frozen=True)
class MixStep:
    """The arguments of `mix`, but for the sources' own steps.

    Attributes:
        names: Of the sources.
        positions: Where along the mix the `weights` are given. The first is 0.
        weights: At each position, one for each source.
        weigh_by: A state has it from the step that ends each source, so it is not in the record.
    """

    names: tuple[str, ...]
    positions: tuple[int, ...]
    weights: tuple[Row, ...]
    ramp: bool
    stop: Stop
    max_passes: Mapping[str, float]
    seed: int
    weigh_by: str | None = field(default=None, compare=False)

    @property
    def shares(self) -> Shares:
        return Shares(self.positions, self.weights, self.ramp)

    @property
    def text(self) -> str:
        first, *later = (dict(zip(self.names, row, strict=True)) for row in self.weights)
        options = {"stop": self.stop, "max_passes": self.max_passes, "seed": self.seed}
        then = dict(zip(self.positions[1:], later, strict=True))
        return call("mix", first, **options, then=then, ramp=self.ramp)

    def record(self) -> Record:
        return record_of("mix", self)

    @classmethod
    def from_record(cls, record: Record) -> MixStep:
        return cls(**arguments_of(record))


def scattered(source: Order, later: Sequence[PlanStep]) -> Order:
    """Give a source in stored order the window and the shuffle that follow its mix.

    A mix may take only the start of a source, and shuffling afterwards could not undo that bias.
    """
    if source.traits.varies or source.traits.batched:
        return source
    if window := next((step for step in later if isinstance(step, WindowStep)), None):
        source = window.order(source, later)
    seed = draw_seed(later)
    return source if seed is None else Shuffle(source, seed)


@dataclass(frozen=True)
class _Epoch:
    turns: Turns
    length: int

    def taken(self, source: int) -> int:
        return int(self.turns.taken(source, np.array([self.length]))[0])


class Mix(Order):
    """Sources take turns by a `Turns`. One that is cut short goes on in the next epoch.

    Args:
        orders: The sources.
        step: The weights, the caps and the stop rule.
        size_of: What an item of a source counts for, given its name and order.
    """

    def __init__(
        self, orders: Mapping[str, Order], step: MixStep, size_of: Callable[[str, Order], float]
    ) -> None:
        shares, stop, max_passes = step.shares, step.stop, step.max_passes
        self.names, self.orders = list(orders), [renewed(order) for order in orders.values()]
        self._shares, self._size_of = shares, size_of
        self.inputs, self.step = self.orders, step
        self._used = [shares.used(source) for source in range(len(orders))]
        self._stop, self._caps = stop, [max_passes.get(name) for name in orders]
        self._once_each = stop.endswith("replacement") and not max_passes and shares.constant
        for name, order in orders.items():
            if order.traits.endless and (name in max_passes or stop.endswith("replacement")):
                raise ValueError(
                    f"mix(): source {name!r} never ends, so it has no pass for max_passes or "
                    f"stop={stop!r} to count. Drop its repeat() or resample(), or add take(n)"
                )
        self.metadata = self.orders[0].metadata
        self.entropy = derive(0, *(order.entropy for order in self.orders))
        self.leaves = range(self.orders[0].leaves.start, self.orders[-1].leaves.stop)
        self.sources, self.traits = self._sources(), self._traits()

        self._epoch = lru_cache(4)(self._plan_epoch)
        self._stream = lru_cache(4 * len(orders))(lambda s, first: Stream(self.orders[s], first))
        self._offsets: list[Ints] = [np.zeros(len(orders), np.int64)]

    def _sources(self) -> tuple[MixSource, ...]:
        sources = []
        for name, order in zip(self.names, self.orders, strict=True):
            inner = order.sources if order.mixed else ()
            sources.append(MixSource(name, order.leaves, order))
            sources += [MixSource(f"{name}/{s.name}", s.leaves, s.order) for s in inner]
        return tuple(sources)

    def _traits(self) -> Traits:
        used = np.flatnonzero(self._used).tolist()
        traits = [self.orders[s].traits for s in used]
        uncapped = any(self._caps[s] is None for s in used)
        return Traits(
            batched=traits[0].batched,
            endless=all(t.endless for t in traits) or (self._stop == "never" and uncapped),
            window=max((t.window for t in traits if t.window), default=None),
            run=max(t.run for t in traits),
            varies=True,
            independent=self._shares.constant and all(t.independent for t in traits),
            scans=any(t.scans for t in traits),
            same_samples=self._once_each and all(t.same_samples for t in traits),
            same_length=self._shares.constant and all(t.same_length or t.endless for t in traits),
        )

    @property
    def mixed(self) -> bool:
        return True

    @cached_property
    def sizes(self) -> Floats:
        """What an item of each source counts for in the shares."""
        sources = zip(self.names, self.orders, self._used, strict=True)
        return np.array([self._size_of(n, order) if used else 1.0 for n, order, used in sources])

    def _source_length(self, source: int, epoch: int, enough: int) -> int:
        return self.orders[source].length(epoch, enough) if self._used[source] else 0

    def _goal(self, source: int, epoch: int, length: int, passes: float) -> int:
        """The items with which a source has made so many passes in an epoch."""
        return int(length * passes + 1e-9)

    def _plan_epoch(self, epoch: int) -> _Epoch:
        capped = any(cap is not None for cap in self._caps)
        # Whether a source without a cap of its own drops out after one pass.
        one_pass = self._stop.endswith("replacement") or (
            capped and self._stop == "first_exhausted"
        )
        caps, goals = [], {}
        for source, (order, cap) in enumerate(zip(self.orders, self._caps, strict=True)):
            unbounded = cap is None and self.traits.endless
            if not (length := self._source_length(source, epoch, 1 if unbounded else ENDLESS)):
                caps.append(0)
                if self._used[source]:
                    name, reason = self.names[source], why_empty(order, epoch)
                    warn(f"mix: source {name!r} is empty, so it is left out: {reason}")
            elif unbounded or order.traits.endless:
                caps.append(ENDLESS)
            else:
                goals[source] = self._goal(source, epoch, length, 1 if cap is None else cap)
                caps.append(goals[source] if cap is not None or one_pass else ENDLESS)
        offset = 0 if self._shares.constant else self.position(epoch)
        turns = Turns(self._shares, self.sizes, caps, offset)
        if self.traits.endless and ENDLESS in caps:
            if turns.end < ENDLESS:
                raise WdsrayError(
                    f"mix(): at position {offset + turns.end:,}, every source that has a weight is "
                    "empty or at its cap, yet the mix never ends. Give another one a weight there"
                )
            return _Epoch(turns, ENDLESS)
        ends = [turns.slots_for(source, goal) if goal else 0 for source, goal in goals.items()]
        if not (self._stop == "first_exhausted" and not capped):
            ends = [max((end for end in ends if end < ENDLESS), default=ENDLESS)]
        if (length := min([turns.end, *ends])) == ENDLESS:
            raise WdsrayError(
                "mix(): every source that could end the epoch is empty or has no weight"
            )
        return _Epoch(turns, length)

    def _plan(self, epoch: int) -> _Epoch:
        return self._epoch(0 if self.traits.same_length else epoch)

    def _taken_before(self, epoch: int) -> Ints:
        """Each source's items in the earlier epochs."""
        sources = range(len(self.orders))
        if self.traits.same_length:
            return epoch * np.array([self._plan(0).taken(source) for source in sources])
        while len(self._offsets) <= epoch:
            earlier = self._plan(len(self._offsets) - 1)
            taken = np.array([earlier.taken(source) for source in sources], np.int64)
            self._offsets.append(self._offsets[-1] + taken)
        return self._offsets[epoch]

    def position(self, epoch: int) -> int:
        """Where in the schedule an epoch begins."""
        return 0 if self.traits.endless else int(self._taken_before(epoch).sum())

    def drawn(self, epoch: int, source: int, counts: Ints) -> tuple[Stream, Ints]:
        """A source's stream, and how far into it the epoch's first `counts` items lead."""
        return self._in_stream(epoch, source, self._plan(epoch).turns.taken(source, counts))

    def _in_stream(self, epoch: int, source: int, taken: Ints) -> tuple[Stream, Ints]:
        """A source's stream, and where it stands once the epoch has `taken` items from it."""
        if not self._used[source]:
            return self._stream(source, 0), taken
        if self.traits.endless or self._once_each:
            return self._stream(source, epoch), taken
        if self.traits.same_length:
            return self._stream(source, 0), taken + epoch * self._plan(0).taken(source)
        return self._stream(source, 0), taken + self._taken_before(epoch)[source]

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self._plan(epoch).length

    def pass_size(self) -> int:
        return sum(o.pass_size() for o in self.orders) if self.traits.endless else self.length(0)

    def at(self, epoch: int, positions: Ints) -> Selection:
        def pick(source: int, taken: Ints) -> Selection:
            stream, places = self._in_stream(epoch, source, taken)
            return stream.at(places)

        return gather(*self._plan(epoch).turns.at(positions), pick)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        columns = []
        for source, order in enumerate(self.orders):
            if not self._source_length(source, 0, 1):
                columns.append(np.zeros((len(counts), 1 + order.mixed * len(order.sources))))
                continue
            stream, drawn = self.drawn(epoch, source, counts)
            inner = stream.passes(drawn)
            columns.append(inner.min(axis=1) if order.traits.endless else _passes(stream, drawn))
            if order.mixed:
                columns.append(inner)
        return np.column_stack(columns)

    def upstream(self, cursor: Cursor) -> list[Cursor]:
        cursors, leaves = [], cursor.held.ids >> ROW_BITS
        for source, order in enumerate(self.orders):
            stream, [count] = self.drawn(cursor.epoch, source, np.array([cursor.count]))
            held = cursor.held.take(np.flatnonzero(np.isin(leaves, order.leaves)))
            cursors.append(stream.cursor(int(count), held))
        return cursors

    def began(self, epoch: int, source: int) -> float:
        """How many of its own passes a source had made when an epoch began."""
        stream, [count] = self.drawn(epoch, source, np.array([0]))
        return self._passes_made(stream.cursor(int(count)))

    def _passes_made(self, at: Cursor) -> float:
        if at.order.traits.endless or not at.count:
            return at.epoch
        length = at.order.length(at.epoch)
        return at.epoch + 1 - (length - at.count) / max(length, 1)


class ContinuedMix(Mix):
    """A mix whose stop rule and caps count what the epoch had drawn before the run changed.

    Args:
        position: In the schedule.
        began: For each source, where it stood when the epoch began. It is in passes, counted from
            the start of the one in progress, so it is negative if that began later.
    """

    def __init__(self, *arguments: Any, position: int, began: Sequence[float]) -> None:
        super().__init__(*arguments)
        self._position = position
        self._began = [0.0] * len(began) if self._once_each else began

    def position(self, epoch: int) -> int:
        return self._position + super().position(epoch)

    def began(self, epoch: int, source: int) -> float:
        return super().began(epoch, source) if epoch else self._began[source]

    def _passes_made(self, at: Cursor) -> float:
        if at.epoch or at.order.traits.endless:
            return super()._passes_made(at)
        # The source's epoch 0 is only the rest of a pass. Its epoch 1 has the whole length.
        return 1 - (at.order.length(0) - at.count) / max(at.order.length(1), 1)

    def _source_length(self, source: int, epoch: int, enough: int) -> int:
        return super()._source_length(source, max(epoch, 1), enough)

    def _goal(self, source: int, epoch: int, length: int, passes: float) -> int:
        if epoch:
            return super()._goal(source, epoch, length, passes)
        beyond = math.floor((self._began[source] + passes - 1) * length + 1e-3)
        return max(self.orders[source].length(0) + beyond, 0) if passes else 0

    def pass_size(self) -> int:
        return super().pass_size() if self.traits.endless else self.length(1)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        columns: list[Floats] = []
        for source, order in enumerate(self.orders):
            stream, drawn = self.drawn(epoch, source, counts)
            inner = stream.passes(drawn)
            columns += [inner.min(axis=1), inner] if order.mixed else [inner]
        return np.column_stack(columns)


def _passes(stream: Stream, counts: Ints) -> Floats:
    """How many of the stream's own passes each count amounts to."""
    numbers, within = stream.locate_counts(counts)
    made = numbers.astype(np.float64)
    for number, places in by_label(numbers):
        length = stream.order.length(0 if stream.order.traits.same_length else number)
        made[places] += within[places] / max(length, 1)
    return made
