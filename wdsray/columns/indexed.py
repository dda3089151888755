"""One `read`: as the user wrote it, and with its shards indexed and its columns added."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any, ClassVar, TypeVar

import pyarrow as pa

from wdsray.columns import selected
from wdsray.columns.read_rows import PARENT, Column, PieceRows, Rows, Side
from wdsray.columns.segment_columns import SegmentColumns
from wdsray.common import arrow
from wdsray.common.arrays import Ints, Mask
from wdsray.common.caching import cached_property
from wdsray.common.field_names import PLACE, FieldName
from wdsray.errors import DataError, WdsrayError, examples, warn
from wdsray.index.catalog import Catalog
from wdsray.index.column_parts import readings
from wdsray.index.counted import CountedCatalog
from wdsray.index.indexer import IndexJob
from wdsray.index.shardset import ShardSet
from wdsray.plan.step import PlanStep
from wdsray.plan.window import WindowStep
from wdsray.reader.failures import Failures, Policy
from wdsray.reader.recipe import Recipe
from wdsray.reader.resources import Readers
from wdsray.storage.store import Shard
from wdsray.workers import jobs as workers
from wdsray.workers.jobs import Results, Work
from wdsray.workers.scanning import ShardScanner

S = TypeVar("S", bound=PlanStep)


class ColumnProvider(ABC):
    """Adds columns, fields of other shards, or pieces to the samples of a read.

    It holds only its arguments, so it is picklable.

    Attributes:
        from_key: Whether its columns are parts of the samples' keys.
    """

    from_key: ClassVar[bool] = False

    @property
    def makes_pieces(self) -> bool:
        return False

    @property
    def names(self) -> tuple[str, ...]:
        """The columns that it adds."""
        return ()

    @property
    def aliases(self) -> dict[str, str]:
        """Other names that it gives to columns, where those names are free."""
        return {}

    def needs(self, recipe: Recipe) -> list[str]:
        """Columns of the stored fields that `apply` uses, besides those that steps name."""
        return []

    @abstractmethod
    def apply(self, source: IndexedSource) -> str:
        """Add to `source.rows`. Returns a text that changes whenever what it adds may."""

    def compare(self, sources: Sequence[IndexedSource]) -> None:
        """Add what needs other reads too. `sources` are its own, and then all those after it."""
        return

    def adjusted(self, recipe: Recipe, source: IndexedSource) -> Recipe:
        """The content steps as the reader must run them, now that the stored fields are known."""
        return recipe

    def table_digest(self, source: IndexedSource) -> str:
        """A digest of the values that it brings from outside the shards, for saved states."""
        return ""


@dataclass(frozen=True)
class ShardSource:
    """One `read`, with all that the reader does to its samples. These are the tree's leaves."""

    shards: ShardSet
    policy: Policy
    readers: Readers
    recipe: Recipe = field(default_factory=Recipe)
    providers: tuple[ColumnProvider, ...] = ()

    @property
    def selects_columns(self) -> bool:
        """Whether its content steps may select a column, and so need the index."""
        added = [name for provider in self.providers for name in provider.names]
        return bool(selected.candidates(self.recipe, added))


@dataclass(frozen=True)
class Branch:
    """A leaf, with its name in the mixes above it and all the steps that apply to it."""

    leaf: ShardSource
    source: str | None
    steps: tuple[PlanStep, ...]

    def find(self, kind: type[S]) -> list[S]:
        """Its steps of one kind."""
        return [step for step in self.steps if isinstance(step, kind)]


class IndexedSource:
    """One leaf with its shards listed and indexed, and with all that is added to its samples.

    Attributes:
        catalog: That of the leaf's own shards.
        catalogs: That one, and those of attached shards.
        fields: The stored fields, also attached ones, with the number of samples that have each.
        stored_rows: The samples as they are stored.
        rows: The samples that it delivers: the stored ones, or their pieces.
        versions: For each provider that adds to the samples, a text that changes whenever that may.
    """

    def __init__(
        self, branch: Branch, columns: Sequence[str], failures: Failures, local: bool, ahead: bool
    ) -> None:
        self.leaf, self.source = branch.leaf, branch.source
        self._failures, self._local, self._left_out = failures, local, 0
        self._keep_open = not branch.find(WindowStep)
        providers = self.leaf.providers
        self._added = dict.fromkeys(name for one in providers for name in one.names)
        self._aliases = {name: to for one in providers for name, to in one.aliases.items()}
        self._selectable = {*self._added, *self._aliases} - {*self.leaf.recipe.joined}
        named = [name for step in branch.steps for name in step.reads]
        picked = selected.candidates(self.leaf.recipe, self._selectable)
        self._segments = SegmentColumns(
            self.leaf.recipe, branch.steps, [*columns, *picked], self.stored_name
        )
        named += [*picked, *self.leaf.recipe.segment_columns]
        named += [name for one in providers for name in one.needs(self.leaf.recipe)]
        counted = self.leaf.shards.counts is not None and _can_index_late(branch, named)
        named += columns
        not_stored = {*PLACE, PARENT, *self._added, *self._aliases}
        spellings = dict.fromkeys([*named, *map(self.leaf.recipe.stored_name, named)])
        self._extracted = [name for name in spellings if name not in not_stored]

        self.catalog = self._counted(ahead, columns) if counted else self.open(self.leaf)
        self.catalogs, self.fields = [self.catalog], dict(self.catalog.summary.fields)
        self.stored_rows = self.rows = Rows(self.catalog)
        label = partial(pa.scalar, self.source, pa.string())
        self.rows.columns["__source__"] = Column(lambda rows: pa.repeat(label(), len(rows)))
        self.rows.columns[PARENT] = self.rows.column("__key__")
        self.versions: list[str] = []
        self._segments.add(self.rows, self.fields)
        self._refuse_clashes()

    def add(self, provider: ColumnProvider) -> None:
        if version := provider.apply(self):
            self.versions.append(version)
        self._segments.add(self.rows, self.fields)
        self._refuse_clashes()

    @cached_property
    def recipe(self) -> Recipe:
        """The leaf's content steps, as the reader runs them."""
        return self.readable(self.leaf.recipe)

    def open(self, leaf: ShardSource) -> Catalog:
        """The catalog of these shards, with every column that will be asked for."""
        failures, damaged = self._failures, self._failures.shards
        report = partial(failures.report, leaf.policy)
        catalog = Catalog(
            leaf.shards, self._extracted, partial(self._index, leaf), report, self._keep_open
        )
        counts = catalog.summary.counts
        lost = min(failures.shards - damaged, counts.count(0))
        failures.judge(leaf.policy, lost, len(counts), "shards")
        return catalog

    def _counted(self, ahead: bool, columns: Sequence[str]) -> Catalog:
        """Looking at `columns` indexes all shards, but leaves the plan as a loader has it."""
        leaf, failures = self.leaf, self._failures
        catalog = CountedCatalog(
            leaf.shards,
            ShardScanner(leaf.shards, leaf.readers, local=self._local, ahead=ahead),
            partial(failures.report, leaf.policy),
            partial(failures.judge, leaf.policy, what="shards"),
            partial(self.open, leaf),
        )
        if columns:
            warn(f"Despite counts=, all shards are indexed, for the column {columns[0]!r}.")
            catalog.summary.fields = catalog.indexed.summary.fields
        return catalog

    def _index(self, leaf: ShardSource, build: Work, jobs: Sequence[IndexJob]) -> Results:
        return self.run("Indexing", leaf, [job.shard for job in jobs], build, jobs)

    def run(
        self, label: str, leaf: ShardSource, shards: list[Shard], work: Work, jobs: Sequence[Any]
    ) -> Results:
        """Do jobs on some shards of `leaf`, wherever the work runs."""
        remote = not all(leaf.shards.storage.is_local(shard.url) for shard in shards)
        readers = self.leaf.readers
        return workers.run(label, work, jobs, remote=remote, readers=readers, local=self._local)

    @property
    def table_digests(self) -> list[str]:
        return list(filter(None, (one.table_digest(self) for one in self.leaf.providers)))

    def expand(self, pieces: PieceRows) -> PieceRows:
        self.rows = pieces
        return pieces

    def attach(self, side: Side) -> None:
        self.rows.sides.append(side)
        self.catalogs.append(side.catalog)
        self.fields |= {name: side.catalog.summary.fields[name] for name in side.fields}

    def _refuse_clashes(self) -> None:
        if clash := [name for name in self._added if name in self.fields]:
            raise WdsrayError(
                f"{examples(clash)} is both an added column and a field in the shards. Rename the "
                "column, or leave a table's out with join(columns=[...])"
            )

    def readable(self, recipe: Recipe) -> Recipe:
        """The recipe with steps for the columns that it selects, and a chunk's cut in its place."""

        def is_column(name: str) -> bool:
            is_field = any(spelling in self.fields for spelling in FieldName(name).spellings)
            return not is_field and self.knows(name)

        recipe = selected.with_selected(recipe, self._selectable, is_column)
        for provider in self.leaf.providers:
            recipe = provider.adjusted(recipe, self)
        return recipe

    def leave_out(self, errors: Sequence[DataError]) -> None:
        """Report samples that the plan cannot use, and hold them against the failure budget."""
        for error in errors:
            self._failures.report(self.leaf.policy, error)
        self._left_out += len(errors)
        total = max(len(self.catalog), len(self.rows))
        self._failures.judge(self.leaf.policy, self._left_out, total, "samples")

    def stored_name(self, column: str) -> str:
        """A stored field's name means that field, whatever a `rename` has given the name to."""
        if column in self._added or readings(column, self.fields):
            return column
        name = self._aliases.get(column, column)
        return name if self._is_stored(name) else self.leaf.recipe.stored_name(name)

    def _is_stored(self, name: str) -> bool:
        return name in (*PLACE, PARENT) or name in self._added or bool(readings(name, self.fields))

    @property
    def names(self) -> list[str]:
        """The stored fields and the added columns."""
        return [*self.fields, *self._added]

    @property
    def line_keys(self) -> set[str]:
        """The fields of catalogs that hold only JSON Lines. They are values, and no files."""
        lines = (one for one in self.catalogs if all(shard.has_lines for shard in one.named))
        return {name for catalog in lines for name in catalog.summary.fields}

    def knows(self, column: str) -> bool:
        return self._is_stored(self.stored_name(column))

    def is_added(self, column: str) -> bool:
        return self.stored_name(column) in self._added

    def is_from_key(self, column: str) -> bool:
        """Whether the column is the sample's place, or a part of its key."""
        patterns = (one for one in self.leaf.providers if one.from_key)
        return column in (*PLACE, PARENT) or any(column in pattern.names for pattern in patterns)

    @property
    def shard_starts(self) -> Ints:
        """The first delivered row of each shard, and then the end of the last."""
        return self.rows.first + self.rows.shard_starts()

    def stored(self, rows: Ints) -> Ints:
        """The rows of the catalog that hold these samples, or the samples of these pieces."""
        level, local = self._level(rows)
        return level.stored(local)

    def _level(self, rows: Ints) -> tuple[Rows, Ints]:
        level = self.rows
        while isinstance(level, PieceRows) and rows.size and rows.flat[0] < level.first:
            level = level.parent
        return level, rows - level.first if level.first else rows

    def _column(self, column: str, rows: Ints) -> tuple[Column, Ints]:
        (level, local), name = self._level(rows), self.stored_name(column)
        if name in self._added and not level.has(name):
            raise WdsrayError(
                f"A step uses the column {name!r} too early; put it after the step that adds it"
            )
        return level.column(name), local

    def values(self, column: str, rows: Ints) -> pa.Array:
        found, local = self._column(column, rows)
        values = found.values(local)
        if errors := found.new_errors(local):
            self.leave_out(errors)
        return values

    def field_values(self, column: str, rows: Ints) -> pa.Array:
        """The same for the reader, which has no need of dictionaries."""
        return arrow.decoded(self.values(column, rows))

    def unreadable(self, column: str, rows: Ints) -> Mask:
        found, local = self._column(column, rows)
        return found.unreadable(local)


def _can_index_late(branch: Branch, columns: Sequence[str]) -> bool:
    """Whether the pipeline can do with `counts=`. If it cannot, this tells the user why."""
    leaf, unwindowed = branch.leaf, takewhile(lambda s: not isinstance(s, WindowStep), branch.steps)
    if columns:
        reason = f"a step needs the column {columns[0]!r}"
    elif leaf.providers:
        reason = "a step or key_pattern= adds columns to the samples"
    elif leaf.shards.rule.channels:
        reason = "channels= compares the channels of all shards"
    elif step := next((step for step in unwindowed if step.draw_seed is not None), None):
        reason = f"{step.method}() draws from all of them, with no window() before it"
    else:
        return True
    warn(f"Despite counts=, all shards are indexed before the first batch, because {reason}.")
    return False


def open_sources(
    branches: Sequence[Branch], columns: Sequence[str], failures: Failures, local: bool, ahead: bool
) -> list[IndexedSource]:
    """Index each read, and add its columns. With `ahead`, counted shards are scanned in advance.

    What was added after a mix ends the providers of all its reads. So they are applied in rounds
    that count down to the end, and one that compares reads finds them all equally far.
    """
    sources = [IndexedSource(branch, columns, failures, local, ahead) for branch in branches]
    for left in range(max(len(source.leaf.providers) for source in sources), 0, -1):
        for number, source in enumerate(sources):
            if left <= len(providers := source.leaf.providers):
                providers[-left].compare(sources[number:])
                source.add(providers[-left])
    return sources
