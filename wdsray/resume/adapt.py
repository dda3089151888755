"""Leaves a saved run's plan for the current one, and says what has changed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache

from wdsray.errors import WdsrayError
from wdsray.plan.order import CannotAdapt
from wdsray.plan.ranks import Position
from wdsray.plan.tree import Progress, Start
from wdsray.resume.history import Continued, History, SavedStep
from wdsray.resume.outline import Current, ShardOutline
from wdsray.resume.pass_state import PassStates, renamed, renamings
from wdsray.resume.replay import Phase, Replay, states_after


@dataclass(frozen=True)
class SavedRun:
    """What a state says of its run.

    Attributes:
        history: Its plans.
        position: Where it stood.
        probe: The digest of that epoch's first batches.
        finished: Whether it had given the epoch's last batch.
    """

    history: History
    position: Position
    probe: str
    finished: bool

    @property
    def between_epochs(self) -> bool:
        return self.finished or not self.position.batch


def adapt(run: SavedRun, current: Current, steps: list[SavedStep]) -> tuple[Continued, list[str]]:
    """The order that goes on from a run, and notes on what is inexact. Raises CannotAdapt.

    The change takes effect at the run's position. If it cannot, and the run is between epochs, it
    takes effect with the next one: where epochs are whole passes, that needs no replay.
    """
    old = run.history.outline.tree(current.steps).blocking_step()
    if blocking := old or current.plan.tree.blocking_step():
        if not run.between_epochs:
            raise CannotAdapt(
                f"it is from the middle of an epoch, and which samples {blocking.method}() gives "
                "there cannot be worked out",
                "adapt a state from an epoch's end; or, if that step is a filter, put filters "
                "before take() and with_epoch()",
            )
    else:
        try:
            return _at_position(run, current, steps)
        except CannotAdapt:
            if not run.between_epochs:
                raise
    return _with_next_epoch(run, current, steps, may_restart=old is not None)


def _at_position(
    run: SavedRun, current: Current, steps: list[SavedStep]
) -> tuple[Continued, list[str]]:
    history, epoch = run.history, run.position.epoch
    if run.finished and epoch + 1 == history.start.epoch:
        return _with_next_epoch(run, current, steps, may_restart=False)
    start = history.start if epoch >= history.start.epoch else Start()
    phase = Phase(history.outline, start, epoch, run.position.batch, run.probe)
    replay, phases = _replayed(phase, history, current)
    return _continued(phase, phases, replay.progress, replay.states, current, steps)


def _with_next_epoch(
    run: SavedRun, current: Current, steps: list[SavedStep], *, may_restart: bool
) -> tuple[Continued, list[str]]:
    """With `may_restart`, passes whose state cannot be worked out are begun anew."""
    history, epoch = run.history, run.position.epoch + run.finished
    start = history.start if epoch >= history.start.epoch else Start()
    phase = Phase(history.outline, start, epoch, 0, "")
    try:
        replay, phases = _replayed(phase, history, current)
        if replay.can_be_wrong and run.position.epoch >= start.epoch:
            replay.check(run.position.epoch, run.probe)
    except WdsrayError:  # Today's sampler, run on the old samples, may raise any of them.
        if not may_restart:
            raise
        reads = history.outline.reads()
        passes = {name: start.passes.get(name, 0) + epoch - start.epoch for name in reads}
        phase = replace(phase, start=replace(start, passes=start.passes | passes))
        order, _ = _continued(phase, (), Progress(), {}, current, steps)
        return order, ["every source begins a new pass, as the old ones cannot be worked out again"]
    return _continued(phase, phases, replay.progress, replay.states, current, steps)


def _replayed(phase: Phase, history: History, current: Current) -> tuple[Replay, tuple[Phase, ...]]:
    """The last phase, and the phases to remember: the earlier ones only if it has needed them."""
    earlier = cache(lambda: states_after(history.phases, current))
    replay = Replay(phase, current, earlier)
    return replay, (*(history.phases if earlier.cache_info().currsize else ()), replay.phase)


def _continued(
    last: Phase,
    phases: tuple[Phase, ...],
    progress: Progress,
    states: PassStates,
    current: Current,
    steps: list[SavedStep],
) -> tuple[Continued, list[str]]:
    """The current plan, taken up where the `last` phase has left each read."""
    passes = dict(last.start.passes)
    for name, cursor in progress.cursors.items():
        passes[name] = passes.get(name, 0) + cursor.epoch
    names = renamings(passes, states, current.outline.shards_by_read())
    passes, by_new_name = renamed(passes, names), renamed(states, names)
    left = {name: 0 for name, state in by_new_name.items() if not state.untouched}
    notes = []
    for name, read in current.plan.reads.items():
        if name not in left:
            continue
        if read.later and not read.later[0].adapts_midway:  # A sampler indexes a whole pass.
            del left[name]
            passes[name] += 1
            if not by_new_name[name].finished:
                notes.append(f"source {name!r} leaves its pass unfinished, and begins a new one")
            continue
        remaining = by_new_name[name].remaining(name, current.reads[name].shards)
        left[name] = int(remaining.counts.sum())
        if remaining.cuts and not read.in_pieces:
            notes.append(f"source {name!r} gives the sample that a batch had cut again, whole")
    began = renamed(progress.began, names)
    start = Start(last.start.changes + 1, last.epoch, passes, left, began, progress.done, names)
    return Continued(History(steps, current.outline, start, phases), current, states), notes


def changes(old: History, new: History) -> list[str]:
    """One sentence for each difference, and for each source that is in the middle of a pass."""
    return [*_steps(old.steps, new.steps), *_sources(old, new)]


def _steps(old: list[SavedStep], new: list[SavedStep]) -> Iterator[str]:
    old_keys, new_keys = ([step.key for step in steps] for steps in (old, new))
    before, now = ([step.text for step in steps] for steps in (old, new))
    for kind, a, b, c, d in SequenceMatcher(None, old_keys, new_keys, autojunk=False).get_opcodes():
        if kind == "replace" and b - a == d - c:
            yield from map("{} is now {}".format, before[a:b], now[c:d])
        elif kind != "equal":
            yield from map("{} is gone".format, before[a:b])
            yield from map("{} is new".format, now[c:d])


def _sources(old: History, new: History) -> Iterator[str]:
    if new.start == old.start:
        return
    before, now, start = old.outline.shards_by_read(), new.outline.shards_by_read(), new.start
    continued = {name: start.renamed.get(name, name) for name in now if name in start.passes}
    yield from (f"source {name!r} is gone" for name in before if name not in continued.values())
    for name, shards in now.items():
        if (was := continued.get(name)) is None or was not in before:
            yield f"source {name!r} is {'back' if name in start.passes else 'new'}"
        else:
            if was != name:
                yield f"source {was!r} is now called {name!r}"
            yield from _shards(name, before[was], shards)
        if left := start.left.get(name):
            total = sum(shard.kept for shard in shards)
            ahead = (left - 1) // total  # Passes that later steps had drawn on, and not yet given.
            number, left = start.passes[name] + 1 - ahead, left - ahead * total
            yield f"source {name!r} goes on in pass {number:,}, with {left:,} of {total:,} to come"


def _shards(name: str, old: list[ShardOutline], new: list[ShardOutline]) -> Iterator[str]:
    for verb, these, those in (("loses", old, new), ("gains", new, old)):
        others = {shard.digest for shard in those}
        if only := [shard.kept for shard in these if shard.digest not in others]:
            shards = f"{len(only):,} shard{'s' * (len(only) > 1)}"
            yield f"source {name!r} {verb} {shards} of {sum(only):,} samples"
