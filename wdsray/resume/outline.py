"""A plan in plain values: enough to make it again without its pipeline, or its shards."""

from __future__ import annotations

import ast
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from wdsray.errors import WdsrayError
from wdsray.pipeline import epochs
from wdsray.plan.batch_by import BatchByStep, Grouping
from wdsray.plan.batch_by_length import BatchByLengthStep
from wdsray.plan.batch_fixed import FixedBatchStep
from wdsray.plan.batch_packed import BatchPackedStep
from wdsray.plan.order import UNMIXED
from wdsray.plan.resample import ResampleStep
from wdsray.plan.shuffle import ShuffleStep
from wdsray.plan.step import PlanStep
from wdsray.plan.window import WindowStep


class CannotAdapt(WdsrayError):
    """Going on would repeat or skip samples."""

    def __init__(self, reason: str, fix: str | None = None) -> None:
        afresh = "start an epoch afresh with loader.set_epoch()"
        fixes = f"{fix}; or {afresh}" if fix else afresh
        super().__init__(f"The state cannot be adapted: {reason}.\nFix: {fixes}")


class ShardOutline(NamedTuple):
    """What a source takes from one shard.

    Attributes:
        digest: Of the shard's contents. A second copy in the same source has a suffix.
        kept: How many samples the filters keep.
        check: A checksum of which they are, or 0 for all.
    """

    digest: str
    kept: int
    check: int


@dataclass(frozen=True)
class Outline:
    """A read or a mix, and the steps after it.

    Attributes:
        steps: The text of each. A read's leading filters are summed up in `shards` instead.
        shards: Of a read.
        first_row: Of a read. Pieces of samples are numbered after the samples.
        mix: The text of a mix.
        sources: Of a mix.
        sizes: What an item of each source counts for, under `weigh_by`.
    """

    steps: list[str]
    shards: list[ShardOutline] = field(default_factory=list)
    first_row: int = 0
    mix: str = ""
    sources: dict[str, Outline] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)

    def reads(self, path: str = "") -> dict[str, Outline]:
        """The reads by name, in the order that numbers them."""
        if not self.mix:
            return {path or UNMIXED: self}
        inner = (source.reads(below(path, name)) for name, source in self.sources.items())
        return {name: read for reads in inner for name, read in reads.items()}

    def shards_by_read(self) -> dict[str, list[ShardOutline]]:
        return {name: read.shards for name, read in self.reads().items()}

    def to_json(self) -> dict[str, Any]:
        sources = {name: source.to_json() for name, source in self.sources.items()}
        shards = list(zip(*self.shards, strict=True))  # By column, which compresses better.
        return vars(self) | {"shards": shards, "sources": sources}

    @classmethod
    def from_json(cls, parts: dict[str, Any]) -> Outline:
        sources = {name: cls.from_json(source) for name, source in parts["sources"].items()}
        shards = [ShardOutline(*shard) for shard in zip(*parts["shards"], strict=True)]
        return replace(cls(**parts), shards=shards, sources=sources)


def below(path: str, name: str) -> str:
    """The full name of a mix's source."""
    return f"{path}/{name}" if path else name


def arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Undoes `call`. Nothing in the text is run."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)

    def value(node: ast.expr) -> Any:
        return json.loads(text[node.col_offset : node.end_col_offset])

    return list(map(value, call.args)), {str(k.arg): value(k.value) for k in call.keywords}


def name_of(text: str) -> str:
    return text.partition("(")[0]


def _batch_by(*columns: str, **options: Any) -> PlanStep:
    if "quota" in options:
        raise CannotAdapt("what is left of a pass may lack the samples for batch_by()'s quota")
    return BatchByStep(Grouping(columns, **{"size": None, "drop_last": False, **options}))


# The steps that a run can be adapted across. Each takes the arguments in that step's text.
STEPS: dict[str, Callable[..., PlanStep]] = {
    "shuffle": ShuffleStep,
    "window": lambda samples, run=None: WindowStep(samples, run),
    "resample": lambda seed, balance=(), missing="error": ResampleStep(
        seed, tuple(balance), missing
    ),
    "repeat": lambda n=None: epochs.RepeatStep(n),
    "take": epochs.TakeStep,
    "with_epoch": epochs.WithEpochStep,
    "batch": FixedBatchStep,
    "batch_by": _batch_by,
    "batch_by_length": lambda column, budget, max_size=None: BatchByLengthStep(
        column, budget, max_size
    ),
    "batch_packed": lambda column, length, rows, split=False: BatchPackedStep(
        column, length, rows, split
    ),
}


def step_from(text: str) -> PlanStep:
    if name_of(text) == "batch_with":
        raise CannotAdapt("batch_with() leaves it to a sampler which samples make a pass")
    if name_of(text) not in STEPS:
        fix = "put filters before take(), with_epoch() and the batch step"
        raise CannotAdapt(f"what {text:.80} has left out cannot be worked out again", fix)
    values, options = arguments(text)
    return STEPS[name_of(text)](*values, **options)
