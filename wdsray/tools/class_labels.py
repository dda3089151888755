"""Gives packed samples their `cls`, from folders or from a table's column."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError, examples
from wdsray.storage import urls
from wdsray.tools.loose_files import LeftOut, LooseSample, top_folders
from wdsray.writer.output import Output

LABELS = ("cls", "label", "class")
FORMAT = 1
_RECORD = ".wdsray-classes-"

_SPLIT = re.compile(
    r"(?i)([a-z0-9]+[-_ ])?(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)"
    r"[-_ ]?(set|data|images|split|\d*)"
)
# Names that say what part of a sample a folder holds.
_PART = re.compile(
    r"(?i)(.*[-_ ])?((jpeg)?image|img|photo|frame|rgb|depth|mask|label|annotation|ann|seg"
    r"|segmentation(class)?|gt|ground_?truth|input|target|audio|wav|video|transcript|text|txt"
    r"|caption|noisy|clean|hr|lr)s?(tr|ts)?"
)


def by_folder(
    samples: list[LooseSample], root: Path, level: int | None, output: Output, left_out: LeftOut
) -> tuple[list[LooseSample], list[str]]:
    """The samples that are in a class folder, and the classes. All samples, if there are none.

    Empty folders count, and so do those of the splits beside `root`, so that a split which lacks a
    class numbers the others alike.
    """
    if level is None:
        _refuse_other_layouts(samples)
        level = 1
    paths = [sample.stem.split("/") for sample in samples]
    names = [path[level - 1] if 0 < level < len(path) else None for path in paths]
    if not (found := set(filter(None, names))):
        return samples, []
    if level == 1:
        found |= top_folders(root, output.folder)
        beside = root.parent.iterdir() if _SPLIT.fullmatch(root.name) else ()
        splits = (path for path in beside if _SPLIT.fullmatch(path.name) and path.is_dir())
        others = [top_folders(path, output.folder) for path in splits]
        found = found.union(*(other for other in others if other & found))
    classes = _numbered(found, output)
    numbers = {name: number for number, name in enumerate(classes)}
    for sample, name in zip(samples, names, strict=True):
        if name:
            sample.cls, sample.row = numbers[name], {"class": name}
        else:
            left_out["files_outside_class_folders"] += sample.names
    return [sample for sample in samples if sample.row], classes


def by_column(samples: list[LooseSample], rows: list[dict[str, Any]], output: Output) -> list[Any]:
    """Whole numbers are labels as they are; the names in all rows are numbered."""
    columns = {name.lower(): name for row in rows[:1] for name in row}
    if (column := next((columns[name] for name in LABELS if name in columns), None)) is None:
        return []
    labels = [row[column] for row in rows if row[column] is not None]
    kinds = set(map(type, labels))
    if kinds == {str}:
        classes = _numbered(labels, output)
        numbers = {label: number for number, label in enumerate(classes)}
    elif kinds in ({int}, {bool}):
        classes = sorted(set(labels))
        numbers = {label: int(label) for label in classes}
    else:
        return []  # Such as measurements, which stay in `json`.
    for sample in samples:
        sample.cls = numbers.get(sample.row[column])
    return classes


def record(classes: list[Any], output: Output) -> None:
    """Store the names beside the shards, for later packs to number theirs alike."""
    url = urls.join(output.folder, _record_name(output))
    if classes and isinstance(classes[0], str):
        output.storage.write_file(url, json.dumps({"format": FORMAT, "classes": classes}).encode())
    elif output.storage.stat(url):
        output.storage.delete(url)


def _record_name(output: Output) -> str:
    return f"{_RECORD}{digest(output.pattern, 4)}.json"


def _numbered(names: Iterable[str], output: Output) -> list[str]:
    """The classes that related packs have numbered, and then the new names in sorted order."""
    own = set(names)
    earlier = max(_related(own, output), key=len, default=[])
    return [*earlier, *sorted(own - set(earlier))]


def _related(names: set[str], output: Output) -> Iterator[list[str]]:
    """The classes of other packs: in the output's folder, or in that of a split beside it."""
    storage, (parent, own) = output.storage, urls.parent(output.folder.rstrip("/"))
    beside = sorted(storage.names(parent) - {own}) if _SPLIT.fullmatch(own) else []
    for folder in [output.folder, *(urls.join(parent, n) for n in beside if _SPLIT.fullmatch(n))]:
        for name in sorted(storage.names(folder)):
            if name.startswith(_RECORD) and (folder, name) != (output.folder, _record_name(output)):
                classes = json.loads(storage.read_file(urls.join(folder, name)) or b"")["classes"]
                if folder == output.folder or names & set(classes):
                    yield classes


def _refuse_other_layouts(samples: list[LooseSample]) -> None:
    """Raise where the top folders look like anything but classes."""
    stems, fields, inner = (defaultdict[str, set[str]](set) for _ in range(3))
    for sample in samples:
        top, slash, rest = sample.stem.partition("/")
        if slash:
            stems[top].add(rest)
            fields[top].update(name.rpartition(".")[2].lower() for name in sample.names)
            inner[top].update(rest.split("/")[:-1][:1])

    def refusal(problem: str, fix: str) -> WdsrayError:
        return WdsrayError(
            f"The folders {examples(stems)} {problem}.\nFix: {fix}. Or pass class_level= "
            "(--class-level): 1 if they are classes, 2 if the folders in them are, 0 for no classes"
        )

    if sum(bool(_SPLIT.fullmatch(top)) for top in stems) * 2 > len(stems):
        raise refusal("look like splits, not classes", "pack each one by itself")
    if 1 < len(stems) <= 8:
        for one, other in combinations(stems, 2):
            parts = sum(bool(_PART.fullmatch(top)) for top in (one, other))
            paired = 2 * len(stems[one] & stems[other]) > max(len(stems[one]), len(stems[other]))
            if (parts == 2 and len(stems) <= 4) or (
                paired and (parts or not fields[one] & fields[other])
            ):
                raise refusal(
                    "look like parts of the same samples, not classes",
                    "put each sample's files side by side, as in a.jpg and a.mask.png",
                )
    counts = Counter(name for names in inner.values() for name in names)
    if len(shared := sorted(name for name in counts if counts[name] == len(stems))) > 1:
        raise refusal(
            f"each hold the folders {examples(shared)}, so either could be the classes",
            "pack each one by itself",
        )
