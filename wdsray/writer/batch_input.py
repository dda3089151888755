"""Batches as the input of a write. One pool reads, maps and encodes them for the whole write.

`map_batches` may drop, add or reorder rows, so positions cannot simply count them. A row's position
has its batch's number in the high bits and its place in the batch below. A shard may end inside a
batch. To go on from there, the whole batch is made again and its earlier rows are passed over.
"""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np

from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask, ranges
from wdsray.errors import DataError
from wdsray.pipeline.pipeline import MapBatchesStep, Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.plan.selection import Selection
from wdsray.reader.request import ReadRequest
from wdsray.reader.result import BatchResult
from wdsray.reader.spec import BatchMap
from wdsray.reader.steps import Gather, Rename
from wdsray.writer.batch_rows import EncodeRows
from wdsray.writer.entries import Encoded, Entry
from wdsray.writer.inputs import Stretch, WriteInput
from wdsray.writer.pipeline_input import PLANNED_SAMPLES, TASK_BYTES, of_plan
from wdsray.writer.write_pool import WritePool

_PLACE_BITS = 32
_TASK_SAMPLES = 256  # Few, since their decoded batches wait in memory for the model.
_POSITION, _EXTRA = (None, "__position__"), (None, "__extra__")  # Joined values of a request.


def of_batches(pipeline: Pipeline) -> WriteInput:
    """The rows of the first epoch's batches, after every `map_batches`."""
    planner = Planner(pipeline.then(MapBatchesStep(BatchMap(_encoder(pipeline)))))
    pool, whole = WritePool.of(planner), planner.order.whole(0)
    sizes = np.empty(0, np.int64) if whole.sizes is None else whole.sizes
    firsts, extra = np.cumsum(sizes) - sizes, _extra_turns(whole)

    def tasks(numbers: Ints) -> Iterator[ReadRequest]:
        request, counts = planner.request(0, numbers), sizes[numbers]
        places = ranges(np.zeros_like(counts), counts)
        positions = np.repeat(numbers << _PLACE_BITS, counts) + places
        request.joined[_POSITION] = arrow.from_numbers(positions)
        is_extra = extra[ranges(firsts[numbers], counts)]
        request.joined[_EXTRA] = arrow.from_numbers(is_extra.astype(np.int64))
        most = min(math.ceil(len(positions) / pool.window()), _TASK_SAMPLES)
        return (request.part(start, stop) for start, stop in request.cuts(TASK_BYTES, most))

    def encode(runs: Iterable[Ints], wanted: range) -> Stretch:
        with closing(pool.read(task for numbers in runs for task in tasks(numbers))) as finished:
            for request, results in finished:
                for rows, result in zip(pairwise(request.bounds), results, strict=False):
                    yield _encoded(request, slice(*rows), result, wanted)

    def stretch(start: int, stop: int) -> Stretch:
        numbers = np.arange(start >> _PLACE_BITS, ((stop - 1) >> _PLACE_BITS) + 1)
        runs = np.array_split(numbers, math.ceil(sizes[numbers].sum() / PLANNED_SAMPLES))
        return encode(filter(len, runs), range(start, stop))

    def at(positions: Ints) -> Stretch:
        return encode([np.unique(positions >> _PLACE_BITS)], range(length))

    length, plan = len(sizes) << _PLACE_BITS, hashlib.sha256()
    for numbers in (whole.ids, sizes, *(whole.marks[name] for name in sorted(whole.marks))):
        plan.update(numbers.astype("<i8").tobytes())
    # What the workers hold, and how many there are, may change between runs.
    maps = [(batch_map.function, list(leaves)) for batch_map, leaves in pipeline.batch_maps()]
    collates = [branch.leaf.recipe.collate for branch in pipeline.branches()]
    source = of_plan(pipeline, planner, [plan.digest(), collates, maps], stretch, at, length)
    return replace(source, planned=int((~extra).sum()), close=pool.close)


def _encoder(pipeline: Pipeline) -> EncodeRows:
    """With what the content steps say of the fields. One with alternatives has no former name."""
    recipes = [branch.leaf.recipe for branch in pipeline.branches()]
    renames = [
        step for recipe in recipes for step in recipe.steps if isinstance(step, Rename | Gather)
    ]
    stored_as: dict[str, str] = {}
    for name in (name for step in renames for name in step.wanted):
        was, *others = {was for recipe in recipes for was in recipe.stored_name(name).split(";")}
        stored_as |= {} if others and "*" not in was else {name: min([was, *others])}
    decoders = (decoder for recipe in recipes for decoder in recipe.decoders)
    options = (one for decoder in decoders for one in (decoder.image, *decoder.named.values()))
    views = {len(option) for option in options if isinstance(option, tuple)}
    return EncodeRows(stored_as, {name for recipe in recipes for name in recipe.joined}, views)


def _extra_turns(whole: Selection) -> Mask:
    """Where `batch_by` reuses a sample that is written at another of its turns."""
    extra = whole.mark("reused") > 0
    if extra.any():  # After take(), a sample may have only extra turns. It is written at the first.
        own_first = np.argsort(extra, kind="stable")
        extra[own_first[np.unique(whole.ids[own_first], return_index=True)[1]]] = False
    return extra


def _encoded(request: ReadRequest, rows: slice, result: BatchResult, wanted: range) -> Encoded:
    """The entries and errors at `wanted` positions, of the batch at some rows of a request."""
    keys, made = request.samples["key"][rows].to_pylist(), result.batch or []
    first = request.joined[_POSITION][rows.start].as_py()

    def place_of(error: DataError) -> int:
        return keys.index(error.key) if error.key in keys else 0

    def with_leaf(error: DataError) -> tuple[int, DataError]:
        row = rows.start + place_of(error)
        shard = request.place(row)["shard"] if error.key in keys else None
        return request.samples["leaf"][row].as_py(), error.at(shard=shard)

    errors = result.errors + [with_leaf(one) for one in made if isinstance(one, DataError)]
    errors = [(leaf, error) for leaf, error in errors if first + place_of(error) in wanted]
    entries = [one for one in made if isinstance(one, Entry)]
    is_written = _is_written(entries, keys, request.joined[_EXTRA][rows].to_pylist())
    entries = [
        one._replace(position=first + place)
        for one, place, written in zip(entries, _places(entries, keys), is_written, strict=True)
        if written and first + place in wanted
    ]
    skipped = [first + place_of(error) for _, error in errors]
    return Encoded.of(replace(result, batch=entries, errors=errors), skipped)


def _places(entries: Sequence[Entry], planned: Sequence[str]) -> list[int]:
    """Rows that follow the plan keep their places in it, whichever samples a run has skipped."""
    rest = enumerate(planned)
    found = [next((place for place, key in rest if key == one.key), -1) for one in entries]
    return [one.position for one in entries] if -1 in found else found


def _is_written(
    entries: Sequence[Entry], planned: Sequence[str], extra: Sequence[int]
) -> Iterator[bool]:
    """For each entry, False if it is from an extra turn."""
    reused = {key for key, is_extra in zip(planned, extra, strict=True) if is_extra}
    turns = Counter(key for key, is_extra in zip(planned, extra, strict=True) if not is_extra)
    for one in entries:
        yield one.key not in reused or turns[one.key] > 0
        turns[one.key] -= 1
