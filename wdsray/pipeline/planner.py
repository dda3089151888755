"""Opens a pipeline, and turns stretches of its plan into requests for the reader."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from wdsray.columns import missing_columns, requests
from wdsray.columns.indexed import IndexedSource, open_sources
from wdsray.columns.lookup import IndexedMetadata
from wdsray.columns.read_rows import PARENT
from wdsray.common import seeds
from wdsray.common.arrays import Ints
from wdsray.common.caching import cached_property
from wdsray.errors import SampleError, WdsrayError, examples
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.order import Order
from wdsray.plan.selection import Selection
from wdsray.plan.split import refuse_torn_groups
from wdsray.plan.step import BatchStep
from wdsray.plan.tree import Plan
from wdsray.reader.failures import Failures
from wdsray.reader.request import ReadRequest
from wdsray.reader.resources import Readers
from wdsray.reader.spec import BatchMapSpec, ReadSpec, SourceSpec
from wdsray.storage.store import Shard
from wdsray.storage.urls import is_path

_PROBED_BATCHES = 16
_MOST_EXPECTED_FIELDS = 256


class Planner:
    """A pipeline with its shards listed and indexed. One thread at a time may hold `lock`.

    Args:
        pipeline: What to plan.
        columns: Columns that the caller will ask for.
        threaded: Whether planning will run beside the caller's code.
        local: Whether to index in this process, however many shards there are.
        failures: What is to apply `on_error`.

    Attributes:
        plan: That of a fresh run.
        order: The one to follow: the plan's, unless a state from a changed run was loaded.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        columns: Sequence[str] = (),
        *,
        threaded: bool = False,
        local: bool = False,
        failures: Failures | None = None,
    ) -> None:
        self.pipeline, self.lock = pipeline, threading.RLock()
        self.failures = failures or Failures()
        branches = pipeline.branches()
        leaves = open_sources(branches, columns, self.failures, local, ahead=threaded)
        missing_columns.check_all(branches, leaves, columns)
        self.metadata = IndexedMetadata(leaves, threaded)
        self.policies = [leaf.leaf.policy for leaf in leaves]
        self.plan = Plan(pipeline.tree, self.metadata)
        refuse_torn_groups(self.plan.order, ("__key__", PARENT))
        self.follow(self.plan.order)

    @property
    def readers(self) -> list[Readers]:
        """Each source's."""
        return [leaf.leaf.readers for leaf in self.metadata.leaves]

    @property
    def shards(self) -> list[Shard]:
        """All that it reads, attached ones included. A counted one may be only a URL."""
        catalogs = (catalog for leaf in self.metadata.leaves for catalog in leaf.catalogs)
        return [shard for catalog in catalogs for shard in catalog.named]

    @cached_property
    def is_remote(self) -> bool:
        """Whether any shard lies outside this machine's file tree."""
        storages = {leaf.leaf.shards.storage.filesystem is None for leaf in self.metadata.leaves}
        return False in storages or not all(is_path(shard.url) for shard in self.shards)

    def follow(self, order: Order) -> None:
        """Plan by this order over the same metadata."""
        with self.lock:
            self.order, self.probe = order, lru_cache(8)(self._probe)

    def _probe(self, epoch: int) -> str:
        with self.lock:
            return probe(self.order, epoch)

    def request(self, epoch: int, numbers: Ints) -> ReadRequest:
        """These items of an epoch. A sample that is in no batch comes as a batch of one."""
        selection, entropy = self.order.at(epoch, numbers), self.order.entropy
        if selection.sizes is None:
            return self.request_for(selection, seeds.of_samples(entropy, epoch, numbers))
        return self.request_for(
            selection, seeds.of_batches(entropy, epoch, numbers, selection.sizes)
        )

    def ready(self, epoch: int, numbers: Ints) -> int:
        """How many of these batches, from the first, need no shard that is still being indexed."""
        if not any(leaf.catalog.counted for leaf in self.metadata.leaves):
            return len(numbers)
        selection = self.order.at(epoch, numbers)
        pending = np.zeros(len(selection.ids), bool)
        for leaf, rows, places in self.metadata.by_leaf(selection.ids):
            pending[places] = leaf.catalog.pending(rows)
        if selection.sizes is None or not pending.any():
            return len(numbers)
        return int(np.searchsorted(np.cumsum(selection.sizes), pending.argmax(), "right"))

    def request_for(self, selection: Selection, sample_seeds: seeds.Seeds) -> ReadRequest:
        """The same for any samples."""
        recipes = [leaf.recipe for leaf in self.metadata.leaves]
        return requests.request_for(self.metadata, recipes, selection, sample_seeds)

    @cached_property
    def spec(self) -> ReadSpec:
        """How to read any request. Raises WdsrayError if a step names a field that none has."""
        leaves = self.metadata.leaves
        _check_segments(leaves)
        expected = [_outputs(leaf) for leaf in leaves]
        if not any(expected) and not any(leaf.catalog.counted for leaf in leaves):
            _require_named_fields([leaf for leaf in leaves if len(leaf.catalog)])
        # Leaves that one batch step serves can share a batch, so each expects the others' fields.
        batchers = [next(iter(b.find(BatchStep)), None) for b in self.pipeline.branches()]
        sources = []
        for leaf, batcher in zip(leaves, batchers, strict=True):
            mates = (names for names, b in zip(expected, batchers, strict=True) if b is batcher)
            fields = tuple(dict.fromkeys(name for names in mates for name in names))
            fields = fields if len(fields) <= _MOST_EXPECTED_FIELDS else ()
            storage, recipe = leaf.leaf.shards.storage, leaf.recipe
            sources.append(SourceSpec(storage, recipe, leaf.source, fields))
        maps = tuple(BatchMapSpec(*found) for found in self.pipeline.batch_maps())
        return ReadSpec(tuple(sources), maps)


def _check_segments(leaves: Sequence[IndexedSource]) -> None:
    """In a mix, a source that lacks the columns of segments gives whole files."""
    named = {
        name: None for leaf in leaves if len(leaf.catalog) for name in leaf.recipe.segment_columns
    }
    if unknown := [name for name in named if not any(leaf.knows(name) for leaf in leaves)]:
        raise WdsrayError(
            f"decode() cuts at {examples(unknown)}, but there is no such column.\n"
            "Fix: join() a table that has it, with duplicates='expand' for several in a file, or "
            "name a path such as 'json.start'"
        )


def _outputs(leaf: IndexedSource) -> list[str]:
    if not len(leaf.catalog) or leaf.catalog.counted:  # No batch may depend on what is indexed.
        return []
    try:
        return leaf.recipe.outputs(leaf.fields)
    except SampleError as error:
        if leaf.source is not None:
            return []  # In a mix, a step may name a field that only other sources have.
        raise WdsrayError(str(error.at(shard=leaf.catalog.shards[0].name))) from None


def _require_named_fields(leaves: Sequence[IndexedSource]) -> None:
    """Raise if the sources of a mix are all asked for one field, which none of them has."""
    fields, errors = dict.fromkeys(name for leaf in leaves for name in leaf.fields), []
    for leaf in leaves:
        try:
            leaf.recipe.outputs(fields)
            return
        except SampleError as error:
            errors.append(error)
    if len({error.field for error in errors}) == 1 and errors[0].field not in fields:
        raise WdsrayError(str(errors[0].at(shard=leaves[0].catalog.shards[0].name)))


def probe(order: Order, epoch: int) -> str:
    """A digest of an epoch's first batches, which tells its order from any other."""
    count = min(order.length(epoch, _PROBED_BATCHES), _PROBED_BATCHES)
    return fingerprint(order.at(epoch, np.arange(count)))


def fingerprint(selection: Selection) -> str:
    """A digest of which samples form which batch."""
    digest = hashlib.blake2b(selection.ids.astype("<i8").tobytes(), digest_size=8)
    if selection.sizes is not None:
        digest.update(selection.sizes.astype("<i8").tobytes())
    return digest.hexdigest()
