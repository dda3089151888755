"""Puts batches together again from a Dataset's rows, however Ray has cut or merged its blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from wdsray.errors import WdsrayError
from wdsray.ray_data import rows
from wdsray.ray_data.batch_source import cut_short
from wdsray.ray_data.rows import BATCH
from wdsray.reader.result import BatchResult


def results_in(
    blocks: Iterable[pa.Table],
    numbers: Sequence[int],
    account_of: Callable[[int], BatchResult | None],
    form: rows.Rows,
) -> Iterator[BatchResult]:
    """A result for each of the rising `numbers`. One whose rows are all gone has no keys.

    Args:
        blocks: What the user's operators made of those batches' rows.
        numbers: Their values of `__batch__`.
        account_of: Gives a batch's result as it was read, with its `Form` in place of the batch.
        form: What a row is.
    """
    runs = _runs(blocks, set(numbers))
    ahead = next(runs, None)
    for number in numbers:
        if (account := account_of(number)) is None:
            raise _reordered() if ahead else cut_short()
        if not ahead or ahead[0] != number:
            yield replace(account, keys=[], filtered=account.filtered + len(account.keys))
            continue
        yield _result(account, ahead[1], form)
        ahead = next(runs, None)


def _runs(blocks: Iterable[pa.Table], known: set[int]) -> Iterator[tuple[int, list[pa.Table]]]:
    """Each batch's number and rows, once a row of the next has shown that no more will come."""
    current, parts = -1, list[pa.Table]()
    for block in filter(len, blocks):
        if BATCH not in block.column_names or block[BATCH].null_count:
            raise _lost("dropped")
        numbers = block[BATCH].to_numpy()
        if not known.issuperset(np.unique(numbers).tolist()):
            raise _lost("changed")
        if (steps := np.diff(numbers, prepend=current)).min() < 0:
            raise _reordered()
        for start, stop in pairwise([0, *(np.flatnonzero(steps[1:]) + 1).tolist(), len(block)]):
            if parts and numbers[start] != current:
                yield current, parts
                parts = []
            current = int(numbers[start])
            parts.append(block.slice(start, stop - start))
    if parts:
        yield current, parts


def _result(account: BatchResult, parts: list[pa.Table], form: rows.Rows) -> BatchResult:
    count = sum(map(len, parts))
    if form == "batches" and count > 1:
        raise WdsrayError(
            f"An operator made {count} rows of one batch, but after to_ray(rows='batches') a row "
            "is a step.\nFix: return one row for each, or use rows='samples'"
        )
    batch = rows.to_batch(parts, account.batch, form)
    if form == "batches":
        return replace(account, batch=batch)
    sent, keys = account.batch, rows.keys_of(batch)
    if keys and sent.keys and set(keys) <= set(sent.keys) and not _is_in_order(keys, sent.keys):
        raise _reordered()
    if count == sent.size:
        return replace(account, batch=batch)
    filtered = account.filtered + max(sent.size - count, 0)
    return replace(account, batch=batch, keys=list(keys or [""] * count), filtered=filtered)


def _is_in_order(keys: list[str], sent: list[str]) -> bool:
    """Whether some of the keys that were sent were left out or repeated in place, and no more."""
    remaining = iter(sent)
    return all(key in remaining for key, _ in groupby(keys))


def _lost(how: str) -> WdsrayError:
    return WdsrayError(
        f"An operator has {how} the column {BATCH!r}, which says what batch a row belongs to.\n"
        "Fix: pass it on unchanged, as in `return {**batch, 'x': x}` or "
        f"select_columns([..., {BATCH!r}])"
    )


def _reordered() -> WdsrayError:
    return WdsrayError(
        "An operator has reordered the rows, as random_shuffle(), sort(), groupby() and union() "
        "do, so the batches cannot be put together again.\nFix: leave it out, and order the "
        "samples before to_ray(), as with shuffle() or batch_by()"
    )
