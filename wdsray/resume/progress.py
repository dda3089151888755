"""Follows a position in a plan down through its steps, to a position in each read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from wdsray.common.arrays import Ints
from wdsray.plan.batch_fixed import Batch
from wdsray.plan.epochs import Repeat, Stream, Take, WithEpoch
from wdsray.plan.mix import Mix
from wdsray.plan.order import DerivedOrder, Order
from wdsray.plan.regroup import Regroup
from wdsray.plan.resample import Resample
from wdsray.plan.selection import NOTHING, ROW_BITS, ROW_MASK, Selection, concat
from wdsray.plan.shuffle import Shuffle
from wdsray.resume.build import Plan
from wdsray.resume.ledger import Owed
from wdsray.resume.orders import ContinuedMix, Passes, Remainder
from wdsray.resume.outline import below


@dataclass(frozen=True)
class Cursor:
    """How far a read has been drawn.

    Attributes:
        order: The read.
        epoch: Its epoch, which is a pass.
        count: The samples drawn in that epoch.
        held: The samples that later steps have drawn and not yet delivered.
    """

    order: Passes
    epoch: int
    count: int
    held: Selection

    def drawn(self) -> Ints:
        """The places of the `count` samples."""
        selection = self.order.at(self.epoch, np.arange(self.count)) if self.count else NOTHING
        return selection.ids & ROW_MASK

    def settle(self, owed: Owed) -> Owed:
        """What is owed now, if `owed` was at the start of the epoch."""
        drawn, held = self.drawn(), self.held.ids & ROW_MASK
        counts = owed.counts.copy()
        np.subtract.at(counts, drawn, 1)
        np.add.at(counts, held, 1)
        cuts = {place: n for place, n in owed.cuts.items() if place not in drawn}
        starts = self.held.mark("start")
        cuts.update(zip(held[starts > 0].tolist(), starts[starts > 0].tolist(), strict=True))
        return Owed(counts, cuts)


class Progress:
    """Where everything in a plan stands after `count` items of one of its epochs.

    Attributes:
        cursors: By the name of the read.
        began: As in a `Start`.
        done: As in a `Start`.
    """

    def __init__(self, plan: Plan, epoch: int, count: int) -> None:
        self._plan = plan
        self.cursors: dict[str, Cursor] = {}
        self.began: dict[str, float] = {}
        self.done: dict[str, int] = {}
        self._follow(plan.order, epoch, count, NOTHING)

    def _follow(self, order: Order, epoch: int, count: int, held: Selection) -> None:
        """`held` are the samples that have left `order` but not the plan."""
        match order:
            case Passes():
                if order.gone > 0 and not isinstance(order, Remainder):  # Under a resample.
                    size = max(order.pass_size(), 1)
                    epoch, count = divmod(epoch * size + count + order.gone, size)
                self.cursors[self._plan.keys[order]] = Cursor(order, epoch, count, held)
            case Mix():
                self._mix(order, epoch, count, held)
            case Resample():
                self._along(Stream(order.parent, epoch), count, NOTHING)
            case Repeat():
                stream = order.stream(epoch)
                self._count(order, epoch, self._along(stream, count, held) - stream.first)
            case WithEpoch():
                self._count(order, epoch, count - len(held.ids))
                self._along(order.stream, order.start(epoch) + count, held)
            case Take():
                self._count(order, epoch, count - len(held.ids))
                self._follow(order.parent, epoch, count, held)
            case DerivedOrder():
                drawn, waiting = _drawn_by(order, epoch, count) if count else (0, NOTHING)
                self._follow(order.parent, epoch, drawn, concat([held, waiting]))

    def _along(self, stream: Stream, count: int, held: Selection) -> int:
        """Follow a count into a stream, and return the pass that it ends in."""
        number, within = _locate(stream, count)
        self._follow(stream.order, number, within, held)
        return number

    def _count(self, order: Order, epoch: int, done: int) -> None:
        key = self._plan.keys[order]
        self.done[key] = done + (0 if epoch else self._plan.start.done.get(key, 0))

    def _mix(self, mix: Mix, epoch: int, count: int, held: Selection) -> None:
        path, leaves = self._plan.keys[mix], held.ids >> ROW_BITS
        self.done[path] = mix.position(epoch) + count - len(held.ids)
        for source, (name, order) in enumerate(zip(mix.names, mix.orders, strict=True)):
            stream, (start, stop) = mix.drawn(epoch, source, np.array([0, count]))
            own = held.take(np.flatnonzero(np.isin(leaves, order.leaves)))
            current = self._along(stream, int(stop), own)
            if isinstance(mix, ContinuedMix) and not epoch:
                began = mix.began[source]
            else:
                began = _passes_at(stream, int(start), isinstance(mix, ContinuedMix))
            self.began[below(path, name)] = began - current


def _locate(stream: Stream, count: int) -> tuple[int, int]:
    numbers, within = stream.locate_counts(np.array([count]))
    return int(numbers[0]), int(within[0])


def _passes_at(stream: Stream, count: int, continued: bool) -> float:
    """A count in a source's own passes. In a `continued` plan, the first was begun before."""
    number, within = _locate(stream, count)
    partial = continued and not number
    if stream.order.traits.endless or not (within or partial):
        return number
    whole = stream.order.length(1 if partial else number)
    return number + 1 - (stream.order.length(number) - within) / max(whole, 1)


def _drawn_by(step: DerivedOrder, epoch: int, count: int) -> tuple[int, Selection]:
    """How many items a step has drawn to give `count`, and the samples that it is still holding."""
    match step:
        case Batch():
            return int(step._samples_in(epoch, np.array([count]))[0]), NOTHING
        case Shuffle():
            stop = step.parent.seen(epoch, (count - 1) // step.parent.span(epoch)).stop
            return stop, _samples(step.at(epoch, np.arange(count, stop)))
        case Regroup():
            drawn, waiting = step.undelivered(epoch, count)
            return drawn, _samples(waiting)
    assert type(step) is DerivedOrder, (
        f"{type(step).__name__} is in STEPS, so it must be followed here"
    )
    return count, NOTHING


def _samples(selection: Selection) -> Selection:
    """Each sample once: no batches, no extra turns, and only the first piece of one that is cut."""
    ids, starts, stops = selection.ids, selection.mark("start"), selection.mark("stop")
    firsts = selection.mark("reused") == 0
    firsts[1:] &= (starts[1:] == 0) | (ids[1:] != ids[:-1]) | (starts[1:] != stops[:-1])
    return Selection(ids[firsts], marks={"start": starts[firsts]})
