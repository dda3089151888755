"""Options that several commands take, and what they stand for."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from wdsray.errors import examples
from wdsray.limits import Limits

if TYPE_CHECKING:
    from wdsray.samples import Samples


def option(panel: str | None, help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


_READ, _CHOOSE, _WRITE = "Reading", "Choosing samples", "Writing"
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}

Choice = Literal["error", "drop", "keep"]
Shards = Annotated[
    list[str],
    typer.Argument(metavar="SHARDS", help="Files, folders, globs, brace patterns or URLs."),
]
Pickles = Annotated[
    bool, option(_READ, "Load pickles, which can run code.", None, "--allow-pickle")
]
SkipBad = Annotated[
    bool, option(_READ, "Warn of bad shards and samples, and go on.", None, "--skip-bad")
]


@dataclass(frozen=True)
class Reading:
    """The arguments of `wdsray.read`, `join` and `where`."""

    key: Annotated[
        Literal["first_dot", "last_dot"], option(_READ, "Where a key ends in a file's name.")
    ] = "first_dot"
    channels: Annotated[
        str | None, option(_READ, "Finds a channel's label at the end of a key.", "REGEX")
    ] = None
    index_dir: Annotated[
        str | None, option(_READ, "Where indexes are kept, if not in the cache.", "FOLDER")
    ] = None
    allow_pipe: Annotated[
        bool, option(_READ, "Run the commands in pipe: URLs.", None, "--allow-pipe")
    ] = False
    limit: Annotated[
        list[str] | None, option(_READ, "Change a size limit, such as pixels.", "NAME=NUMBER")
    ] = None
    reader_label: Annotated[
        list[str] | None, option(_READ, "Read on the nodes with this label.", "KEY=VALUE")
    ] = None
    concurrency: Annotated[int | None, option(_READ, "The most read tasks at a time.", "N")] = None
    table: Annotated[
        str | None, option(_CHOOSE, "A CSV, TSV or Parquet table to join.", "FILE")
    ] = None
    on: Annotated[str | None, option(_CHOOSE, "The table's column of sample keys.", "COLUMN")] = (
        None
    )
    missing: Annotated[Choice, option(_CHOOSE, "For samples with no row or group.")] = "error"
    duplicates: Annotated[Choice, option(_CHOOSE, "For keys in several rows.")] = "error"
    where: Annotated[
        list[str] | None,
        option(_CHOOSE, "Keep these. Repeat a column to keep any of its values.", "COLUMN=VALUE"),
    ] = None

    def samples(self, shards: list[str], skip_bad: bool = False) -> "Samples":
        import wdsray

        if (self.table is None) != (self.on is None):
            raise ValueError("--table and --on go together: --on names the table's column of keys")
        labels = dict(_pairs("--reader-label", self.reader_label))
        samples = wdsray.read(
            shards,
            on_error="warn" if skip_bad else "raise",
            key=self.key,
            channels=self.channels,
            index_dir=self.index_dir,
            allow_pipe=self.allow_pipe,
            limits=_limits(dict(_pairs("--limit", self.limit))),
            readers=wdsray.Readers(label_selector=labels or None, concurrency=self.concurrency),
        )
        if self.table is not None and self.on is not None:
            rules: dict[str, Any] = {"missing": self.missing, "duplicates": self.duplicates}
            samples = samples.join(self.table, self.on, **rules)
        wanted: dict[str, list[Any]] = {}
        for column, text in _pairs("--where", self.where):
            wanted.setdefault(column, []).extend(_meanings(text))
        for column, values in wanted.items():
            samples = samples.where(column, values)
        return samples


@dataclass(frozen=True)
class Writing:
    """How `pack` and `reshard` cut and order their shards."""

    max_samples: Annotated[int | None, option(_WRITE, "The most samples in a shard.", "N")] = None
    max_bytes: Annotated[
        str | None, option(_WRITE, "The most bytes in a shard, such as 500MB or 1GiB.", "SIZE")
    ] = None
    shuffle: Annotated[bool, option(_WRITE, "Shuffle all samples.", None, "--shuffle")] = False
    seed: Annotated[int, option(_WRITE, "The shuffle's seed.", "N")] = 0
    overwrite: Annotated[
        bool, option(_WRITE, "Replace shards that another run wrote.", None, "--overwrite")
    ] = False

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"max_bytes": None if self.max_bytes is None else size(self.max_bytes)}


def size(text: str) -> int:
    """Bytes, from a number with or without a unit."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower())):
        raise ValueError(f"{text!r} is not a size: give one such as 1000000, 500MB or 1GiB")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])


def _limits(given: dict[str, str]) -> Limits:
    known = [field.name for field in fields(Limits)]
    if unknown := given.keys() - known:
        raise ValueError(f"--limit: there is no {examples(unknown)}, only {examples(known)}")
    return Limits(**{name: size(text) for name, text in given.items()})


def _pairs(flag: str, given: list[str] | None) -> Iterator[tuple[str, str]]:
    for text in given or ():
        name, equals, value = text.partition("=")
        if not name or not equals:
            raise ValueError(f"{flag} {text!r}: give a name, '=' and a value")
        yield name, value


def _meanings(text: str) -> list[Any]:
    """A shell has only text, so `7` stands for the number too. `007` is no JSON, and stays text."""
    try:
        value = json.loads(text)
    except ValueError:
        return [text]
    return [text] if isinstance(value, list | dict) else [text, value]
