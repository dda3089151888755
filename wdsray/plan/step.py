"""What every step of a plan provides. docs/architecture.md shows how to add one."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import MISSING, fields
from typing import Any, ClassVar

from wdsray.common.field_names import FieldName
from wdsray.plan.order import Order

# A step as JSON: its `method` under "step", and its arguments.
Record = dict[str, Any]

# Stands in a record for an argument that JSON cannot hold, such as a function.
OPAQUE = "<object>"

_BY_METHOD: dict[str, type[PlanStep]] = {}


class PlanStep(ABC):
    """A step as the user wrote it. Subclasses are frozen dataclasses of their arguments.

    A step needs only `method` and `order`. The other members have defaults that suit most steps.

    Attributes:
        method: The public method that adds it. Saved states know the step by this name.
        keeps_all: Every sample before it can still come after it, so filters may go first.
        per_pass: It works on one pass at a time, so it goes before an earlier `repeat`.
        repeats: It makes several passes over what comes before it.
        with_replacement: It draws with replacement, so the steps before it have no pass to finish.
        fixed_subset: Applied to samples in stored order, it keeps the same ones in every pass.
        changes_order: False if it is in the plan only for its place or its `reads`.
        adapts_midway: A run with it can be changed in the middle of an epoch. The samples that are
            left then go through it again, so it must not drop any that it had kept.
    """

    method: ClassVar[str]
    keeps_all: ClassVar[bool] = False
    per_pass: ClassVar[bool] = False
    repeats: ClassVar[bool] = False
    with_replacement: ClassVar[bool] = False
    fixed_subset: ClassVar[bool] = False
    changes_order: ClassVar[bool] = True
    adapts_midway: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "method" in vars(cls):
            if (taken := _BY_METHOD.get(cls.method, cls)).__name__ != cls.__name__:
                raise TypeError(f"{taken.__name__} has the method {cls.method!r} already")
            _BY_METHOD[cls.method] = cls

    @abstractmethod
    def order(self, parent: Order, later: Sequence[PlanStep]) -> Order:
        """What the step makes of `parent`. Raises ValueError if it cannot follow it.

        `later` are the steps after this one. Most steps ignore them.
        """

    def continued(self, parent: Order, later: Sequence[PlanStep], done: int) -> Order:
        """The same in a run that has changed, where epoch 0 is the rest of an epoch.

        `done` is what `Order.done` of the step's earlier order had counted in that epoch.
        """
        return self.order(parent, later)

    @property
    def reads(self) -> tuple[str, ...]:
        """The columns that its order asks for."""
        return ()

    @property
    def expects_gaps(self) -> bool:
        """Whether the user has said that samples without those columns are to be kept."""
        return getattr(self, "missing", None) == "keep"

    @property
    def draw_seed(self) -> int | None:
        """Its seed, if it takes samples at random. An earlier window draws its runs with it."""
        return None

    @property
    def splits_samples(self) -> bool:
        """Whether a batch may hold only a part of a sample."""
        return False

    def precedes(self, earlier: PlanStep) -> bool:
        """Whether it applies before `earlier`, though it was written just after it."""
        return self.per_pass and earlier.repeats

    def within(self, reads: slice) -> PlanStep:
        """The step as it applies to some of the reads that it follows."""
        return self

    def record(self) -> Record:
        """The step as a saved state holds it."""
        return record_of(self.method, self)

    @property
    def text(self) -> str:
        """The step for people to read. Nothing is decided by it."""
        arguments: Any = self
        values = {f: _to_json(getattr(self, f.name)) for f in fields(arguments) if f.compare}
        values = {f: value for f, value in values.items() if value != OPAQUE}
        required = [value for f, value in values.items() if f.default is MISSING]
        options = {f.name: value for f, value in values.items() if f.default is not MISSING}
        return call(self.method, *required, **options)


class FilterStep(PlanStep):
    """Leaves samples out. It applies as early as it can, where one look serves every pass.

    A state notes which samples the filters at the start of a pipeline keep. Of a filter after
    `with_epoch` or a shuffled `take` it cannot, which is why that one does not adapt midway.
    """

    fixed_subset = True

    def precedes(self, earlier: PlanStep) -> bool:
        return earlier.keeps_all


class BatchStep(PlanStep):
    """Turns samples into batches."""

    per_pass = adapts_midway = True


def record_of(name: str, step: Any) -> Record:
    """A dataclass's fields as JSON, but for those with `compare=False`.

    Fields at their defaults are left out, so that a new option changes no saved state.
    """
    record = {"step": name}
    for field in fields(step):
        value = _to_json(getattr(step, field.name))
        if field.compare and (field.default is MISSING or value != _to_json(field.default)):
            record[field.name] = value
    return record


def type_of(record: Record) -> type[PlanStep] | None:
    """The class of a recorded step, if this program has it."""
    return _BY_METHOD.get(record["step"])


def from_record(record: Record) -> PlanStep | None:
    """The step that a record stands for, or None if it does not hold all of its arguments."""
    kind: Any = type_of(record)
    arguments = arguments_of(record)
    if kind is None or OPAQUE in json.dumps(record):
        return None
    if not arguments.keys() <= {field.name for field in fields(kind)}:
        return None
    return kind(**arguments)


def arguments_of(record: Record) -> dict[str, Any]:
    """A record's arguments, with tuples for its lists."""
    return {name: _from_json(value) for name, value in record.items() if name != "step"}


def _to_json(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, FieldName):
        return value.text
    if isinstance(value, tuple | list):
        return list(map(_to_json, value))
    if isinstance(value, Set):
        return [json.loads(text) for text in sorted(json.dumps(v, default=str) for v in value)]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _to_json(inner) for key, inner in value.items()}
    return OPAQUE


def _from_json(value: Any) -> Any:
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


def call(name: str, *values: Any, **options: Any) -> str:
    """A step's `text`. Options that are None, False or empty are left out."""
    shown = [json.dumps(value, default=str) for value in values]
    shown += [f"{k}={json.dumps(v)}" for k, v in options.items() if v or type(v) is int]
    return f"{name}({', '.join(shown)})"


def draw_seed(steps: Sequence[PlanStep]) -> int | None:
    """The seed of the first of the steps that takes samples at random."""
    return next((step.draw_seed for step in steps if step.draw_seed is not None), None)
