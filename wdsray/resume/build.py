"""Makes the order of an outline, from its beginning or from where another plan stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from wdsray.common.arrays import Ints
from wdsray.common.rng import derive
from wdsray.pipeline.epochs import RepeatStep, TakeStep, WithEpochStep
from wdsray.pipeline.mixture import scattered
from wdsray.plan.batch_packed import BatchPackedStep
from wdsray.plan.mix import Mix
from wdsray.plan.order import UNMIXED, DerivedOrder, Order
from wdsray.plan.resample import ResampleStep
from wdsray.plan.schedule import Shares
from wdsray.plan.shuffle import ShuffleStep, renewed
from wdsray.plan.step import PlanStep
from wdsray.plan.window import WindowStep
from wdsray.resume import orders
from wdsray.resume.ledger import Owed
from wdsray.resume.outline import Outline, arguments, below, name_of, step_from

Steps = tuple[PlanStep, ...]

# From a read's name and number: its samples in stored order, and what turns their rows into places.
Reads = Callable[[str, int], tuple[Order, Callable[[Ints], Ints]]]


@dataclass
class Start:
    """Where a run stood when its plan changed. Sources that it has dropped keep their entries.

    Attributes:
        changes: How many there have been, this one included.
        epoch: The loader's.
        passes: For each read, the pass in progress.
        left: For each read that has begun that pass, the deliveries that would finish it.
        began: For each source of a mix, where it stood when the mix's epoch began: in passes, from
            the start of the one in progress.
        done: For each step that counts items or passes, its count in the epoch. For each mix, its
            position in the schedule.
        renamed: For each read that has a new name, its old one.
    """

    changes: int = 0
    epoch: int = 0
    passes: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    began: dict[str, float] = field(default_factory=dict)
    done: dict[str, int] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


class Plan:
    """With a blank `start`, its order is the very one that the outlined pipeline gives.

    Args:
        outline: The steps.
        start: Where to take them up.
        reads: The samples.
        owed: From a read's name, what its samples owe to the first pass.

    Attributes:
        order: Its epoch 0 is the loader's `start.epoch`.
        keys: For the orders within it that have an entry in a `Start`, their key there.
        in_pieces: The reads that can go on in the middle of a sample.
    """

    def __init__(
        self, outline: Outline, start: Start, reads: Reads, owed: Callable[[str], Owed]
    ) -> None:
        self.start, self._reads, self._owed = start, reads, owed
        self._numbers = {name: number for number, name in enumerate(outline.reads())}
        self.keys: dict[Order, str] = {}
        self.in_pieces: set[str] = set()
        self.order = self._build(outline, "", 0, ())

    def _build(self, outline: Outline, path: str, entropy: int, outer: Steps) -> Order:
        own = tuple(map(step_from, outline.steps))
        steps, first = own + outer, 0
        if outline.mix:
            order = self._mix(outline, path, entropy, steps)
        else:
            first = len(list(takewhile(lambda s: isinstance(s, ShuffleStep | WindowStep), own)))
            order = self._read(path or UNMIXED, entropy, steps, first, mixed=first == len(own))
        for place in range(first, len(own)):
            step, later = own[place], steps[place + 1 :]
            kind = name_of(step.text)
            key = f"{path}:{kind}:{sum(name_of(s.text) == kind for s in own[:place])}"
            order = self._step(step, order, later, self.start.done.get(key, 0))
            self.keys[order] = key
        return order

    def _continues(self, later: Steps) -> bool:
        """Draws with replacement owe nothing, and would be skewed by a part of a pass."""
        return bool(self.start.changes) and not any(isinstance(s, ResampleStep) for s in later)

    def _read(self, name: str, entropy: int, steps: Steps, reordering: int, mixed: bool) -> Order:
        stored, places = self._reads(name, self._numbers[name])
        order: Order = DerivedOrder(stored)
        order.entropy, later = entropy, steps[reordering:]
        for place, step in enumerate(steps[:reordering], 1):
            order = step.order(order, steps[place:])
        # What a mix or repeat() would do to each pass must come before the first is cut short.
        if mixed:
            order = renewed(scattered(order, later))
        elif isinstance(later[0], RepeatStep):
            order = renewed(order)
        first, left = self.start.passes.get(name, 0), self.start.left.get(name)
        if self._continues(later):
            owed = partial(self._owed, name)
            if any(isinstance(step, BatchPackedStep) and step.split for step in later):
                self.in_pieces.add(name)
            order = orders.Remainder(order, first, left, owed, places, name in self.in_pieces)
        else:
            order = orders.Passes(order, first, left)
        if self.start.changes:  # Later steps and the augmentations must not draw as before.
            order.entropy = derive(order.entropy, "change", self.start.changes)
        self.keys[order] = name
        return order

    def _mix(self, outline: Outline, path: str, entropy: int, later: Steps) -> Order:
        [weights], options = arguments(outline.mix)
        rows = {"0": weights, **options.get("then", {})}
        shares = Shares(
            tuple(map(int, rows)),
            tuple(tuple(row.values()) for row in rows.values()),
            options.get("ramp", False),
        )
        sources = {
            name: self._build(source, below(path, name), derive(entropy, options["seed"], n), later)
            for n, (name, source) in enumerate(outline.sources.items())
        }
        caps, sizes = options.get("max_passes", {}), outline.sizes
        common = sources, shares, options["stop"], caps, lambda name, _: sizes.get(name, 1.0)
        if self._continues(later):
            began = [self.start.began.get(below(path, name), 0.0) for name in sources]
            position = max(self.start.done.get(path, 0), 0)
            order: Order = orders.ContinuedMix(*common, position=position, began=began)
        else:
            order = Mix(*common)
        self.keys[order] = path
        return order

    def _step(self, step: PlanStep, parent: Order, later: Steps, done: int) -> Order:
        match step if self._continues(later) else None:
            case RepeatStep(times):
                return orders.ContinuedRepeat(parent, times, done)
            case TakeStep(count) if not parent.traits.endless:
                return orders.ContinuedTake(parent, count, done)
            case TakeStep(count) | WithEpochStep(count):
                return orders.ContinuedWithEpoch(parent, count, done)
        return step.order(parent, later)
