"""The figures of `wdsray inspect`, from the index and from a few samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from wdsray.api.samples import Samples
from wdsray.columns.indexed import IndexedSource
from wdsray.common import arrow
from wdsray.common.arrays import Ints, by_label
from wdsray.errors import DataError, WdsrayError
from wdsray.media import metadata
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.decoder import Decoder
from wdsray.media.values import NeedsPickle, kind_of
from wdsray.pipeline.planner import Planner
from wdsray.plan.groups import encode
from wdsray.plan.selection import Selection
from wdsray.reader.decode_step import Decode
from wdsray.reader.read import read_locally
from wdsray.reader.steps import apply
from wdsray.tools import contact_sheet
from wdsray.tools.problems import Problems

_ROWS = 1 << 18
_EXAMPLES = 3
_DECODED_FIELDS = 64


@dataclass
class _Field:
    """The samples that have a field and its size in each, with an array for each `_ROWS` rows."""

    ids: list[Ints] = field(default_factory=list)
    sizes: list[Ints] = field(default_factory=list)


class Inventory:
    """The samples of one `read`. Bad ones that it meets are gathered in `problems`."""

    def __init__(self, samples: Samples, columns: Sequence[str]) -> None:
        self.problems, self._columns = Problems(), columns
        self._planner = Planner(self.problems.watch(samples)._pipeline, columns)
        [self._leaf] = self._planner.metadata.leaves
        self._ids = np.sort(self._planner.order.whole(0).ids)
        self._limits = self._leaf.leaf.shards.limits
        self._fields = dict(sorted(_fields(self._leaf, self._ids).items()))
        self._of_lines = self._leaf.line_keys

    def totals(self) -> dict[str, Any]:
        sizes = [shard.size for shard in self._leaf.catalog.shards]
        starts = np.searchsorted(self._ids, self._leaf.shard_starts)
        return {
            "shards": len(sizes),
            "bytes": sum(sizes) or None,  # A pipe has no size.
            "samples": len(self._ids),
            "samples_per_shard": _spread(np.diff(starts)),
            "ignored_files": self._leaf.catalog.summary.ignored,
        }

    def fields(self, allow_pickle: bool) -> dict[str, Any]:
        """Each field's type and sizes, its first value, and the samples that lack it."""
        leaf, problems, described = self._leaf, self.problems, {}
        decoder = Decoder(
            allow_pickle=allow_pickle, limits=self._limits, audio=Audio(), video=Video(frames=1)
        )
        decode = Decode(decoder)
        channels = {name: own for one in leaf.catalogs for name, own in one.channels.items()}
        for number, (name, found) in enumerate(self._fields.items()):
            having, sizes = np.concatenate(found.ids), np.concatenate(found.sizes)
            lacking = np.setdiff1d(self._ids, having, assume_unique=True)
            keys = leaf.values("__key__", lacking[:_EXAMPLES]).to_pylist() if len(lacking) else []
            first = _stored(self._planner, having[:1], problems) if number < _DECODED_FIELDS else ()
            in_lines = name in self._of_lines
            described[name] = {
                "type": "JSON value" if in_lines else kind_of(name) or "bytes",
                "example": next((_example(decode, name, s, problems) for _, s in first), None),
                "channels": channels.get(name),
                "samples": len(having),
                "missing": len(lacking),
                "missing_from": keys,
                "bytes": None if in_lines else {**_spread(sizes), "total": int(sizes.sum())},
            }
        return described

    def value_counts(self, top: int) -> dict[str, Any]:
        columns = self._columns if len(self._ids) else ()
        return {name: _counts(self._leaf.values(name, self._ids), top) for name in columns}

    def draw(self, path: str) -> None:
        """Save a contact sheet, with the columns' values as captions."""
        files = (name for name in self._fields if name not in self._of_lines)
        pictured = [name for name in files if kind_of(name) in ("image", "video")]
        if not pictured:
            raise WdsrayError("A contact sheet needs images or videos, and these samples have none")
        having = np.concatenate([ids for name in pictured for ids in self._fields[name].ids])
        chosen, tiles = contact_sheet.choose(np.unique(having)), []
        for number, sample in _stored(self._planner, chosen, self.problems):
            values = {name: self._leaf.values(name, np.array([number])) for name in self._columns}
            captions = [f"{name}: {arrow.to_python(value)[0]}" for name, value in values.items()]
            tiles.append((sample, next(name for name in pictured if name in sample), captions))
        contact_sheet.draw(tiles, self._limits, path, self.problems)


def _fields(leaf: IndexedSource, ids: Ints) -> dict[str, _Field]:
    fields: dict[str, _Field] = {}
    for rows, lists, wanted in _members(leaf, ids):
        members, owners = lists.flatten(), np.repeat(rows, lists.value_lengths().to_numpy())
        (codes, names), sizes = encode(members.field("field")), members.field("size").to_numpy()
        for code, places in by_label(codes):
            if wanted is not None and names[code].as_py() not in wanted:
                continue
            # A field with channels has several members in one sample.
            having, firsts = np.unique(owners[places], return_index=True)
            found = fields.setdefault(names[code].as_py(), _Field())
            found.ids.append(having)
            found.sizes.append(np.add.reduceat(sizes[places], firsts))
    return fields


def _members(
    leaf: IndexedSource, ids: Ints
) -> Iterator[tuple[Ints, pa.Array, Sequence[str] | None]]:
    """Samples, their tar members, and for attached shards the fields that are taken from them."""
    for start in range(0, len(ids), _ROWS):
        rows = ids[start : start + _ROWS]
        yield rows, leaf.catalog.locate(leaf.stored(rows), None)["members"], None
        for side in leaf.rows.sides:
            places = side.places[rows - leaf.rows.first]
            if (found := places >= 0).any():
                yield rows[found], side.catalog.locate(places[found], None)["members"], side.fields


def _stored(planner: Planner, ids: Ints, problems: Problems) -> Iterator[tuple[int, Any]]:
    """Fetch a few samples in this process, so that no worker has to start for them."""
    request = planner.request_for(Selection(ids), np.zeros(len(ids), np.uint64))
    for sample, result in zip(ids.tolist(), read_locally(planner.spec, request), strict=True):
        if result.fatal:
            raise result.fatal
        for _, error in result.errors:
            problems.add(error)
        if result.keys:
            yield sample, result.batch[0]


def _example(decode: Decode, name: str, sample: dict[str, Any], problems: Problems) -> str:
    try:
        decoded = apply([decode], {name: sample[name]}, 0, {})
        if (
            kind_of(name) == "video"
            and isinstance(data := sample[name], bytes)
            and f"{name}.times" in decoded
        ):
            frames, seconds = (
                metadata.extract(name, data, (fact,), decode.decoder.limits)
                for fact in ("frames", "duration")
            )
            return f"uint8 {(frames, *decoded[name].shape[1:])}, {seconds:,.1f} s"
    except DataError as error:
        if not isinstance(error, NeedsPickle):
            problems.add(error.at(shard=sample["__url__"], key=sample["__key__"]))
        return f"not decoded: {error.problem}"
    except WdsrayError as error:  # An extra is not installed.
        return f"not decoded: {error}"
    value, rate = decoded[name], decoded.get(f"{name}.rate")
    if hasattr(value, "shape"):
        return f"{value.dtype} {tuple(value.shape)}" + (f" at {rate:,} Hz" if rate else "")
    text = repr(value[:100] if isinstance(value, bytes | str) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _counts(column: pa.Array, top: int) -> dict[str, Any]:
    codes, distinct = encode(arrow.decoded(column))
    counts = np.bincount(codes[codes >= 0], minlength=len(distinct))
    commonest = np.argsort(-counts, kind="stable")[:top]
    shown = arrow.to_python(distinct.take(commonest)) if len(distinct) else []
    numeric = len(distinct) and (pa.types.is_integer(column.type) or column.type == pa.float64())
    return {
        "distinct": len(distinct),
        "missing": int((codes < 0).sum()),
        "range": _spread(arrow.to_numpy(column.filter(codes >= 0))) if numeric else None,
        "counts": [
            {"value": value, "samples": count}
            for value, count in zip(shown, counts[commonest].tolist(), strict=True)
        ],
    }


def _spread(numbers: np.ndarray) -> dict[str, float]:
    return {"min": numbers.min().item(), "mean": numbers.mean().item(), "max": numbers.max().item()}
