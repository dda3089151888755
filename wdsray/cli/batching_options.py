"""The two ways to give `wdsray plan` its pipeline: by flags, or by the name of the user's own."""

import importlib
import json
import os
import re
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wdsray.cli.reading_options import ReadingOrSkipping, option
from wdsray.errors import examples, wrap_error

if TYPE_CHECKING:
    from wdsray import Batches, Samples

_PIPELINE = re.compile(r"(?!pipe:)([\w.]+|[^:]+\.py):([^\W\d]\w*)")
_QUOTA = re.compile(r"([^=]+)=(.+):(\d+)")
_LIMIT = re.compile(r"(.+)=(\d*\.?\d+)")
_SHAPE = re.compile(r"(\d+)x(\d+)")
_PANEL = "Batches from flags"


@dataclass(frozen=True)
class Batching(ReadingOrSkipping):
    """The order steps and the batch step, for those who have no pipeline yet."""

    shards: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="Shards, or your own Batches as module:name or path/to/file.py:name.",
        ),
    ]
    length: str | None = field(default=None, compare=False)  # `plan` itself declares --length.
    batch_size: Annotated[
        int | None, option(_PANEL, "The size; with --group or --budget, the largest.", "N")
    ] = None
    group: Annotated[
        list[str] | None, option(_PANEL, "One group per batch.", "COLUMN", "--group", "--group-by")
    ] = None
    budget: Annotated[
        float | None,
        option(_PANEL, "Batch by the column --length: longest x count <= budget.", "NUMBER"),
    ] = None
    shuffle: Annotated[bool, option(_PANEL, "Whether to shuffle.")] = True
    seed: Annotated[int, option(_PANEL, "The shuffle's seed.", "N")] = 0
    window: Annotated[int | None, option(_PANEL, "See this many samples at a time.", "N")] = None
    drop_last: Annotated[bool, option(_PANEL, "Drop short batches.", None, "--drop-last")] = False
    quota: Annotated[
        list[str] | None,
        option(_PANEL, "N of each piece of a --group are such samples.", "COLUMN=VALUE:N"),
    ] = None
    groups: Annotated[
        int | None, option(_PANEL, "Pieces of --batch-size in a batch, each of another group.", "N")
    ] = None
    even: Annotated[bool, option(_PANEL, "Cut a --group evenly.", None, "--even")] = False
    together: Annotated[
        bool, option(_PANEL, "A --group's pieces come in a row.", None, "--together")
    ] = False
    pack: Annotated[
        int | None, option(_PANEL, "Pack by --length into --batch-size rows this long.", "N")
    ] = None
    split: Annotated[bool, option(_PANEL, "Let --pack cut samples.", None, "--split")] = False
    row_limit: Annotated[
        list[str] | None, option(_PANEL, "A row of --pack keeps within this sum.", "COLUMN=NUMBER")
    ] = None
    bucket: Annotated[
        str | None, option(_PANEL, "Batch by the aspect ratio of this image.", "FIELD")
    ] = None
    shapes: Annotated[
        str | None,
        option(_PANEL, "For --bucket: as in 512x512,384x640, or a pixel count.", "HxW,..."),
    ] = None

    def build(self) -> "Batches":
        name, *others = self.shards
        if others or os.path.exists(name) or not _PIPELINE.fullmatch(name):
            return self._batched(super().build())
        if self != Batching(self.shards):
            raise ValueError(f"{name} says how to read and batch: leave those options out")
        return _load(*name.split(":"))

    def _batched(self, samples: "Samples") -> "Batches":
        length = self.length
        samples = samples if self.window is None else samples.window(self.window)
        samples = samples.shuffle(seed=self.seed) if self.shuffle else samples
        if not self.group and (self.quota or self.groups is not None or self.even or self.together):
            raise ValueError("--quota, --groups, --even and --together need --group")
        if (self.split or self.row_limit) and self.pack is None:
            raise ValueError("--split needs --pack, and so does --row-limit")
        if self.bucket or self.shapes:
            if not (self.bucket and self.shapes) or self.batch_size is None:
                raise ValueError("--bucket, --shapes and --batch-size go together")
            if self.group or self.pack is not None or self.budget is not None:
                raise ValueError("--bucket takes no --group, --pack or --budget")
            shapes = _shapes(self.shapes)
            return samples.batch_by_shape(
                self.bucket, self.batch_size, shapes, drop_last=self.drop_last
            )
        if self.pack is not None:
            if not length or self.group or self.drop_last or self.budget is not None:
                raise ValueError("--pack needs --length, and no --group, --budget or --drop-last")
            rows = 1 if self.batch_size is None else self.batch_size
            limits = dict(map(_limit, self.row_limit or ()))
            return samples.batch_packed(length, self.pack, rows, split=self.split, limits=limits)
        if self.budget is not None:
            if not length or self.group or self.drop_last:
                raise ValueError("--budget needs --length, and takes no --group or --drop-last")
            return samples.batch_by_length(length, self.budget, self.batch_size)
        if self.group:
            return samples.batch_by(
                self.group,
                self.batch_size,
                self.drop_last,
                quota=_quota(self.quota) if self.quota else None,
                groups=self.groups,
                even=self.even,
                together=self.together,
                missing=self.missing,
            )
        if self.batch_size is None:
            raise ValueError(
                "Say how to batch: --batch-size, --group, or --length with --budget or --pack"
            )
        return samples.batch(self.batch_size, self.drop_last)


def _quota(given: list[str]) -> tuple[str, dict[Any, int]]:
    """A value is text, unless it is a number, true or false as JSON writes them."""
    columns, counts = set(), {}
    for text in given:
        if not (found := _QUOTA.fullmatch(text)):
            raise ValueError(f"--quota {text!r}: give COLUMN=VALUE:N, such as role=negcon:8")
        column, value, count = found.groups()
        with suppress(ValueError):
            value = parsed if isinstance(parsed := json.loads(value), str | int | float) else value
        columns.add(column)
        counts[value] = int(count)
    if len(columns) > 1:
        raise ValueError(f"--quota names {examples(sorted(columns))}: give one column")
    return columns.pop(), counts


def _limit(text: str) -> tuple[str, float]:
    if not (found := _LIMIT.fullmatch(text)):
        raise ValueError(f"--row-limit {text!r}: give COLUMN=NUMBER, such as '*.jpg.count=18'")
    return found[1], float(found[2])


def _shapes(text: str) -> list[tuple[int, int]] | int:
    if text.isdecimal():
        return int(text)
    shapes = []
    for shape in text.split(","):
        if not (found := _SHAPE.fullmatch(shape.strip())):
            raise ValueError(f"--shapes {text!r}: give HxW,..., such as 512x512,384x640, or pixels")
        shapes.append((int(found[1]), int(found[2])))
    return shapes


def _load(module: str, name: str) -> "Batches":
    """The `Batches` of that name, or what the function of that name returns."""
    from wdsray import Batches

    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(module) if is_file else "."))
    try:
        names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
        found = names[name]() if callable(names.get(name)) else names.get(name)
    except Exception as error:
        raise wrap_error(error, f"{module}:{name}", skippable=False) from None
    if not isinstance(found, Batches):
        what = f"is a {type(found).__name__}" if name in names else "does not exist"
        raise ValueError(
            f"{module}:{name} {what}. Name a pipeline that ends in a batch step, or a function "
            "without arguments that returns one"
        )
    return found
