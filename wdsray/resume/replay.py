"""Works out what a run has delivered, from the plans that it has followed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wdsray.common.arrays import Ints
from wdsray.pipeline.planner import probe
from wdsray.plan.order import DerivedOrder, Order, Stored
from wdsray.plan.selection import Selection
from wdsray.resume.build import Plan, Start
from wdsray.resume.ledger import BLANK, Ledger
from wdsray.resume.orders import Remainder
from wdsray.resume.outline import CannotAdapt, Outline
from wdsray.resume.past import PastMetadata
from wdsray.resume.progress import Progress
from wdsray.resume.survey import Survey

Ledgers = Mapping[str, Ledger]


@dataclass(frozen=True)
class Phase:
    """A stretch of a run under one plan.

    Attributes:
        outline: The plan.
        start: Where the run took it up.
        epoch: The loader's epoch when the run left it.
        batch: The batches that the plan had given in that epoch.
        probe: The digest of that epoch's first batches. It is dropped if it could not be checked,
            since checking it later might need phases that have been forgotten.
    """

    outline: Outline
    start: Start
    epoch: int
    batch: int
    probe: str


class Replay:
    """One phase, planned again.

    Args:
        phase: The phase.
        survey: Today's pipeline, for the columns.
        earlier: Gives the ledgers that the phase before left. It is called only if they matter.

    Attributes:
        phase: The phase, as it is to be kept.
        progress: Where the plan stood when the run left it.
        ledgers: By the name of the read, also for those that had been dropped before this phase.
    """

    def __init__(self, phase: Phase, survey: Survey, earlier: Callable[[], Ledgers]) -> None:
        start, shards = phase.start, phase.outline.shards_by_read()
        metadata, opening = (
            PastMetadata(phase.outline, survey),
            partial(opening_ledger, start, earlier),
        )
        plan = Plan(
            phase.outline,
            start,
            lambda name, number: (Stored(metadata, number, 0), lambda rows: rows),
            lambda name: opening(name).owed(name, shards[name]),
        )
        epoch = phase.epoch - start.epoch
        self.phase = phase = phase if metadata.whole else replace(phase, probe="")
        if phase.probe and probe(_AsItWas(plan.order, metadata), epoch) != phase.probe:
            raise CannotAdapt(
                "its own batches no longer come out as they did, so a column or a where() "
                "function has changed"
            )
        self.progress = Progress(plan, epoch, phase.batch)
        self.ledgers = {name: opening(name) for name in start.left if name not in shards}
        for name, cursor in self.progress.cursors.items():
            begun_before = isinstance(cursor.order, Remainder) and not cursor.epoch
            ledger = opening(name) if begun_before else BLANK
            owed = cursor.settle(ledger.owed(name, shards[name]))
            self.ledgers[name] = ledger.updated(shards[name], owed)


def opening_ledger(start: Start, earlier: Callable[[], Ledgers], name: str) -> Ledger:
    """A read's ledger at the start of a phase."""
    return earlier()[start.renamed.get(name, name)] if name in start.left else BLANK


def ledgers_after(phases: Sequence[Phase], survey: Survey) -> Ledgers:
    ledgers: Ledgers = {}
    for phase in phases:
        ledgers = Replay(phase, survey, dict(ledgers).copy).ledgers
    return ledgers


class _AsItWas(DerivedOrder):
    """A replayed order with the ids that its own pipeline gave."""

    def __init__(self, parent: Order, metadata: PastMetadata) -> None:
        super().__init__(parent)
        self._ids_then = metadata.ids_then

    def at(self, epoch: int, positions: Ints) -> Selection:
        selection = self.parent.at(epoch, positions)
        return replace(selection, ids=self._ids_then(selection.ids))
