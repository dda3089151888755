"""Turns a tree of reads, mixes and steps into an order, and follows a position back down it.

This is the only place where steps are put together. It serves a fresh run, a run that has changed,
and the replay of a plan that a saved state describes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from wdsray.common.rng import derive
from wdsray.plan.mix import ContinuedMix, Mix, MixStep, scattered
from wdsray.plan.order import UNMIXED, Cursor, Metadata, Order, Stored
from wdsray.plan.remainder import Passes, Remainder, Remaining
from wdsray.plan.shuffle import renewed
from wdsray.plan.step import PlanStep
from wdsray.plan.weigh import mean_size

Steps = tuple[PlanStep, ...]


@dataclass(frozen=True)
class Tree:
    """A read, or a `mix` of `sources`, and then the steps that change its order."""

    steps: Steps
    mix: MixStep | None = None
    sources: Mapping[str, Tree] = field(default_factory=dict)

    @property
    def filters(self) -> Steps:
        """The steps at the start of a read, which decide once and for all what samples it has."""
        return () if self.mix else tuple(takewhile(lambda step: step.fixed_subset, self.steps))

    def blocking_step(self) -> PlanStep | None:
        """A step that keeps a run from being changed in the middle of an epoch."""
        inner = (source.blocking_step() for source in self.sources.values())
        own = (step for step in self.steps[len(self.filters) :] if not step.adapts_midway)
        return next(filter(None, [*inner, *own]), None)


def full_name(path: str, name: str) -> str:
    """The name of a source, with those of the mixes above it."""
    return f"{path}/{name}" if path else name


@dataclass(frozen=True)
class Start:
    """Where a run stood when its plan changed. Sources that it has dropped keep their entries.

    Attributes:
        changes: How many there have been, this one included. A fresh run has none.
        epoch: The loader's.
        passes: For each read, the pass in progress.
        left: For each read that has begun that pass, the deliveries that would finish it.
        began: For each source of a mix, `ContinuedMix`'s `began`.
        done: For each step that counts, its `Order.done`. For each mix, its place in the schedule.
        renamed: For each read that has a new name, its old one.
    """

    changes: int = 0
    epoch: int = 0
    passes: dict[str, int] = field(default_factory=dict)
    left: dict[str, int] = field(default_factory=dict)
    began: dict[str, float] = field(default_factory=dict)
    done: dict[str, int] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Read:
    """One read within a plan.

    Attributes:
        filters: Its `Tree.filters`.
        kept: The samples that they keep, in stored order.
        passes: Those samples after the steps that only reorder each pass.
        later: The steps after that, also those that follow its mixes.
    """

    filters: Steps
    kept: Order
    passes: Order
    later: Steps

    @property
    def in_pieces(self) -> bool:
        """Whether it can go on in the middle of a sample."""
        return any(step.splits_samples for step in self.later)


@dataclass
class Progress:
    """Where everything in a plan stands: a cursor for each read, and the rest as in `Start`."""

    cursors: dict[str, Cursor] = field(default_factory=dict)
    began: dict[str, float] = field(default_factory=dict)
    done: dict[str, int] = field(default_factory=dict)


class Plan:
    """The orders of a tree. Making them asks nothing of `metadata`.

    Args:
        tree: The steps.
        metadata: The samples.
        start: Where to take up a run that has changed.
        remaining: From the name of a read that is in `start.left`, what remains of its pass.
        sizes: By a source's full name, what an item counts for in its mix. By default, measured.

    Attributes:
        order: Its epoch 0 is the loader's `start.epoch`.
        reads: By name, in the order that numbers them.
        mixes: By full name. The outermost has the name "".
    """

    def __init__(
        self,
        tree: Tree,
        metadata: Metadata,
        start: Start | None = None,
        remaining: Callable[[str], Remaining] | None = None,
        sizes: Mapping[str, float] | None = None,
    ) -> None:
        self.tree, self._metadata, self._start = tree, metadata, start or Start()
        self._remaining, self._sizes = remaining, sizes
        self.reads: dict[str, Read] = {}
        self.mixes: dict[str, Mix] = {}
        self._names: dict[Order, str] = {}  # The key of each order in a `Start`.
        self.order = self._build(tree, "", 0, ())

    def _build(self, tree: Tree, path: str, entropy: int, outer: Steps) -> Order:
        """`outer` are the steps that follow the mixes that this tree is a source of."""
        steps = tree.steps + outer
        if tree.mix:
            order: Order = self._mix(tree.mix, tree.sources, path, entropy, steps)
            first = 0
        else:
            read = self.reads[path or UNMIXED] = self._read(tree, path, entropy, steps)
            order, first = read.passes, len(steps) - len(read.later)
        for place in range(first, len(tree.steps)):
            step, later = steps[place], steps[place + 1 :]
            earlier = tree.steps[len(tree.filters) : place]
            name = f"{path}:{step.method}:{sum(s.method == step.method for s in earlier)}"
            if self._continues(later):
                order = step.continued(order, later, self._start.done.get(name, 0))
            else:
                order = step.order(order, later)
            order.step = order.step or step
            self._names.setdefault(order, name)
        return order

    def _continues(self, later: Steps) -> bool:
        """Whether an order must finish its pass. Draws with replacement need whole passes."""
        return bool(self._start.changes) and not any(step.with_replacement for step in later)

    def _read(self, tree: Tree, path: str, entropy: int, steps: Steps) -> Read:
        kept: Order = Stored(self._metadata, len(self.reads), entropy)
        for step in (filters := tree.filters):
            kept = step.order(kept, ())
            kept.step = step
        order, count = kept, len(filters)
        for step in takewhile(lambda s: s.keeps_all and s.per_pass, tree.steps[count:]):
            count += 1
            order = step.order(order, steps[count:])
        later = steps[count:]
        # A mix or repeat() reorders each pass too. That must happen before the first is cut short.
        if path and count == len(tree.steps):
            order = renewed(scattered(order, later))
        elif later and later[0].repeats:
            order = renewed(order)
        read, name = Read(filters, kept, order, later), path or UNMIXED
        if self._start.changes:
            read = replace(read, passes=self._taken_up(name, read))
        self._names[read.passes] = name
        return read

    def _taken_up(self, name: str, read: Read) -> Order:
        """A read's passes from the one that was in progress at the change."""
        start = self._start
        arguments = read.passes, start.passes.get(name, 0), start.left.get(name)
        if self._remaining and self._continues(read.later):
            remaining = partial(self._remaining, name)
            order: Order = Remainder(*arguments, remaining, read.kept, read.in_pieces)
        else:
            order = Passes(*arguments)
        # Later steps and the augmentations must not draw what they drew before the change.
        order.entropy = derive(order.entropy, "change", start.changes)
        return order

    def _mix(
        self, step: MixStep, sources: Mapping[str, Tree], path: str, entropy: int, later: Steps
    ) -> Mix:
        def size_of(name: str, source: Order) -> float:
            if self._sizes is not None:
                return self._sizes.get(full_name(path, name), 1.0)
            return mean_size(source, step.weigh_by, name) if step.weigh_by else 1.0

        orders = {}
        for number, (name, source) in enumerate(sources.items()):
            own = derive(entropy, step.seed, number)
            orders[name] = scattered(self._build(source, full_name(path, name), own, later), later)
        if self._continues(later):
            began = [self._start.began.get(full_name(path, name), 0.0) for name in sources]
            position = max(self._start.done.get(path, 0), 0)
            mix: Mix = ContinuedMix(orders, step, size_of, position=position, began=began)
        else:
            mix = Mix(orders, step, size_of)
        self.mixes[path], self._names[mix] = mix, path
        return mix

    def progress(self, epoch: int, count: int) -> Progress:
        """Where everything stands after `count` items of an epoch of `order`."""
        progress = Progress()
        self._follow(Cursor(self.order, epoch, count), progress)
        return progress

    def _follow(self, cursor: Cursor, progress: Progress) -> None:
        order, name = cursor.order, self._names.get(cursor.order, "")
        if name in self.reads and order is self.reads[name].passes:
            progress.cursors[name] = _in_passes(cursor)
            return
        upstream = order.upstream(cursor)
        if isinstance(order, Mix):
            progress.done[name] = order.position(cursor.epoch) + cursor.count - len(cursor.held.ids)
            for source, at in enumerate(upstream):
                began = order.began(cursor.epoch, source) - at.epoch
                progress.began[full_name(name, order.names[source])] = began
        elif (done := order.done(cursor)) is not None:
            progress.done[name] = done + (0 if cursor.epoch else self._start.done.get(name, 0))
        for at in upstream:
            self._follow(at, progress)


def _in_passes(cursor: Cursor) -> Cursor:
    """Under `resample`, count on from where the read's pass stood at the last change."""
    order = cursor.order
    if type(order) is not Passes or order.delivered <= 0:
        return cursor
    size = max(order.pass_size(), 1)
    epoch, count = divmod(cursor.epoch * size + cursor.count + order.delivered, size)
    return replace(cursor, epoch=epoch, count=count)
