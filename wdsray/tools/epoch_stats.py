"""The figures of `wdsray plan`, worked out from the index alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import isfinite
from typing import Any, TypeVar, get_args

import numpy as np
import pyarrow as pa

from wdsray.api.batches import Batches
from wdsray.common import arrow, checks
from wdsray.common.arrays import Floats, Ints
from wdsray.errors import WdsrayError
from wdsray.pipeline.batch_labels import batch_labels
from wdsray.pipeline.planner import Planner
from wdsray.plan.batch_by import BatchByStep
from wdsray.plan.batch_by_length import BatchByLengthStep
from wdsray.plan.batch_by_shape import BatchByShapeStep, aspect_ratios
from wdsray.plan.batch_packed import BatchPackedStep
from wdsray.plan.groups import encode, group_codes
from wdsray.plan.ranks import Position, RankSpec, Tail
from wdsray.plan.regroup import lengths_of
from wdsray.plan.selection import ROW_BITS, Selection
from wdsray.plan.step import BatchStep

S = TypeVar("S", bound=BatchStep)
T = TypeVar("T")

_PLOTTED = 400  # The most batches in a series.
_STRETCHES = 40  # A source's share is plotted for this many parts of the epoch.


def measure(
    batches: Batches,
    ranks: int,
    tail: Tail,
    epoch: int,
    group: Sequence[str],
    length: str | None,
    drift: str | None,
) -> dict[str, Any]:
    """The result of `wdsray.tools.plan.plan`, which describes the arguments."""
    checks.whole("ranks", ranks)
    checks.one_of("tail", tail, get_args(Tail))
    group = list(group or _shared(batches, BatchByStep, lambda step: step.columns) or ())
    length = length or _shared(batches, BatchByLengthStep, lambda step: step.column)
    planner = batches._open("a plan", epoch, [*group, *filter(None, [length, drift])])
    picks = planner.order.whole(epoch)
    if picks.sizes is None or not len(picks.ids):
        raise WdsrayError(f"Epoch {epoch} has no batches: no sample is left by {batches!r}")
    ids, sizes, facts = picks.ids, picks.sizes, planner.metadata
    batch = np.repeat(np.arange(len(sizes)), sizes)
    series: dict[str, np.ndarray] = {"batch": np.arange(len(sizes)), "size": sizes}
    result: dict[str, Any] = {
        "pipeline": batches._pipeline.describe(),
        "epoch": epoch,
        "samples": int((picks.mark("start") == 0).sum()),
        "distinct_samples": len(np.unique(ids)),
        "reused_samples": int(picks.mark("reused").sum()),
        "skipped": {"samples": planner.failures.samples, "shards": planner.failures.shards},
        "batches": len(sizes),
        "batch_size": {"min": int(sizes.min()), "mean": sizes.mean(), "max": int(sizes.max())},
        **_dealt(planner, sizes, ranks, tail, epoch),
        "sources": _sources(planner, ids[picks.mark("start") == 0], epoch),
        "purity": None,
        "padding": None,
        "packing": None,
        "bucketing": None,
    }
    if "row" in picks.marks:
        result["packing"], series["fill"] = _packing(planner, picks, batch, ranks)
        result["packing"]["limits"] = _limits(planner, picks, batch)
    if "height" in picks.marks:
        result["bucketing"] = _bucketing(planner, picks, batch)
    if group:
        pair_batch, counts = _pairs(batch, group_codes(facts, group, ids, "keep") + 1)
        largest = np.zeros_like(sizes)
        np.maximum.at(largest, pair_batch, counts)
        series["purity"] = largest / sizes
        pure, share = int((largest == sizes).sum()), largest.sum() / len(ids)
        result["purity"] = {"columns": group, "share": share, "pure_batches": pure}
    if length and not result["packing"]:  # Packed batches have a fill, not padding.
        lengths = arrow.to_floats(facts.values(length, ids))
        if lengths is None or not np.isfinite(lengths).all():
            raise WdsrayError(f"To measure padding, {length!r} must be a number in every sample")
        padded = np.maximum.reduceat(lengths, np.cumsum(sizes) - sizes) * sizes
        waste = padded - np.bincount(batch, lengths)
        series["padding"] = waste / np.where(padded, padded, 1)
        result["padding"] = {"column": length, "share": waste.sum() / (padded.sum() or 1)}
    column = facts.values(drift, ids) if drift else pa.array(_positions(planner, ids))
    result["drift"] = {"column": drift, "value": drift_of(column, batch)}
    if (numbers := arrow.to_floats(column)) is not None and np.isfinite(numbers).all():
        series["mean"] = np.bincount(batch, numbers) / sizes
        result["drift"] |= {"mean": numbers.mean(), "deviation": numbers.std()}
    shown = np.unique(np.linspace(0, len(sizes) - 1, _PLOTTED).round().astype(int))
    lines = {name: line[shown].tolist() for name, line in series.items()}
    groups = [label.group for label in batch_labels(planner, epoch, np.arange(len(sizes)))]
    named = any(group is not None for group in groups)
    return result | {"series": lines, "groups": list(map(_plain, groups)) if named else None}


def drift_of(column: pa.Array, batch: Ints) -> float | None:
    """The variance of batch means over that of a perfect shuffle, which gives 1 on average.

    Batches count by their sizes. Values that are not numbers count as one-hot vectors, and gaps
    are left out. None if there is one batch only, or one value.
    """
    numbers = arrow.to_floats(column)
    codes = encode(column)[0] if numbers is None else np.where(np.isfinite(numbers), 0, -1)
    batch, codes, known = batch[codes >= 0], codes[codes >= 0], codes >= 0
    sizes, total = np.bincount(batch), len(batch)
    if (filled := np.count_nonzero(sizes)) < 2:
        return None
    if numbers is None:
        pair_batch, counts = _pairs(batch, codes)
        overall = np.square(np.bincount(codes), dtype=float).sum() / total
        between, spread = (counts**2 / sizes[pair_batch]).sum() - overall, total - overall
    else:
        centred = numbers[known] - numbers[known][0]  # First, so that a constant gives exactly 0.
        centred -= centred.mean()
        between = (np.bincount(batch, centred) ** 2 / np.maximum(sizes, 1)).sum()
        spread = (centred**2).sum()
    return float(between / (filled - 1) / (spread / (total - 1))) if spread else None


def _shared(batches: Batches, kind: type[S], option: Callable[[S], T]) -> T | None:
    """An option of a batch step, if all sources have that step and agree on it."""
    found = {next(map(option, branch.find(kind)), None) for branch in batches._pipeline.branches()}
    return found.pop() if len(found) == 1 else None


def _plain(group: Any) -> Any:
    if isinstance(group, list | tuple):
        return list(map(_plain, group))
    exact = isinstance(group, str | int | None) or (isinstance(group, float) and isfinite(group))
    return group if exact else str(group)


def _packing(
    planner: Planner, picks: Selection, batch: Ints, ranks: int
) -> tuple[dict[str, Any], Floats]:
    """The figures of the packed batches, and each batch's fill. One that is not packed has 0."""
    steps = [branch.find(BatchPackedStep) for branch in planner.pipeline.branches()]
    room = np.array([sum(step.length * step.rows for step in own) for own in steps])
    places = room[picks.ids[np.diff(batch, prepend=-1) > 0] >> ROW_BITS]
    items = (picks.mark("stop") - picks.mark("start")).astype(float)
    used, costs = np.bincount(batch, items), np.bincount(batch, items**2)
    firsts = np.arange(0, len(costs), ranks)
    slowest = np.maximum.reduceat(costs, firsts) @ np.diff(firsts, append=len(costs))
    figures = {
        "items": int(used.sum()),
        "places": int(places.sum()),
        "fill": used.sum() / places.sum(),
        "cuts": int((picks.mark("start") > 0).sum()),
        "balance": costs.sum() / slowest if slowest else 1.0,
    }
    return figures, used / np.maximum(places, 1)


def _served(planner: Planner, kind: type[S], ids: Ints) -> Iterator[tuple[S, Ints]]:
    """Each distinct step of a kind that batches some of the samples, and their places."""
    steps = [next(iter(branch.find(kind)), None) for branch in planner.pipeline.branches()]
    for step in dict.fromkeys(filter(None, steps)):
        if len(places := np.flatnonzero(np.array([own == step for own in steps])[ids >> ROW_BITS])):
            yield step, places


def _limits(planner: Planner, picks: Selection, batch: Ints) -> list[dict[str, Any]]:
    """For each limit, what the rows hold of it. `rows` counts them by the tenths that they use."""
    found = []
    for step, places in _served(planner, BatchPackedStep, picks.ids):
        batches, numbers = np.unique(batch[places], return_inverse=True)
        rows = numbers * step.rows + picks.mark("row")[places]
        for column, limit in step.limits:
            amounts = lengths_of(planner.metadata, column, picks.ids[places], step.method)
            sums = np.bincount(rows, amounts, len(batches) * step.rows)
            tenths = np.ceil(10 * sums / limit).clip(1, 10).astype(int) - 1
            found.append(
                {
                    "column": column,
                    "limit": limit,
                    "fill": sums.mean() / limit,
                    "max": sums.max(),
                    "rows": np.bincount(tenths, minlength=10).tolist(),
                }
            )
    return found


def _bucketing(planner: Planner, picks: Selection, batch: Ints) -> dict[str, Any]:
    """`cropped` is the mean share of an image that the largest crop of its shape leaves out."""
    buckets, firsts = [], np.diff(batch, prepend=-1) > 0
    for step, places in _served(planner, BatchByShapeStep, picks.ids):
        ratios = aspect_ratios(planner.metadata, step, picks.ids[places])
        heights, widths = (picks.mark(side)[places] for side in ("height", "width"))
        for height, width in step.buckets:
            own = (heights == height) & (widths == width)
            stretch = ratios[own] * height / width
            cropped = 1 - np.minimum(stretch, 1 / stretch)
            buckets.append(
                {
                    "shape": [height, width],
                    "samples": len(cropped),
                    "batches": int(firsts[places[own]].sum()),
                    "cropped": cropped.mean() if len(cropped) else 0.0,
                    "most_cropped": cropped.max(initial=0),
                }
            )
    samples, shares = ([bucket[name] for bucket in buckets] for name in ("samples", "cropped"))
    return {"cropped": np.average(shares, weights=samples), "buckets": buckets}


def _dealt(planner: Planner, sizes: Ints, ranks: int, tail: Tail, epoch: int) -> dict[str, Any]:
    rank_specs = (RankSpec(rank, ranks, tail) for rank in range(ranks))
    dealt = [rank_spec.deal(planner.order, Position(epoch), len(sizes)) for rank_spec in rank_specs]
    own = [steps.numbers[~steps.padding] for steps in dealt]
    return {
        "tail": tail,
        "steps": max(len(steps.numbers) for steps in dealt),
        "padded_steps": sum(int(steps.padding.sum()) for steps in dealt),
        "dropped_batches": len(sizes) - sum(map(len, own)),
        "dropped_samples": int(sizes.sum() - sum(sizes[numbers].sum() for numbers in own)),
        "ranks": [
            {"steps": len(steps.numbers), "samples": int(sizes[numbers].sum())}
            for steps, numbers in zip(dealt, own, strict=True)
        ],
    }


def _sources(planner: Planner, ids: Ints, epoch: int) -> dict[str, Any]:
    order, leaves = planner.order, ids >> ROW_BITS
    if not order.mixed:
        return {}
    passes = order.passes_at(epoch, order.length(epoch)) - order.passes_at(epoch, 0)
    sources = {}
    for source, made in zip(order.sources, passes.tolist(), strict=True):
        own = (source.leaves.start <= leaves) & (leaves < source.leaves.stop)
        stretches = np.array_split(own, min(_STRETCHES, len(own)))
        sources[source.name] = {
            "samples": int(own.sum()),
            "share": own.mean(),
            "passes": made,
            "share_over_time": [stretch.mean() for stretch in stretches],
        }
    return sources


def _positions(planner: Planner, ids: Ints) -> Floats:
    """Where each sample lies in its own source's shards, from 0 to 1."""
    positions = np.empty(len(ids))
    for leaf, rows, places in planner.metadata.by_leaf(ids):
        positions[places] = (leaf.stored(rows) + 0.5) / len(leaf.catalog)
    return positions


def _pairs(batch: Ints, codes: Ints) -> tuple[Ints, Ints]:
    """For each code that occurs in a batch: that batch, and how often."""
    base = int(codes.max()) + 1
    pairs, counts = np.unique(batch * base + codes, return_counts=True)
    return pairs // base, counts
