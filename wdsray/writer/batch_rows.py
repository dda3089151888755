"""Takes a batch apart into samples, and encodes them. It runs as the last `map_batches`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from wdsray.common.arrays import is_tensor
from wdsray.common.field_names import PLACE
from wdsray.errors import DataError, WdsrayError, examples
from wdsray.writer.entries import Entry, entry

_KEEP_KEYS = (
    "return it from map_batches() and any collate function, as in "
    "{'__key__': batch['__key__'], 'embedding': model(batch['jpg'])}"
)
_ONE_FOR_EACH = (
    "give a list or an array with a value for each key, or leave the field out of what "
    "map_batches() returns. If you drop or add rows, change '__key__' to match. In a packed "
    "batch the keys are those of the segments, not of the rows"
)


@dataclass(frozen=True)
class EncodeRows:
    """Gives an entry or an error for each row. An entry's position is the number of its row.

    Attributes:
        stored_as: The former names of renamed fields.
        columns: Fields that came from a table.
        views: The lengths of the lists of transforms that `decode` was given.
    """

    stored_as: Mapping[str, str]
    columns: Collection[str]
    views: Collection[int]

    def __call__(self, batch: Any) -> list[Entry | DataError]:
        encoded: list[Entry | DataError] = []
        keys = _keys(batch)
        fields = {name: value for name, value in batch.items() if name not in PLACE}
        self._refuse_views(fields, len(keys))
        for number, (key, row) in enumerate(zip(keys, _split(fields, keys, ""), strict=True)):
            sample = {"__key__": key, **row}
            try:
                encoded.append(entry(sample, number, self.stored_as, columns=self.columns))
            except DataError as error:
                encoded.append(error)
        return encoded

    def _refuse_views(self, fields: Mapping[Any, Any], count: int) -> None:
        """In a batch with as many samples as views, each view would pass for a sample."""
        for name, value in fields.items():
            is_list = isinstance(value, list | tuple) and len(value) in self.views
            if is_list and all(_is_column(view) and len(view) == count for view in value):
                raise WdsrayError(
                    f"write() needs a value for each sample, but the field {name!r} has one for "
                    "each view.\nFix: in map_batches(), give each view a field of its own, or "
                    "stack them on axis 1"
                )


def _keys(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        raise WdsrayError(
            f"write() needs batches that are dicts, whose names become the files' extensions, but "
            f"got a {type(batch).__name__}.\nFix: use select() in place of to_tuple(), and return "
            "a dict with '__key__' from map_batches()"
        )
    keys: Any = batch.get("__key__")
    if not _is_column(keys):
        raise WdsrayError(
            f"write() needs a list of keys in each batch's '__key__', but that is {keys!r:.80} in "
            f"one with the fields {examples(batch, 12)}.\nFix: {_KEEP_KEYS}"
        )
    return keys.tolist() if hasattr(keys, "tolist") else keys


def _split(fields: Mapping[Any, Any], keys: Any, prefix: str) -> list[dict[Any, Any]]:
    """A dict of columns as a dict for each row. `prefix` leads to it from the batch."""
    columns = {name: _cells(value, keys, f"{prefix}{name}") for name, value in fields.items()}
    for name, value in fields.items():
        if (shapes := _unpadded_shapes(value, fields.get(f"{name}_lengths"))) is None:
            continue
        if (longest := shapes.max(0).tolist()) != list(value.shape[1 : 1 + shapes.shape[1]]):
            raise WdsrayError(
                f"write() cuts the padding off {name!r} by '{name}_lengths', whose longest is "
                f"{longest}, but its rows have the shape {list(value.shape[1:])}.\nFix: in "
                "map_batches(), bring the lengths up to date. To write whole rows, leave them out "
                "or rename them"
            )
        cuts = (tuple(map(slice, shape)) for shape in shapes.tolist())
        columns[name] = [_own(row[cut]) for row, cut in zip(columns[name], cuts, strict=True)]
        del columns[f"{name}_lengths"]
    return [{name: cells[row] for name, cells in columns.items()} for row in range(len(keys))]


def _cells(value: Any, keys: Any, name: str) -> list[Any]:
    """A field's value in each row."""
    if isinstance(value, Mapping):
        return _split(value, keys, f"{name}.")
    if is_tensor(value):
        value = value.detach().cpu()  # In one copy, and not one for each row.
    if isinstance(value, str | bytes | Number | None) or getattr(value, "ndim", None) == 0:
        return [value] * len(keys)
    if _is_column(value) and len(value) == len(keys):
        return list(map(_own, value))
    problem = f"has {len(value):,} values" if _is_column(value) else f"is a {type(value).__name__}"
    raise WdsrayError(
        f"write() needs a value for each of the {len(keys):,} keys of a batch ({examples(keys, 2)})"
        f", but the field {name!r} {problem}.\nFix: {_ONE_FOR_EACH}"
    )


def _is_column(value: Any) -> bool:
    is_table = hasattr(value, "columns")  # Iterating a DataFrame gives the names of its columns.
    return isinstance(value, list | tuple) or (getattr(value, "ndim", 0) > 0 and not is_table)


def _own(cell: Any) -> Any:
    """A tensor's row is a view, and would be pickled with the whole batch."""
    return cell.clone() if is_tensor(cell) else cell


def _unpadded_shapes(padded: Any, lengths: Any) -> np.ndarray | None:
    """Each row's sizes along its first axes, if the two fields are such as `wdsray.pad` makes."""
    if getattr(padded, "ndim", 0) < 2 or not _is_column(lengths) or not len(lengths):
        return None
    shapes = np.array(lengths.tolist() if hasattr(lengths, "tolist") else lengths)
    return shapes.reshape(len(shapes), -1) if shapes.dtype.kind == "i" else None
