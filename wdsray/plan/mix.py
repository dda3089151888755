"""`mix`: several orders interleaved by weight, until a stop rule ends the epoch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from wdsray.errors import WdsrayError, warn
from wdsray.plan.epochs import Stream
from wdsray.plan.order import ENDLESS, MixSource, Order, Traits
from wdsray.plan.picks import Floats, Ints, Picks, by_label, gather
from wdsray.plan.rng import derive
from wdsray.plan.shuffle import renewed
from wdsray.plan.turns import Turns

Stop = Literal["first_exhausted", "all_exhausted", "all_exhausted_without_replacement", "never"]


@dataclass(frozen=True)
class _Epoch:
    schedule: Turns
    length: int

    def taken(self, source: int) -> int:
        return int(self.schedule.taken(source, np.array([self.length]))[0])


class Mix(Order):
    """Sources take turns by a `Turns`. One that is cut short goes on in the next epoch."""

    def __init__(
        self,
        orders: Mapping[str, Order],
        weights: Mapping[str, float],
        stop: Stop,
        max_passes: Mapping[str, float],
    ) -> None:
        self._names, self._orders = list(orders), [renewed(order) for order in orders.values()]
        self._weights = [weights[name] for name in orders]
        self._stop, self._caps = stop, [max_passes.get(name) for name in orders]
        self._once_each = stop == "all_exhausted_without_replacement" and not max_passes
        for name, order in orders.items():
            if order.traits.endless and (name in max_passes or stop.endswith("replacement")):
                raise ValueError(
                    f"mix(): source {name!r} never ends, so it has no pass for max_passes or "
                    f"stop={stop!r} to count. Drop its repeat() or resample(), or add take(n)"
                )
        self.facts = self._orders[0].facts
        self.entropy = derive(0, *(order.entropy for order in self._orders))
        self.leaves = range(self._orders[0].leaves.start, self._orders[-1].leaves.stop)
        self.sources, self.traits = self._sources(), self._traits()

        self._epoch = lru_cache(4)(self._schedule)
        self._stream = lru_cache(4 * len(orders))(lambda s, first: Stream(self._orders[s], first))
        self._offsets = [np.zeros(len(orders), np.int64)]

    def _sources(self) -> tuple[MixSource, ...]:
        sources = []
        for name, order in zip(self._names, self._orders, strict=True):
            inner = order.sources if order.mixed else ()
            sources.append(MixSource(name, order.leaves, order))
            sources += [MixSource(f"{name}/{s.name}", s.leaves, s.order) for s in inner]
        return tuple(sources)

    def _traits(self) -> Traits:
        used = [s for s, weight in enumerate(self._weights) if weight]
        traits = [self._orders[s].traits for s in used]
        uncapped = any(self._caps[s] is None for s in used)
        return Traits(
            batched=traits[0].batched,
            endless=all(t.endless for t in traits) or (self._stop == "never" and uncapped),
            window=max((t.window for t in traits if t.window), default=None),
            varies=True,
            independent=all(t.independent for t in traits),
            scans=any(t.scans for t in traits),
            same_samples=self._once_each and all(t.same_samples for t in traits),
            same_length=all(t.same_length or t.endless for t in traits),
        )

    @property
    def mixed(self) -> bool:
        return True

    def _schedule(self, epoch: int) -> _Epoch:
        capped = any(cap is not None for cap in self._caps)
        # Whether a source without a cap of its own drops out after one pass.
        one_pass = self._stop.endswith("replacement") or (
            capped and self._stop == "first_exhausted"
        )
        caps, goals = [], {}
        for source, (order, cap) in enumerate(zip(self._orders, self._caps, strict=True)):
            unbounded = cap is None and self.traits.endless
            length = self._weights[source] and order.length(epoch, 1 if unbounded else ENDLESS)
            if not length:
                caps.append(0)
                if self._weights[source]:
                    name = self._names[source]
                    warn(f"mix: source {name!r} is empty, so it is left out")
            elif unbounded or order.traits.endless:
                caps.append(ENDLESS)
            else:
                goals[source] = int(length * (1 if cap is None else cap) + 1e-9)
                caps.append(goals[source] if cap is not None or one_pass else ENDLESS)
        schedule = Turns(self._weights, caps)
        ends = [schedule.slots_for(source, goal) for source, goal in goals.items() if goal]
        if self.traits.endless and ENDLESS in caps:
            return _Epoch(schedule, ENDLESS)
        if not goals and ENDLESS in caps:
            raise WdsrayError("mix(): every source that could end the epoch is empty")
        first = self._stop == "first_exhausted" and not capped
        return _Epoch(schedule, (min if first else max)(ends, default=0))

    def _plan(self, epoch: int) -> _Epoch:
        return self._epoch(0 if self.traits.same_length else epoch)

    def _resume(self, epoch: int, source: int) -> tuple[Stream, int]:
        """A source's stream, and the position in it where this epoch starts."""
        if self.traits.endless or self._once_each:
            return self._stream(source, epoch), 0
        if self.traits.same_length:
            return self._stream(source, 0), epoch * self._plan(0).taken(source)
        while len(self._offsets) <= epoch:
            earlier = self._plan(len(self._offsets) - 1)
            taken = [earlier.taken(s) for s in range(len(self._orders))]
            self._offsets.append(self._offsets[-1] + taken)
        return self._stream(source, 0), int(self._offsets[epoch][source])

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        return self._plan(epoch).length

    def pass_size(self) -> int:
        return sum(o.pass_size() for o in self._orders) if self.traits.endless else self.length(0)

    def at(self, epoch: int, positions: Ints) -> Picks:
        schedule = self._plan(epoch).schedule

        def pick(source: int, slots: Ints) -> Picks:
            stream, start = self._resume(epoch, source)
            return stream.at(start + schedule.taken(source, slots))

        return gather(schedule.sources(positions), positions, pick)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        schedule = self._plan(epoch).schedule
        columns = []
        for source, order in enumerate(self._orders):
            if not self._weights[source] or not order.length(0, 1):
                columns.append(np.zeros((len(counts), 1 + order.mixed * len(order.sources))))
                continue
            stream, start = self._resume(epoch, source)
            drawn = start + schedule.taken(source, counts)
            inner = stream.passes(drawn)
            columns.append(inner.min(axis=1) if order.traits.endless else _passes(stream, drawn))
            if order.mixed:
                columns.append(inner)
        return np.column_stack(columns)


def _passes(stream: Stream, counts: Ints) -> Floats:
    """How many of the stream's own passes each count amounts to."""
    numbers, within = stream.locate_counts(counts)
    made = numbers.astype(np.float64)
    for number, places in by_label(numbers):
        length = stream.order.length(0 if stream.order.traits.same_length else number)
        made[places] += within[places] / max(length, 1)
    return made
