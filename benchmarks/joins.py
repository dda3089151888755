"""Joining and attaching millions of samples. The shards are links, and their indexes made up."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

import wdsray
from benchmarks import data
from benchmarks.measure import measure
from benchmarks.scale import _forget_peak, _memory
from benchmarks.throughput import Figures
from wdsray.common.arrays import Ints
from wdsray.index.column_parts import ColumnPart
from wdsray.index.folder import IndexFolder
from wdsray.index.shard_index import MEMBER, SCHEMA, ShardIndex
from wdsray.pipeline.planner import Planner

SHARD, SITES, WELLS = 50_000, 4, 384
ON = {"json.plate": "plate", "json.well": "well"}


def _text(prefix: str, numbers: Ints) -> pa.Array:
    digits = pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 9, "0")
    return pc.binary_join_element_wise(prefix, digits, "")


def _places(wells: Ints) -> dict[str, pa.Array]:
    return {"plate": _text("p", wells // WELLS), "well": _text("w", wells % WELLS)}


def _folder(count: int) -> Path:
    return data.ROOT / f"joins-{count}"


def _read(count: int, field: str) -> wdsray.Samples:
    links = data.linked(f"joins-{count}-{field}", [data.template(100)] * (count // SHARD))
    return wdsray.read(links, index_dir=_folder(count))


def generate(count: int) -> Figures:
    """Sample n is a site of well n // SITES. The side shards and the tables are shuffled."""
    rng = np.random.default_rng(0)
    for field, numbers in (("json", np.arange(count)), ("npy", rng.permutation(count))):
        shardset = _read(count, field)._pipeline.root.shards
        folder, member = (
            IndexFolder(shardset),
            {"field": field, "offset": 512, "size": 1, "channel": -1},
        )
        members = pa.repeat(pa.scalar([member], pa.list_(MEMBER)), SHARD)
        for shard, own in zip(
            shardset.storage.list(shardset.urls), numbers.reshape(-1, SHARD), strict=True
        ):
            rows = pa.record_batch([_text("k", own), members], schema=SCHEMA)
            index = ShardIndex(rows, {field: SHARD}, (), shard.id, facts={"packed": False})
            folder.save(folder.index_name(shard), index.to_bytes())
            for name, values in _places(own // SITES).items() if field == "json" else ():
                part = ColumnPart(values.cast(pa.large_string()).dictionary_encode(), {})
                folder.save(folder.column_name(shard, f"json.{name}"), part.to_bytes())
    wells, keys = rng.permutation(count // SITES), rng.permutation(count)
    csv.write_csv(pa.table({**_places(wells), "n": wells}), _folder(count) / "wells.csv")
    csv.write_csv(pa.table({"key": _text("k", keys), "n": keys}), _folder(count) / "keys.csv")
    Planner(KINDS["attach"](count)._pipeline, local=True)  # This writes the summaries.
    Planner(_read(count, "json")._pipeline, list(ON), local=True)
    (_folder(count) / "done").touch()
    return {}


KINDS: dict[str, Callable[[int], wdsray.Samples]] = {
    "two columns": lambda n: _read(n, "json").join(_folder(n) / "wells.csv", on=ON),
    "key": lambda n: _read(n, "json").join(_folder(n) / "keys.csv", on="key"),
    "attach": lambda n: _read(n, "json").attach(_read(n, "npy")),
}


def joining(kind: str, millions: float) -> Figures:
    """Reading the table, opening the indexes and finding every sample's row."""
    count = int(millions * 1_000_000)
    for size in (SHARD, count):
        if not (_folder(size) / "done").exists():
            measure("joins.generate", size)
    len(KINDS[kind](SHARD))  # Imports are not joining.
    before, began = _forget_peak(), time.perf_counter()
    planner = Planner(KINDS[kind](count)._pipeline)
    length = planner.order.length(0)
    seconds, peak = time.perf_counter() - began, _memory("VmHWM") - before
    some = np.arange(0, count, 997)
    if kind == "attach":
        [side] = planner.metadata.leaves[0].rows.sides
        keys = side.catalog.values("__key__", side.places[some])
        right = keys.cast(pa.string()).equals(_text("k", some))
    else:
        expected = some if kind == "key" else some // SITES
        right = np.array_equal(planner.metadata.values("n", some), expected)
    if length != count or not right:
        raise AssertionError(f"{kind} gave {length:,} samples, or the wrong rows")
    return {"seconds": seconds, "bytes": peak / count}
