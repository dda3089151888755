"""`mix`: several pipelines as one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar, get_args

from wdsray import checks
from wdsray.batches import Batches
from wdsray.errors import examples
from wdsray.pipeline.mixture import Mixture
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.mix import Stop
from wdsray.readers import Readers
from wdsray.samples import Samples

Mixable = TypeVar("Mixable", Samples, Batches)


def mix(
    sources: Mapping[str, Mixable],
    weights: Mapping[str, float] | None = None,
    stop: Stop = "first_exhausted",
    max_passes: Mapping[str, float] | float | None = None,
    seed: int = 0,
) -> Mixable:
    """Interleave `Samples`, or `Batches`, so that the shares hold over every short stretch.

    Each pass through a source has a new order. In the next epoch, a source that was cut short
    goes on where it stopped.

    Args:
        sources: The pipelines by name, which is their `__source__` and their key in `info.passes`.
        weights: Each source's share. Without them, the sources take turns.
        stop: An epoch ends when one source has made a pass ("first_exhausted"), when all have
            ("all_exhausted"), when every item has come once
            ("all_exhausted_without_replacement"), or "never".
        max_passes: Caps, at which sources drop out; the epoch ends with the last. A source
            without one makes one pass, or keeps going under "all_exhausted" and "never".
        seed: Changes the order within every source, but for an unshuffled one's first pass.
    """
    if not isinstance(sources, Mapping) or not sources:
        raise TypeError("mix(): give a dict from names to Samples or Batches, such as {'a': a}")
    kinds, names = {type(source) for source in sources.values()}, list(sources)
    if kinds not in ({Samples}, {Batches}):
        found = examples(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"mix(): the sources must be all Samples or all Batches, not {found}")
    if bad := [name for name in names if not isinstance(name, str) or not name]:
        raise TypeError(f"mix(): the sources' names must be text, not {examples(bad)}")
    shares = checks.amounts(
        "weights", dict.fromkeys(names, 1) if weights is None else weights, names
    )
    if lacking := [name for name in names if name not in shares]:
        raise ValueError(f"weights lacks {examples(lacking)}: give 0 to leave a source out")
    if not any(shares.values()):
        raise ValueError("weights are all 0: give at least one source a share")
    if max_passes is not None and not isinstance(max_passes, Mapping):
        max_passes = dict.fromkeys(names, max_passes)
    mixture = Mixture(
        {name: source._pipeline for name, source in sources.items()},
        {name: shares[name] for name in names},
        checks.one_of("stop", stop, get_args(Stop)),
        checks.amounts("max_passes", max_passes or {}, names),
        checks.whole("seed", seed, 0),
    )
    pipeline = Pipeline(mixture)
    chosen = [b.leaf.readers for b in pipeline.branches() if b.leaf.readers != Readers()]
    if any(readers != chosen[0] for readers in chosen):
        raise ValueError("mix(): one task reads all sources, so give them the same readers=")
    _ = pipeline.traits
    return kinds.pop()(pipeline)
