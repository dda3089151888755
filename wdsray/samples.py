"""`Samples`: the steps that choose, order, change and batch samples."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from wdsray import checks
from wdsray.batches import Batches
from wdsray.codecs.decoder import Decoder
from wdsray.errors import examples
from wdsray.pipeline import join
from wdsray.pipeline.chain import Chain
from wdsray.pipeline.description import ShardSource, call
from wdsray.plan import batch, batch_by, batch_by_length, batch_with, resample, shuffle, window
from wdsray.plan.groups import Missing
from wdsray.plan.order import everything
from wdsray.plan.ranks import RankSpec
from wdsray.plan.subset import HasRow, Matches, Share, Subset
from wdsray.reader.request import CHUNK, SourceSpec, pickled
from wdsray.transforms import steps as content
from wdsray.transforms.collate import collate as default_collate
from wdsray.transforms.fields import FieldName
from wdsray.transforms.recipe import Collate

if TYPE_CHECKING:
    import pandas as pd
    import ray.data

    from wdsray.transforms.crops import Transform

Columns = str | Sequence[str]
_CHOICES = ("error", "drop", "keep")


class Samples(Chain):
    """Samples from `wdsray.read` or `wdsray.mix`. Each step returns a new object.

    A column is a small value of each sample: a field ("cls"), a path into a JSON field
    ("json.plate.id"), a fact from a header ("wav.duration"), a joined column, "__key__", "__url__"
    or "__source__".
    """

    # Order steps: these work on the index.

    def join(
        self,
        table: Any,
        on: str,
        *,
        columns: Columns | None = None,
        missing: Missing = "error",
        duplicates: join.Duplicates = "error",
        separator: str | None = None,
        decimal: str | None = None,
    ) -> Samples:
        """Add a table's columns, as columns and as fields. The table is read now.

        Args:
            table: The path or URL of a CSV, TSV or Parquet file, or a pandas or Arrow table.
            on: Its column that holds the samples' keys.
            columns: The columns to add; by default, all the others.
            missing: For samples with no row: "error", "drop" them, or "keep" them with None.
            duplicates: For keys in several rows: "error", "drop" those rows, or "keep" the first.
            separator: A text file's separator, where it cannot be told.
            decimal: Its decimal mark, likewise.
        """
        checks.one_of("missing", missing, _CHOICES)
        checks.one_of("duplicates", duplicates, _CHOICES)
        wanted = None if columns is None else checks.names("columns", columns, empty=True)
        leaves = [branch.leaf for branch in self._pipeline.branches()]
        dialect = {"separator": separator, "decimal": decimal}
        loaded = join.load(table, leaves[0].shards.storage, on, wanted, duplicates, **dialect)
        earlier = {name for leaf in leaves for other in leaf.joins for name in other.columns}
        if twice := earlier & loaded.columns.keys():
            raise ValueError(f"join(): {examples(twice)} is joined already; choose with columns=")
        pipeline = self._pipeline.each_leaf(lambda leaf: replace(leaf, joins=(*leaf.joins, loaded)))
        added = content.AddColumns(tuple(loaded.columns))
        keep = HasRow(
            loaded.name, loaded.row_column, examples(loaded.keys[:4].to_pylist(), 3), missing
        )
        text = call("join", table=loaded.digest, missing=missing)
        return Samples(pipeline.with_content("join", lambda _: added))._then(
            text, Subset, keep=keep
        )

    def where(self, column: str, test: Any) -> Samples:
        """Keep samples by a column's value.

        `test` is a value, a collection of values, or a function from the column, as one NumPy
        array, to an array of booleans.
        """
        [column] = checks.names("column", [column])
        shown: Any = "function"
        if not callable(test):
            many = isinstance(test, Collection) and not isinstance(test, str | bytes)
            items = list(test) if many else [test]
            test = frozenset(
                item.item() if isinstance(item, np.generic) else item for item in items
            )
            shown = sorted(test, key=lambda value: json.dumps(value, default=str))
        return self._then(
            call("where", column, shown), Subset, [column], keep=Matches(column, test)
        )

    def split(
        self, shares: Mapping[str, float], by: Columns | None = None, seed: int = 0
    ) -> dict[str, Samples]:
        """Divide the samples by a stable hash of their keys, or of `by`, whose groups stay whole.

        Adding or moving shards moves no sample to another part. Shares are met on average.
        """
        shares, seed = checks.amounts("shares", shares), checks.whole("seed", seed, 0)
        columns = ("__key__",) if by is None else checks.names("by", by)
        edges = [0.0, *accumulate(shares.values())]
        if not edges[-1]:
            raise ValueError("split(): give at least one part a share above 0")
        # A part that is split again needs another hash, since it holds one range of the first.
        depth = max(sum(s.name == "split" for s in b.steps) for b in self._pipeline.branches())
        parts = {}
        for name, (low, high) in zip(shares, pairwise(e / edges[-1] for e in edges), strict=True):
            text = call("split", round(low, 9), round(high, 9), by=columns, seed=seed)
            parts[name] = self._then(
                text, Subset, columns, keep=Share(name, columns, low, high, seed, depth)
            )
        return parts

    def shuffle(self, *buffer: Any, seed: int = 0) -> Samples:
        """A uniform permutation of everything, or of each `window`, new on each pass."""
        if buffer:
            raise TypeError(
                f"shuffle({buffer[0]!r}): there is no buffer to size. shuffle() permutes all "
                f"samples; to bound memory and keep reads long, use window({buffer[0]!r}).shuffle()"
            )
        seed = checks.whole("seed", seed, 0)
        return self._then(call("shuffle", seed=seed), shuffle.Shuffle, seed=seed)

    def window(self, samples: int, *, run: int | None = None) -> Samples:
        """Let later steps see this many samples at a time, as runs spread evenly over all shards.

        A later `shuffle` draws the runs and permutes each window. A run is `run` neighbouring
        samples, and is fetched in one request. By default it is 32, or less in a window under 256.
        """
        samples, run = checks.whole("samples", samples), checks.whole_or_none("run", run)
        return self._then(call("window", samples, run=run), window.window, samples=samples, run=run)

    def resample(
        self, *, seed: int = 0, balance: Columns | None = None, missing: Missing = "error"
    ) -> Samples:
        """Endless draws with replacement. With `balance`, each of its values is equally likely."""
        seed = checks.whole("seed", seed, 0)
        checks.one_of("missing", missing, _CHOICES)
        columns = () if balance is None else checks.names("balance", balance)
        text = call("resample", seed=seed, balance=columns, missing=missing if columns else None)
        return self._then(
            text, resample.Resample, columns, seed=seed, balance=columns, missing=missing
        )

    # Content steps: these run in Ray tasks, one sample in and one out.

    def decode(
        self,
        *,
        image: str | Transform = "native",
        codecs: Mapping[str, Callable[[bytes], Any]] | None = None,
        allow_pickle: bool = False,
    ) -> Samples:
        """Decode each field by its extension. An unknown type stays bytes.

        Args:
            image: "native" keeps every bit and channel. Or "rgb", "gray", "pil", or a fused
                transform from `wdsray.image`.
            codecs: Your own functions from bytes to a value, by field name or extension.
            allow_pickle: Whether to load pickles, which can run any code.
        """

        def step(leaf: ShardSource) -> content.Decode:
            return content.Decode(Decoder(image, codecs, allow_pickle, leaf.shards.limits))

        return Samples(self._pipeline.with_content("decode", step))

    def select(self, *fields: str) -> Samples:
        """Keep these fields, with None where a sample lacks one. The others are not fetched.

        "jpg;png" takes whichever a sample has, under the first name.
        """
        return self._content("select", content.Select(_wanted(fields)))

    def rename(self, **fields: str) -> Samples:
        """Give fields new names, as in `rename(image="jpg;png")`. They still decode by type."""
        wanted = dict(zip(fields, _wanted(list(fields.values())), strict=True))
        return self._content("rename", content.Rename(wanted))

    def to_tuple(self, *fields: str) -> Samples:
        """Turn each sample into a tuple of these fields. The others are not fetched."""
        return self._content("to_tuple", content.ToTuple(_wanted(fields)))

    def map(self, fn: Callable[[Any], Any]) -> Samples:
        """Apply a function to each sample.

        The global generators of Python, NumPy and torch are seeded from the sample's place in the
        plan, so random augmentations repeat exactly.
        """
        return self._content("map", content.Map(checks.function("fn", fn)))

    def _content(self, name: str, step: content.ContentStep) -> Samples:
        return Samples(self._pipeline.with_content(name, lambda _: step))

    # Batch steps. `collate` turns a list of samples into a batch; the default is `wdsray.collate`.

    def batch(
        self, size: int, drop_last: bool = False, *, collate: Collate | None = None
    ) -> Batches:
        """Batches of a fixed size."""
        size, drop_last = checks.whole("size", size), bool(drop_last)
        text = call("batch", size, drop_last=drop_last)
        return self._collated(collate)._then(text, batch.Batch, size=size, drop_last=drop_last)

    def batch_by(
        self,
        column: Columns,
        size: int | None = None,
        drop_last: bool = False,
        *,
        missing: Missing = "error",
        collate: Collate | None = None,
    ) -> Batches:
        """One group per batch: all of it, or pieces of `size`.

        After `shuffle`, the batches come in a new random order on each pass. Samples without a
        value are an "error", or you "drop" them, or "keep" them as one more group.
        """
        columns, size = checks.names("column", column), checks.whole_or_none("size", size)
        if drop_last and size is None:
            raise ValueError("batch_by(drop_last=True) drops short pieces, so it needs size=")
        checks.one_of("missing", missing, _CHOICES)
        options = {"size": size, "drop_last": bool(drop_last), "missing": missing}
        text = call("batch_by", *columns, **options)
        return self._collated(collate)._then(
            text, batch_by.BatchBy, columns, columns=columns, **options
        )

    def batch_by_length(
        self,
        column: str,
        budget: float,
        max_size: int | None = None,
        *,
        collate: Collate | None = None,
    ) -> Batches:
        """Samples of similar length, so that longest x count <= budget.

        Membership varies by pass. A sample that is over the budget alone follows `on_error`.
        """
        [column], budget = checks.names("column", [column]), checks.amount("budget", budget)
        options = {"budget": budget, "max_size": checks.whole_or_none("max_size", max_size)}
        text, make = call("batch_by_length", column, **options), batch_by_length.BatchByLength
        return self._collated(collate)._then(text, make, [column], column=column, **options)

    def batch_with(
        self, sampler: Any, columns: Columns = (), *, seed: int = 0, collate: Collate | None = None
    ) -> Batches:
        """Batches from your own sampler, whose indexes are the rows of `metadata`.

        `sampler` is an iterable of index lists, or a function from `metadata(*columns)` to one.
        In each epoch a fresh copy of it runs with seeded generators, after `set_epoch`.
        """
        if isinstance(sampler, Iterator) or not (callable(sampler) or hasattr(sampler, "__iter__")):
            raise TypeError(
                f"batch_with({sampler!r:.80}): give something that can be iterated in every "
                "epoch, or a function of the metadata frame that returns or yields the batches"
            )
        columns, seed = checks.names("columns", columns, empty=True), checks.whole("seed", seed, 0)
        options = {"columns": columns, "seed": seed}
        text, make = call("batch_with", **options), batch_with.BatchWith
        return self._collated(collate)._then(text, make, columns, sampler=sampler, **options)

    def _collated(self, collate: Collate | None) -> Batches:
        chosen = checks.function("collate", collate or default_collate)
        change = lambda leaf: replace(leaf, recipe=replace(leaf.recipe, collate=chosen))  # noqa: E731
        return Batches(self._pipeline.each_leaf(change))

    # Using the samples.

    def metadata(self, *columns: str) -> pd.DataFrame:
        """`__key__`, `__url__`, `__source__` and the columns: row i is sample i of epoch 0."""
        planner = self._open("metadata()", 0, checks.names("columns", columns, empty=True))
        return planner.facts.frame(columns, everything(planner.order, 0).ids)

    def to_ray(self, epoch: int = 0) -> ray.data.Dataset:
        """One epoch with one row for each sample. With no order step it streams, with no index."""
        from wdsray.ray_data import datasets

        leaf = self._pipeline.root
        if self._pipeline.steps or not isinstance(leaf, ShardSource):
            return self._chunks()._dataset(epoch, datasets.sample_blocks)
        origins = pickled([SourceSpec(leaf.shards.storage, leaf.recipe, None)])
        epoch = checks.whole("epoch", epoch, 0)
        return datasets.streamed(leaf.shards, origins, leaf.policy, leaf.readers, epoch)

    def __iter__(self) -> Iterator[Any]:
        """The samples of the first epoch, in order."""
        from wdsray.loader.loader import Loader
        from wdsray.loader.tensors import Converter

        rank_spec, converter = RankSpec(0, 1, "uneven"), Converter("numpy", None, None)
        with Loader(self._chunks()._pipeline, rank_spec, converter, None, epochs_ahead=0) as loader:
            for chunk in loader:
                yield from chunk

    def _chunks(self) -> Batches:
        """Lists of consecutive samples, which is how they travel."""
        return Batches(self._pipeline)._then(call("batch", CHUNK), batch.Batch, size=CHUNK)


def _wanted(fields: Sequence[str]) -> tuple[FieldName, ...]:
    return tuple(map(FieldName, checks.names("fields", fields)))
