"""Gathers a folder's files into samples, and finds each sample's row in a table."""

from __future__ import annotations

import gzip
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from wdsray.errors import WdsrayError, examples
from wdsray.index.tar.clutter import is_clutter
from wdsray.storage.access import Storage
from wdsray.storage.urls import redact
from wdsray.tables.read import read_table
from wdsray.writer.tar import check_key, without_dots

_EXTENSION = re.compile(r"(.+?)\.([^./]+(?:\.gz)?)", re.IGNORECASE | re.DOTALL)
_RESERVED = re.compile(r"__[^/]*__\.[^/]*")  # Such as __init__.py, whose key no reader would take.

_Read = Callable[..., pa.Table]  # Reads the table, with its keys in the column `on`.


class LeftOut(defaultdict[str, list[str]]):
    """For each reason, the files or rows that are in no sample."""

    def __init__(self) -> None:
        super().__init__(list)


@dataclass
class Loose:
    """A sample in a folder.

    Attributes:
        stem: What the paths of its files begin with, from the folder on.
        names: Those paths.
        files: For each field, the file's whole path, size and time of last change.
    """

    stem: str
    names: list[str] = field(default_factory=list)
    files: dict[str, tuple[str, int, int]] = field(default_factory=dict)
    row: dict[str, Any] = field(default_factory=dict)
    cls: int | None = None

    @property
    def key(self) -> str:
        return without_dots(self.stem)

    @property
    def nbytes(self) -> int:
        return sum(size for _, size, _ in self.files.values())


def gather(root: Path, others: list[str], left_out: LeftOut) -> list[Loose]:
    """The samples under `root`, sorted by name. The files in `others` are no part of them."""
    if not root.is_dir():
        raise WdsrayError(f"{str(root)!r} is not a folder on this machine")
    passed = {os.path.realpath(os.path.expanduser(path)) for path in others}
    stems = {}
    for name in _walk(root, "", (), left_out):
        if passed and os.path.realpath(root / name) in passed:
            continue
        if match := _EXTENSION.fullmatch(name):
            stems[name] = match[1]
        else:
            left_out["files_without_extension"].append(name)
    known, samples = set(stems.values()), dict[str, Loose]()
    for name, stem in stems.items():
        # Beside a.jpg, a.mask.png is a field of a. But a.1.jpg is a sample of its own.
        while (match := re.fullmatch(r"(.+)\.[a-zA-Z_]+", stem)) and match[1] in known:
            stem = match[1]
        sample = Loose(stem)
        sample = samples.setdefault(check_key(sample.key), sample)
        extension, status = name[len(stem) + 1 :].lower(), (root / name).stat()
        if sample.stem != stem or extension in sample.files:
            raise WdsrayError(
                f"{sample.names[-1]!r} and {name!r} cannot be told apart once dots in a key become "
                "'_' and extensions are in lower case.\nFix: rename one of them"
            )
        sample.names.append(name)
        sample.files[extension] = str(root / name), status.st_size, status.st_mtime_ns
    return list(samples.values())


def top_folders(root: Path, output: str) -> set[str]:
    """The folders in `root`, even empty ones, but for hidden ones and the way to `output`."""
    out = Path(output).resolve()
    folders = (path for path in root.iterdir() if path.is_dir() and not _is_hidden(path))
    return {path.name for path in folders if not out.is_relative_to(path.resolve())}


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or is_clutter(path.name) or is_clutter(f"{path.name}/x")


def _walk(folder: Path, prefix: str, above: tuple[Path, ...], left_out: LeftOut) -> Iterator[str]:
    try:
        paths, above = sorted(folder.iterdir()), (*above, folder.resolve())
    except OSError as error:
        raise WdsrayError(f"{str(folder)!r} cannot be listed: {error.strerror}") from None
    for path in paths:
        name = prefix + path.name
        if path.name.startswith(".wdsray-"):
            continue
        if _is_hidden(path) or _RESERVED.fullmatch(name):
            left_out["hidden_files"].append(name)
        elif path.is_file():
            yield name
        elif path.is_dir() and path.resolve() not in above:
            yield from _walk(path, f"{name}/", above, left_out)
        else:
            left_out["broken_links_and_special_files"].append(name)


def with_rows(
    samples: list[Loose], table: str, on: str | None, left_out: LeftOut, **dialect: Any
) -> tuple[str, list[dict[str, Any]], list[Loose]]:
    """The column that names the files, all rows, and the samples that have one, each with it."""
    if (data := Storage().read_file(table)) is None:
        raise WdsrayError(f"The table {redact(table)!r} does not exist")
    name, finder = redact(table), _Finder(samples)
    read = partial(read_table, data, name=name, **dialect)
    with warnings.catch_warnings(action="ignore"):  # The reading that counts will warn.
        on = on or _guess(read, _columns(read, data, name), name, finder, len(samples))
    rows = read(on=on).to_pylist()
    for row in rows:
        found = finder.find(row[on])
        if not found:
            left_out["rows_without_file"].append(row[on])
        elif len(found) > 1:
            raise WdsrayError(
                f"{row[on]!r} in {name!r} could be {examples(sorted(found))}.\nFix: put the "
                f"folder into the column {on!r} too"
            )
        elif (sample := next(iter(found.values()))).row:
            raise WdsrayError(
                f"{name!r} has two rows for the sample {sample.stem!r}: {sample.row[on]!r} and "
                f"{row[on]!r}.\nFix: keep one row for the files that share a stem"
            )
        else:
            sample.row = row
    if lacking := [name for sample in samples if not sample.row for name in sample.names]:
        left_out["files_without_row"] = lacking
    return on, rows, [sample for sample in samples if sample.row]


class _Finder:
    """Finds samples by the end of a file's path, with or without the extension."""

    def __init__(self, samples: list[Loose]) -> None:
        self._whole: dict[str, dict[str, Loose]] = defaultdict(dict)
        self._ends: dict[str, dict[str, Loose]] = defaultdict(dict)
        for sample in samples:
            for name in (sample.stem, *sample.names):
                self._whole[name][sample.stem] = sample
                for end in _ends(name):
                    self._ends[end][sample.stem] = sample

    def find(self, text: str) -> dict[str, Loose]:
        ends = _ends(text.replace("\\", "/").removeprefix("./"))
        # The table may give more of a path than lies under the folder, or less, but not another.
        longer = (self._whole[end] for end in ends if end in self._whole)
        return self._whole.get(ends[0]) or self._ends.get(ends[0]) or next(longer, {})


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _columns(read: _Read, data: bytes, name: str) -> list[str]:
    """A text table's header is found by a cell of it, so try those of its first lines."""
    with suppress(OSError, EOFError):
        data = gzip.decompress(data)
    with suppress(pa.ArrowException, OSError):
        return pq.read_schema(pa.BufferReader(data)).names
    text = data[:65536].decode("utf-16" if b"\0" in data[:4] else "utf-8-sig", "replace")
    lines = [re.findall(r'[^,;\t|"]+', line) for line in text.splitlines()[:10]]
    for cell in (cell.strip() for cells in lines for cell in cells[:3] if cell.strip()):
        with suppress(WdsrayError):
            header = read(on=cell).column_names
            if not any(label.startswith("column_") for label in header[1:]):  # Not a title row.
                return header
    raise WdsrayError(
        f"Found no header in {name!r}.\nFix: name the column of files with on= (--on)"
    )


def _guess(read: _Read, columns: list[str], name: str, finder: _Finder, count: int) -> str:
    matching = []
    for column in columns:
        with suppress(WdsrayError):
            cells = read(on=column)[column].to_pylist()
            found = sum(bool(finder.find(cell)) for cell in set(cells))
            if 2 * found > min(len(cells), count):
                matching.append(column)
    if len(matching) != 1:
        problem = "Several columns" if matching else "No column"
        raise WdsrayError(
            f"{problem} of {name!r} {'name' if matching else 'names'} most of the files: "
            f"{examples(matching or columns, 20)}.\nFix: say which holds file names with on= (--on)"
        )
    return matching[0]
