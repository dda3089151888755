"""Works out what a run has delivered, from the plans that it has followed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from wdsray.adapt.build import Plan, Start
from wdsray.adapt.ledger import BLANK, Ledger
from wdsray.adapt.orders import Remainder
from wdsray.adapt.outline import CannotAdapt, Outline
from wdsray.adapt.past import PastFacts
from wdsray.adapt.progress import Progress
from wdsray.adapt.survey import Survey
from wdsray.pipeline.planner import probe
from wdsray.plan.order import Order, Step, Stored
from wdsray.plan.picks import Ints, Picks

Ledgers = Mapping[str, Ledger]


@dataclass(frozen=True)
class Stage:
    """A stretch of a run under one plan.

    Attributes:
        outline: The plan.
        start: Where the run took it up.
        epoch: The loader's epoch when the run left it.
        batch: The batches that the plan had given in that epoch.
        probe: The digest of that epoch's first batches. It is dropped if it could not be checked,
            since checking it later might need stages that have been forgotten.
    """

    outline: Outline
    start: Start
    epoch: int
    batch: int
    probe: str


class Replay:
    """One stage, planned again.

    Args:
        stage: The stage.
        survey: Today's pipeline, for the columns.
        earlier: Gives the ledgers that the stage before left. It is called only if they matter.

    Attributes:
        stage: The stage, as it is to be kept.
        progress: Where the plan stood when the run left it.
        ledgers: By the name of the read, also for those that had been dropped before this stage.
    """

    def __init__(self, stage: Stage, survey: Survey, earlier: Callable[[], Ledgers]) -> None:
        start, shards = stage.start, stage.outline.shards_by_read()
        facts, opening = PastFacts(stage.outline, survey), partial(opening_ledger, start, earlier)
        plan = Plan(
            stage.outline,
            start,
            lambda name, number: (Stored(facts, number, 0), lambda rows: rows),
            lambda name: opening(name).owed(name, shards[name]),
        )
        epoch = stage.epoch - start.epoch
        self.stage = stage = stage if facts.whole else replace(stage, probe="")
        if stage.probe and probe(_AsItWas(plan.order, facts), epoch) != stage.probe:
            raise CannotAdapt(
                "its own batches no longer come out as they did, so a column or a where() "
                "function has changed"
            )
        self.progress = Progress(plan, epoch, stage.batch)
        self.ledgers = {name: opening(name) for name in start.left if name not in shards}
        for name, cursor in self.progress.cursors.items():
            begun_before = isinstance(cursor.order, Remainder) and not cursor.epoch
            ledger = opening(name) if begun_before else BLANK
            owed = cursor.settle(ledger.owed(name, shards[name]))
            self.ledgers[name] = ledger.updated(shards[name], owed)


def opening_ledger(start: Start, earlier: Callable[[], Ledgers], name: str) -> Ledger:
    """A read's ledger at the start of a stage."""
    return earlier()[start.renamed.get(name, name)] if name in start.left else BLANK


def ledgers_after(stages: Sequence[Stage], survey: Survey) -> Ledgers:
    ledgers: Ledgers = {}
    for stage in stages:
        ledgers = Replay(stage, survey, dict(ledgers).copy).ledgers
    return ledgers


class _AsItWas(Step):
    """A replayed order with the ids that its own pipeline gave."""

    def __init__(self, parent: Order, facts: PastFacts) -> None:
        super().__init__(parent)
        self._ids_then = facts.ids_then

    def at(self, epoch: int, positions: Ints) -> Picks:
        picks = self.parent.at(epoch, positions)
        return replace(picks, ids=self._ids_then(picks.ids))
