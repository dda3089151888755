"""A folder of files, in class folders or with a table, into shards."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsray.errors import SampleError, WdsrayError, examples, warn

if TYPE_CHECKING:
    from wdsray.tools.loose_files import File, LooseSample
    from wdsray.writer.inputs import WriteInput


def pack(
    folder: str,
    out: str,
    *,
    channels: str | None = None,
    class_level: int | None = None,
    table: str | None = None,
    on: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, Any]:
    r"""Pack a folder into shards, byte for byte: class folders, or files and a table.

    Files that share a stem form a sample. Without a table, each folder in `folder` is a class.
    The shards are written as `wdsray.write` does it, in this process.

    Example:
        >>> pack("images/", "shards/", table="labels.csv", on="file")
        >>> pack("screen/", "sites/", channels=r"_w(\d+)")

    Args:
        folder: The files, on this machine.
        out: A folder, or a pattern such as out/part-%06d.tar.
        channels: A regular expression that finds a channel's label at the end of a stem. A site's
            files then form one sample, with one label and one row. Read the shards with the same.
        class_level: Which folders are the classes: 1 for those in `folder`, 2 for those in them,
            0 for none. By default 1, and an error if those look like splits or parts of samples.
        table: A table's file, folder or glob. Each row becomes a sample's json field, and a
            column named cls, label or class also gives cls.
        on: The table's column of file names, with or without extension or folder. By default, the
            only column that names the files.
        separator: A text table's separator, where it cannot be told.
        decimal: Its decimal mark, likewise.
        sheet: A workbook's sheet.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard. With neither bound, 256 MiB.
        shuffle: Shuffle the samples, which are otherwise sorted by name.
        seed: The shuffle's seed.
        overwrite: Start afresh, and delete every shard that fits the pattern.

    Returns:
        What `wdsray pack --json` prints: the `shards`, the number of `samples`, the `classes`, the
        `channels` of each field, and how many files and rows were `left_out`.
    """
    import numpy as np

    from wdsray.api import writing
    from wdsray.columns.tables.table import Table
    from wdsray.common import checks
    from wdsray.index.tar.keys import KeyRule
    from wdsray.storage.urls import sidecar_urls
    from wdsray.tools import class_labels, loose_files, table_rows
    from wdsray.writer.output import Output
    from wdsray.writer.tar import check_key

    for name, value in {
        "on": on,
        "separator": separator,
        "decimal": decimal,
        "sheet": sheet,
    }.items():
        if value is not None and table is None:
            raise ValueError(f"{name}={value!r} describes a table, so it needs table=")
    if class_level is not None and table is not None:
        raise ValueError("class_level= takes classes from folders, so it cannot go with table=")
    level = None if class_level is None else checks.whole("class_level", class_level, 0)
    rng, left_out = np.random.RandomState(checks.whole("seed", seed, 0)), loose_files.LeftOut()
    root, output = Path(folder).expanduser().absolute(), Output.parse(out)
    own = [file for url in map(output.url, output.numbers()) for file in (url, *sidecar_urls(url))]
    rule = KeyRule(channels=channels)
    saved = None if table is None else Table(table, [on] if on else [], None, separator, sheet)
    samples = loose_files.gather(root, [*own, *(saved.urls if saved else ())], rule, left_out)
    if saved is None:
        samples, classes = class_labels.by_folder(samples, root, level, output, left_out)
    else:
        on, rows, samples = table_rows.with_rows(samples, saved, on, decimal, left_out)
        classes = class_labels.by_column(samples, rows, output)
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
            warn(f"pack() left out {text}")
    for sample in samples:
        check_key(sample.key)
    stacked = loose_files.describe_channels(samples, rule)
    if shuffle:
        samples = [samples[place] for place in rng.permutation(len(samples))]
    output = replace(output, channels=channels)
    report = writing.run(partial(_source, samples), output, max_samples, max_bytes, overwrite)
    class_labels.record(classes, output)
    return report | {
        "classes": classes,
        "on": on,
        **stacked,
        "renamed_keys": sum(sample.key != sample.stem for sample in samples),
        "left_out": {reason: len(names) for reason, names in left_out.items()},
    }


def _source(samples: list[LooseSample]) -> WriteInput:
    from wdsray.common.hashing import digest
    from wdsray.writer.inputs import of_files

    identity = "".join(digest(json.dumps(vars(sample), default=str), 8) for sample in samples)
    return of_files(samples, _fields, identity)


def _fields(sample: LooseSample) -> dict[str, Any]:
    from wdsray.common.field_names import natural_order
    from wdsray.tools.loose_files import Site
    from wdsray.writer.entries import NamedChannels

    def read(field: str, file: File) -> bytes:
        try:
            return Path(file[0]).read_bytes()
        except OSError as error:
            problem = f"{file[0]!r} cannot be read: {error.strerror}"
            raise SampleError(problem, "mend or remove it", key=sample.key, field=field) from None

    own: dict[str, Any] = {field: read(field, file) for field, file in sample.files.items()}
    for field, stack in sample.stacks.items() if isinstance(sample, Site) else ():
        ordered = (stack[label] for label in sorted(stack, key=natural_order))
        own[field] = NamedChannels({one.ending: read(field, one.file) for one in ordered})
    row = json.dumps(sample.row, default=str).encode() if sample.row else None
    added = {"cls": sample.cls, "json": row}
    # The sample's own file keeps its bytes, and makes room for the label or the row.
    own = {f if added.get(f) is None else f"file.{f}": data for f, data in own.items()}
    return {"__key__": sample.key, **added, **own}
