"""The plans that a run has followed, as its state keeps them, and the order that they lead to."""

from __future__ import annotations

import base64
import json
import lzma
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from wdsray.common.arrays import Floats, Ints
from wdsray.common.caching import cached_property
from wdsray.plan.order import ENDLESS, DerivedOrder, Order
from wdsray.plan.selection import Selection
from wdsray.plan.tree import Plan, Start
from wdsray.resume.outline import Current, Outline
from wdsray.resume.pass_state import PassStates
from wdsray.resume.replay import Phase, state_at_start, states_after


class SavedStep(NamedTuple):
    """A step of any kind: its entry in `Pipeline.records`, and its text for reports."""

    data: Any
    text: str

    @property
    def key(self) -> str:
        """Equal for equal steps."""
        return json.dumps(self.data, sort_keys=True)


@dataclass(frozen=True)
class History:
    """A run's plan, and how it came to follow it.

    Attributes:
        steps: Every step of its pipeline.
        outline: Its plan.
        start: Where it took that up.
        phases: The plans before, as far back as a pass in progress was begun.
    """

    steps: list[SavedStep]
    outline: Outline
    start: Start
    phases: tuple[Phase, ...] = ()

    @cached_property
    def text(self) -> str:
        """Compressed JSON. The phases differ little, so each adds only a little."""
        phases = [
            [s.outline.to_json(), asdict(s.start), s.epoch, s.batch, s.probe] for s in self.phases
        ]
        parts = [phases, self.outline.to_json(), asdict(self.start), self.steps]
        packed = lzma.compress(json.dumps(parts, separators=(",", ":")).encode(), preset=4)
        return base64.b64encode(packed).decode()

    @classmethod
    def from_json(cls, parts: list[Any]) -> History:
        phases, outline, start, steps = parts
        earlier = (Phase(Outline.from_json(o), Start(**s), *stop) for o, s, *stop in phases)
        saved = [SavedStep(*step) for step in steps]
        return cls(saved, Outline.from_json(outline), Start(**start), tuple(earlier))


def unpacked(text: str) -> list[Any]:
    """The JSON in a `History.text`. Raises ValueError if that is damaged."""
    try:
        return json.loads(lzma.decompress(base64.b64decode(text)))
    except (ValueError, lzma.LZMAError):
        raise ValueError("'history'") from None


class Continued(DerivedOrder):
    """The order of a run that has changed. Epochs before the change are those of a fresh run.

    Args:
        history: One whose outline is the current one.
        current: The opened pipeline.
        states: The passes as the history's phases left them, if that is at hand.
    """

    def __init__(
        self, history: History, current: Current, states: PassStates | None = None
    ) -> None:
        earlier = cache(lambda: states or states_after(history.phases, current))
        opening = partial(state_at_start, history.start, earlier)
        plan = Plan(
            current.plan.tree,
            current.metadata,
            history.start,
            lambda name: opening(name).remaining(name, current.reads[name].shards),
            history.outline.sizes_by_source(),
        )
        super().__init__(plan.order)
        self.history, self._fresh = history, current.plan.order

    def _at_epoch(self, epoch: int) -> tuple[Order, int]:
        first = self.history.start.epoch
        return (self._fresh, epoch) if epoch < first else (self.parent, epoch - first)

    def length(self, epoch: int, enough: int = ENDLESS) -> int:
        order, epoch = self._at_epoch(epoch)
        return order.length(epoch, enough)

    def at(self, epoch: int, positions: Ints) -> Selection:
        order, epoch = self._at_epoch(epoch)
        return order.at(epoch, positions)

    def passes(self, epoch: int, counts: Ints) -> Floats:
        order, epoch = self._at_epoch(epoch)
        return order.passes(epoch, counts)
