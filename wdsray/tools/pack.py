"""A folder of files, in class folders or with a table, into shards."""

from __future__ import annotations

import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsray.errors import SampleError, WdsrayError, examples

if TYPE_CHECKING:
    from wdsray.tools.loose_files import LeftOut, Loose
    from wdsray.writer.inputs import WriteInput

_LABELS = ("cls", "label", "class")


def pack(
    folder: str,
    out: str,
    *,
    table: str | None = None,
    on: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the files, byte for byte, as `wdsray.write` does, and report on it.

    Files that share a stem form a sample. Without a table, each folder in `folder` is a class.

    Args:
        table: A CSV, TSV or Parquet file, whose rows go into `json`. A column named cls, label or
            class also gives `cls`.
        on: Its column of file names, with or without extension or folder. By default, the only
            column that names the files.
        separator: A text table's separator, where it cannot be told.
        decimal: Its decimal mark, likewise.
    """
    import numpy as np

    from wdsray import checks, writing
    from wdsray.tools import loose_files
    from wdsray.writer.output import Output

    dialect = {"separator": separator, "decimal": decimal}
    for name, value in {"on": on, **dialect}.items():
        if value is not None and table is None:
            raise ValueError(f"{name}={value!r} describes a table, so it needs table=")
    rng, left_out = np.random.RandomState(checks.whole("seed", seed, 0)), loose_files.LeftOut()
    root, output = Path(folder).expanduser().absolute(), Output.parse(out)
    own = [output.url(n) + end for n in output.numbers() for end in ("", ".idx")]
    samples = loose_files.gather(root, [*own, *filter(None, [table])], left_out)
    if table is None:
        samples, classes = _by_folder(
            samples, loose_files.top_folders(root, output.folder), left_out
        )
    else:
        on, rows, samples = loose_files.with_rows(samples, table, on, left_out, **dialect)
        classes = _by_column(samples, rows)
    told = {
        reason: f"{len(names):,} {reason.replace('_', ' ')}: {examples(names)}"
        for reason, names in left_out.items()
    }
    if not samples:
        lines = [f"Found no file to pack in {str(root)!r}."]
        lines += [f"Left out {text}" for text in told.values()]
        if "files_without_row" in told:
            lines += [f"Fix: name the table's column of file names with on= (--on), not {on!r}"]
        raise WdsrayError("\n".join(lines))
    for reason, text in told.items():
        if reason != "hidden_files":
            warnings.warn(f"pack() left out {text}", stacklevel=2)
    if shuffle:
        samples = [samples[place] for place in rng.permutation(len(samples))]
    report = writing.run(partial(_source, samples), out, max_samples, max_bytes, overwrite)
    return report | {
        "classes": classes,
        "on": on,
        "renamed_keys": sum(sample.key != sample.stem for sample in samples),
        "left_out": {reason: len(names) for reason, names in left_out.items()},
    }


def _by_folder(
    samples: list[Loose], folders: set[str], left_out: LeftOut
) -> tuple[list[Loose], list[str]]:
    """Empty folders count, so that a split which lacks a class numbers the others alike."""
    filled = {sample.stem.partition("/")[0] for sample in samples if "/" in sample.stem}
    classes = sorted(filled | folders) if filled else []
    numbers = {name: number for number, name in enumerate(classes)}
    for sample in samples if classes else ():
        name, slash, _ = sample.stem.partition("/")
        if slash:
            sample.cls, sample.row = numbers[name], {"class": name}
        else:
            left_out["files_outside_class_folders"] += sample.names
    return [sample for sample in samples if sample.row or not classes], classes


def _by_column(samples: list[Loose], rows: list[dict[str, Any]]) -> list[Any]:
    """Whole numbers are labels as they are; the names in all rows are numbered in sorted order."""
    columns = {name.lower(): name for row in rows[:1] for name in row}
    if (column := next((columns[name] for name in _LABELS if name in columns), None)) is None:
        return []
    labels = [row[column] for row in rows]
    kinds = {type(label) for label in labels} - {type(None)}
    if kinds not in ({int}, {str}, {bool}):
        return []  # Such as measurements, which stay in `json`.
    classes = sorted(set(labels) - {None})
    numbers = {label: label if kinds == {int} else n for n, label in enumerate(classes)}
    for sample in samples:
        sample.cls = numbers.get(sample.row[column])
    return classes


def _source(samples: list[Loose]) -> WriteInput:

    from wdsray.storage.store import digest
    from wdsray.writer.inputs import of_files

    identity = "".join(digest(json.dumps(vars(sample), default=str), 8) for sample in samples)
    return of_files(samples, _fields, identity)


def _fields(sample: Loose) -> dict[str, Any]:
    row = json.dumps(sample.row, default=str).encode() if sample.row else None
    added = {"cls": sample.cls, "json": row}
    fields = {"__key__": sample.key, **added}
    for field, (path, _, _) in sample.files.items():
        try:
            # The sample's own file keeps its bytes, and makes room for the label or the row.
            name = field if added.get(field) is None else f"file.{field}"
            fields[name] = Path(path).read_bytes()
        except OSError as error:
            problem = f"{os.fspath(path)!r} cannot be read: {error.strerror}"
            raise SampleError(problem, "mend or remove it", key=sample.key, field=field) from None
    return fields
