"""`mix`: several pipelines as one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, get_args

import numpy as np

from wdsray.api.batches import Batches
from wdsray.api.samples import Samples
from wdsray.common import checks
from wdsray.errors import examples
from wdsray.pipeline.pipeline import Mixture, Pipeline
from wdsray.plan.mix import MixStep, Stop
from wdsray.plan.schedule import Row, Schedule, Shares, Weights
from wdsray.plan.weigh import WeighStep

Mixable = TypeVar("Mixable", Samples, Batches)


def mix(
    sources: Mapping[str, Mixable] | Sequence[Mixable],
    weights: Weights | Schedule | None = None,
    stop: Stop = "first_exhausted",
    max_passes: Mapping[str, float] | Sequence[float | None] | float | None = None,
    seed: int = 0,
    *,
    weigh_by: str | None = None,
) -> Mixable:
    """Interleave `Samples`, or `Batches`, so that the shares hold over every short stretch.

    Each pass through a source has a new order. In the next epoch, a source that was cut short
    goes on where it stopped.

    Example:
        >>> both = wdsray.mix({"web": web, "code": code}, {"web": 3, "code": 1})
        >>> by_tokens = wdsray.mix([web, code], [0.75, 0.25], weigh_by="json.tokens")

    Args:
        sources: The pipelines by name, which is their `__source__` and their key in `info.passes`.
            Those in a list are named "0", "1" and so on.
        weights: Each source's share, by name or in the sources' order; or a `Schedule` of them.
            Without weights, the sources take turns.
        stop: An epoch ends when one source has made a pass ("first_exhausted"), when all have
            ("all_exhausted"), when every item has come once
            ("all_exhausted_without_replacement"), or "never".
        max_passes: Caps, at which sources drop out; the epoch ends with the last. One number for
            all, a dict, or a list with None for no cap. A source without one makes one pass, or
            keeps going under "all_exhausted" and "never".
        seed: Changes the order within every source, but for an unshuffled one's first pass.
        weigh_by: A column of numbers, such as tokens or seconds. The weights are then shares of
            its sum, and not of the samples or batches.

    Returns:
        A pipeline of the same kind as the sources.
    """
    if isinstance(sources, list | tuple):
        sources = {str(number): source for number, source in enumerate(sources)}
    if not isinstance(sources, Mapping) or not sources:
        raise TypeError("mix(): give Samples or Batches in a list, or in a dict such as {'a': a}")
    kinds, names = {type(source) for source in sources.values()}, list(sources)
    if kinds not in ({Samples}, {Batches}):
        found = examples(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"mix(): the sources must be all Samples or all Batches, not {found}")
    if bad := [name for name in names if not isinstance(name, str) or not name]:
        raise TypeError(f"mix(): the sources' names must be text, not {examples(bad)}")
    pipelines = {name: source._pipeline for name, source in sources.items()}
    if weigh_by is not None:
        if not isinstance(weigh_by, str) or not weigh_by:
            raise TypeError(f"weigh_by={weigh_by!r:.80}: give a column such as 'wav.duration'")
        pipelines = {name: source.then(WeighStep(weigh_by)) for name, source in pipelines.items()}
    shares = _shares(weights, names)
    step = MixStep(
        tuple(names),
        shares.points,
        shares.rows,
        shares.ramp,
        checks.one_of("stop", stop, get_args(Stop)),
        _caps(max_passes, names),
        checks.whole("seed", seed, 0),
        weigh_by,
    )
    pipeline = Pipeline(Mixture(pipelines, step))
    if kinds == {Samples}:  # They will share batches, and so tasks.
        _ = pipeline.readers
    _ = pipeline.traits
    return kinds.pop()(pipeline)


def _shares(weights: Weights | Schedule | None, names: list[str]) -> Shares:
    if not isinstance(weights, Schedule):
        row = _row("weights", [1] * len(names) if weights is None else weights, names)
        return Shares((0,), (row,))
    rows = tuple(_row(f"weights at {at:,}", row, names) for at, row in weights.weights.items())
    return Shares(tuple(weights.weights), rows, weights.ramp and len(rows) > 1)


def _row(argument: str, weights: Weights, names: list[str]) -> Row:
    shares = checks.amounts(argument, _by_name(argument, weights, names), names)
    if lacking := [name for name in names if name not in shares]:
        raise ValueError(f"{argument} lacks {examples(lacking)}: give 0 to leave a source out")
    if not any(shares.values()):
        raise ValueError(f"{argument} are all 0: give at least one source a share")
    return tuple(shares[name] for name in names)


def _caps(max_passes: Any, names: list[str]) -> dict[str, float]:
    caps = _by_name("max_passes", max_passes, names)
    if not isinstance(caps, Mapping):
        caps = dict.fromkeys(names, caps)
    return checks.amounts("max_passes", {n: c for n, c in caps.items() if c is not None}, names)


def _by_name(argument: str, values: Any, names: list[str]) -> Any:
    """A list or array becomes a dict; anything else stays as it is."""
    if not isinstance(values, list | tuple | np.ndarray):
        return values
    if len(values) != len(names):
        raise ValueError(f"{argument} has {len(values)} entries for {len(names)} sources")
    return dict(zip(names, values, strict=True))
