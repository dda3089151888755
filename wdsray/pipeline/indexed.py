"""Answers a plan's questions from the catalogs and joined tables of a pipeline's leaves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from wdsray import arrow
from wdsray.errors import DataError, SampleError, WdsrayError, examples
from wdsray.failures import Failures
from wdsray.index.build import IndexJob
from wdsray.index.catalog import Catalog
from wdsray.index.columns import readings
from wdsray.pipeline.join import Join
from wdsray.pipeline.ordering import WindowStep
from wdsray.pipeline.pipeline import Branch, ShardSource
from wdsray.plan.picks import ROW_BITS, ROW_MASK, Ints, Mask, by_label, inverse
from wdsray.ray_data import session, tasks
from wdsray.transforms.fields import PLACE, advice

if TYPE_CHECKING:
    import pandas as pd

# Up to this much is indexed sooner than a Ray could start.
_FEW_SHARDS, _FEW_BYTES = 64, 4 << 30


def _index(
    leaf: ShardSource, local: bool, build: Callable[[IndexJob], Any], jobs: Sequence[IndexJob]
) -> Iterator[tuple[int, Any]]:
    shards = [job.shard for job in jobs]
    few = len(shards) <= _FEW_SHARDS and sum(shard.size for shard in shards) <= _FEW_BYTES
    quick = few and all(leaf.shards.storage.is_local(shard.url) for shard in shards)
    if local or (quick and not session.is_running()):
        return tasks.run_here("Indexing", build, jobs)
    return tasks.distribute(leaf.readers, "Indexing", build, jobs)


class IndexedSource:
    """One leaf with its shards listed and indexed."""

    def __init__(
        self, branch: Branch, columns: Sequence[str], failures: Failures, local: bool
    ) -> None:
        self.leaf, self.source = branch.leaf, branch.source
        self._tables = {c: j for j in self.leaf.joins for c in (*j.columns, j.row_column)}
        self._rows: dict[Join, pa.Array] = {}
        self.columns = [*(column for step in branch.steps for column in step.reads), *columns]
        names = dict.fromkeys([*self.columns, *map(self.leaf.recipe.stored_name, self.columns)])
        self._failures, self._left_out = failures, 0
        damaged = failures.shards
        self.catalog = Catalog(
            self.leaf.shards,
            [name for name in names if name not in PLACE and name not in self._tables],
            partial(_index, self.leaf, local),
            partial(failures.report, self.leaf.policy),
            keep_open=not branch.find(WindowStep),
        )
        counts, self.fields = self.catalog.summary.counts, self.catalog.summary.fields
        lost = min(failures.shards - damaged, counts.count(0))
        failures.judge(self.leaf.policy, lost, len(counts), "shards")
        if clash := [name for name in self._tables if name in self.fields]:
            raise WdsrayError(
                f"join(): {examples(clash)} is both a column of the table and a field in the "
                "shards. Rename the column, or leave it out with join(columns=[...])"
            )

    def leave_out(self, errors: Sequence[DataError]) -> None:
        """Report samples that the plan cannot use, and hold them against the failure budget."""
        for error in errors:
            self._failures.report(self.leaf.policy, error)
        self._left_out += len(errors)
        self._failures.judge(self.leaf.policy, self._left_out, len(self.catalog), "samples")

    def _stored_name(self, column: str) -> str:
        """A stored field's name means that field, whatever a `rename` has given the name to."""
        stored = column in self._tables or readings(column, self.fields)
        return column if stored else self.leaf.recipe.stored_name(column)

    @property
    def names(self) -> list[str]:
        """The stored fields and the joined columns."""
        return [*self.fields, *(name for join in self.leaf.joins for name in join.columns)]

    def knows(self, column: str) -> bool:
        name = self._stored_name(column)
        return name in PLACE or name in self._tables or bool(readings(name, self.fields))

    def values(self, column: str, rows: Ints) -> pa.Array:
        if column == "__source__":
            return pa.repeat(pa.scalar(self.source, pa.string()), len(rows))
        name = self._stored_name(column)
        if name in self._tables:
            return self.joined(name, rows)
        found = self.catalog.values(name, rows)
        if errors := self.catalog.new_errors(name, rows):
            self.leave_out(errors)
        return found

    def joined(self, column: str, rows: Ints) -> pa.Array:
        """A column of a joined table."""
        join = self._tables[column]
        if join not in self._rows:
            self._rows[join] = join.rows(
                self.catalog.values("__key__", np.arange(len(self.catalog)))
            )
        found = self._rows[join].take(rows)
        return found if column == join.row_column else join.columns[column].take(found)

    def unreadable(self, column: str, rows: Ints) -> Mask:
        return self.catalog.unreadable(self._stored_name(column), rows)


class IndexFacts:
    """The `Facts` of a pipeline. `columns` are wanted beside those that its steps use."""

    def __init__(
        self,
        branches: list[Branch],
        columns: Sequence[str],
        failures: Failures,
        threaded: bool,
        local: bool,
    ) -> None:
        self.leaves = [IndexedSource(branch, columns, failures, local) for branch in branches]
        self._threaded = threaded
        self._rejected: set[int] = set()
        known = list(dict.fromkeys(name for leaf in self.leaves for name in leaf.names))
        for column in (column for leaf in self.leaves for column in leaf.columns):
            if known and not any(leaf.knows(column) for leaf in self.leaves):
                plain = "use a field, a path into one ('json.plate') or a fact ('wav.duration')"
                hint = advice([column.partition(".")[0]], known)
                raise WdsrayError(
                    f"There is no column {column!r}; the samples have {examples(known, 20)}.\n"
                    f"Fix: {hint if 'last_dot' in hint else plain}"
                )

    def by_leaf(self, ids: Ints) -> Iterator[tuple[IndexedSource, Ints, Ints | slice]]:
        """Each leaf that has some of the ids, their rows there, and their places among `ids`."""
        if len(self.leaves) == 1:
            yield self.leaves[0], ids, slice(None)
            return
        for number, places in by_label(ids >> ROW_BITS):
            yield self.leaves[number], ids[places] & ROW_MASK, places

    def gather(self, ids: Ints, column_of: Callable[[IndexedSource, Ints], pa.Array]) -> pa.Array:
        """One array from what `column_of` gives for each leaf's rows, in the order of `ids`."""
        groups = list(self.by_leaf(ids))
        parts = [column_of(leaf, rows) for leaf, rows, _ in groups]
        if len(parts) == 1:
            return parts[0]
        joined = arrow.concat([arrow.decoded(part) for part in parts])
        return joined.take(inverse([places for _, _, places in groups])) if parts else joined

    def count(self, leaf: int) -> int:
        return len(self.leaves[leaf].catalog)

    def values(self, column: str, ids: Ints) -> pa.Array:
        return self.gather(ids, lambda leaf, rows: leaf.values(column, rows))

    def unreadable(self, column: str, ids: Ints) -> Mask:
        mask = np.zeros(len(ids), bool)
        for leaf, rows, places in self.by_leaf(ids):
            mask[places] = leaf.unreadable(column, rows)
        return mask

    def frame(self, columns: Sequence[str], ids: Ints) -> pd.DataFrame:
        import pandas as pd

        names = dict.fromkeys([*PLACE, *columns])
        return pd.DataFrame({name: arrow.to_series(self.values(name, ids)) for name in names})

    def reject(self, ids: Ints, column: str, problem: str, fix: str) -> None:
        new = np.array([i for i in np.unique(ids).tolist() if i not in self._rejected], np.int64)
        for leaf, rows, _ in self.by_leaf(new) if len(new) else ():
            places = zip(*(arrow.to_python(leaf.values(n, rows)) for n in PLACE[:2]), strict=True)
            leaf.leave_out([SampleError(problem, fix, url, key, column) for key, url in places])
        self._rejected.update(new.tolist())

    def isolated(self, function: Callable[[], Any]) -> Any:
        # Beside a training loop, the global generators are in use: dropout draws from them.
        return tasks.elsewhere(function) if self._threaded else function()
