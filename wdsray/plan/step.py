"""What every step of a plan provides. To add one, subclass one of these."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from wdsray.plan.order import Order


class PlanStep(ABC):
    """A step as the user wrote it. It holds only its arguments, so it is immutable and picklable.

    Attributes:
        keeps_all: Every sample before it can still come after it.
        repeats: It makes several passes over what comes before it.
        per_pass: It works on one pass at a time.
    """

    keeps_all: ClassVar[bool] = False
    repeats: ClassVar[bool] = False
    per_pass: ClassVar[bool] = False

    @property
    @abstractmethod
    def text(self) -> str:
        """The step for people and for saved states, which a change here would invalidate."""

    @abstractmethod
    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        """What the step makes of `parent`. Raises ValueError if it cannot follow it."""

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that its order asks for."""
        return ()

    @property
    def draw_seed(self) -> int | None:
        """Its seed, if it takes samples at random. An earlier window draws its runs with it."""
        return None

    def precedes(self, earlier: PlanStep) -> bool:
        """Whether it applies before `earlier`, though it was written just after it."""
        return self.per_pass and earlier.repeats


class FilterStep(PlanStep):
    """Leaves samples out. It applies as early as it can, where one look serves every pass."""

    def precedes(self, earlier: PlanStep) -> bool:
        return earlier.keeps_all


class BatchStep(PlanStep):
    """Turns samples into batches."""

    per_pass: ClassVar[bool] = True


def call(name: str, *values: Any, **options: Any) -> str:
    """A step's `text`.

    Options that are None, False or empty are left out, so that adding one changes no old text.
    """
    shown = [json.dumps(value, default=str) for value in values]
    shown += [f"{k}={json.dumps(v)}" for k, v in options.items() if v or type(v) is int]
    return f"{name}({', '.join(shown)})"


def draw_seed(steps: Sequence[PlanStep]) -> int | None:
    """The seed of the first of the steps that takes samples at random."""
    return next((step.draw_seed for step in steps if step.draw_seed is not None), None)
