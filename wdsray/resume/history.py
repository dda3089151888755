"""The plans that a run has followed, as its state keeps them, and the order that they lead to."""

from __future__ import annotations

import base64
import json
import lzma
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial

from wdsray.common.arrays import Floats, Ints
from wdsray.plan.order import ENDLESS, DerivedOrder, Order
from wdsray.plan.selection import Selection
from wdsray.resume.build import Plan, Start
from wdsray.resume.names import renamed, renamings
from wdsray.resume.outline import Outline
from wdsray.resume.replay import Ledgers, Phase, Replay, ledgers_after, opening_ledger
from wdsray.resume.survey import Survey


@dataclass(frozen=True)
class History:
    """A run's plan, and how it came to follow it.

    Attributes:
        lines: Every step of its pipeline, for reports.
        outline: Its plan.
        start: Where it took that up.
        phases: The plans before, as far back as a pass in progress was begun.
    """

    lines: list[str]
    outline: Outline
    start: Start
    phases: tuple[Phase, ...] = ()

    @cached_property
    def text(self) -> str:
        """Compressed JSON. The phases differ little, so each adds only a little."""
        phases = [
            [s.outline.to_json(), asdict(s.start), s.epoch, s.batch, s.probe] for s in self.phases
        ]
        parts = [phases, self.outline.to_json(), asdict(self.start), self.lines]
        packed = lzma.compress(json.dumps(parts, separators=(",", ":")).encode(), preset=4)
        return base64.b64encode(packed).decode()

    @classmethod
    def from_text(cls, text: str) -> History:
        """Raises ValueError if the text is damaged."""
        try:
            phases, outline, start, lines = json.loads(lzma.decompress(base64.b64decode(text)))
        except (ValueError, lzma.LZMAError):
            raise ValueError("'history'") from None
        earlier = (Phase(Outline.from_json(o), Start(**s), *stop) for o, s, *stop in phases)
        return cls(lines, Outline.from_json(outline), Start(**start), tuple(earlier))


class Continued(DerivedOrder):
    """The order of a run that has changed. Epochs before the change are the pipeline's own.

    Args:
        history: One whose outline is the survey's.
        survey: The opened pipeline.
        ledgers: What the history's phases left, if that is at hand.
    """

    def __init__(self, history: History, survey: Survey, ledgers: Ledgers | None = None) -> None:
        earlier = cache(lambda: ledgers or ledgers_after(history.phases, survey))
        supplies, opening = survey.supplies, partial(opening_ledger, history.start, earlier)
        plan = Plan(
            history.outline,
            history.start,
            lambda name, _: (supplies[name].order, supplies[name].places),
            lambda name: opening(name).owed(name, supplies[name].shards),
        )
        super().__init__(plan.order)
        self.history, self.in_pieces, self._plain = history, plan.in_pieces, survey.plain

    def _at_epoch(self, epoch: int) -> tuple[Order, int]:
        first = self.history.start.epoch
        return (self._plain, epoch) if epoch < first else (self.parent, epoch - first)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        order, epoch = self._at_epoch(epoch)
        return order.length(epoch, enough)

    def at(self, epoch: int, positions: Ints) -> Selection:
        order, epoch = self._at_epoch(epoch)
        return order.at(epoch, positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        order, epoch = self._at_epoch(epoch)
        return order.passes(epoch, counts)


def change(
    history: History, survey: Survey, epoch: int, batch: int, probe: str
) -> tuple[Continued, list[str]]:
    """Leave a history's plan at a position, for the survey's. Raises CannotAdapt.

    Also returns the reads in which a sample that was cut must come again whole.
    """
    start = history.start if epoch >= history.start.epoch else Start()
    earlier = cache(lambda: ledgers_after(history.phases, survey))
    replay = Replay(Phase(history.outline, start, epoch, batch, probe), survey, earlier)
    phases = (*(history.phases if earlier.cache_info().currsize else ()), replay.phase)

    progress = replay.progress
    passes = start.passes | {n: c.order.first + c.epoch for n, c in progress.cursors.items()}
    names = renamings(passes, replay.ledgers, survey.supplies)
    passes, ledgers = renamed(passes, names), renamed(replay.ledgers, names)
    left = {name: 0 for name, ledger in ledgers.items() if not ledger.untouched}
    cut = set()
    for name, supply in survey.supplies.items():
        if name in left:
            owed = ledgers[name].owed(name, supply.shards)
            left[name] = int(owed.counts.sum())
            cut |= {name} if owed.cuts else set()
    began = renamed(progress.began, names)
    start = Start(start.changes + 1, epoch, passes, left, began, progress.done, names)
    order = Continued(History(survey.lines, survey.outline, start, phases), survey, replay.ledgers)
    return order, sorted(cut - order.in_pieces)
