"""The options that say which samples a command reads."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from wdsray.common.limits import Limits
from wdsray.errors import examples

if TYPE_CHECKING:
    from wdsray.api.samples import Samples


def option(panel: str, help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


_READ, _CHOOSE = "Reading", "Choosing samples"
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Reading:
    """The arguments of `wdsray.read`, `attach`, `join` and `where`."""

    shards: Annotated[
        list[str],
        typer.Argument(metavar="SHARDS", help="Files, folders, globs, brace patterns or URLs."),
    ]
    key: Annotated[
        Literal["first_dot", "last_dot"], option(_READ, "Where a key ends in a file's name.")
    ] = "first_dot"
    channels: Annotated[
        str | None, option(_READ, "Finds a channel's label at the end of a key.", "REGEX")
    ] = None
    select_channels: Annotated[
        str | None, option(_READ, "Read only these channels, in this order.", "LABEL,LABEL")
    ] = None
    key_pattern: Annotated[
        str | None, option(_READ, "Its named groups in the keys become columns.", "REGEX")
    ] = None
    index_dir: Annotated[
        str | None, option(_READ, "Where indexes are kept, if not in the cache.", "FOLDER")
    ] = None
    allow_pipe: Annotated[
        bool, option(_READ, "Run the commands in pipe: URLs.", None, "--allow-pipe")
    ] = False
    header: Annotated[
        list[str] | None, option(_READ, "An HTTP header for the shards' hosts.", "'NAME: VALUE'")
    ] = None
    outage_timeout: Annotated[
        float, option(_READ, "Wait this long for storage to come back.", "SECONDS")
    ] = 600
    limit: Annotated[
        list[str] | None, option(_READ, "Change a size limit, such as pixels.", "NAME=NUMBER")
    ] = None
    reader_label: Annotated[
        list[str] | None, option(_READ, "Read on the nodes with this label.", "KEY=VALUE")
    ] = None
    concurrency: Annotated[int | None, option(_READ, "The most read tasks at a time.", "N")] = None
    table: Annotated[
        list[str] | None, option(_CHOOSE, "A table to join: its files, folder or glob.", "FILE")
    ] = None
    on: Annotated[
        list[str] | None,
        option(_CHOOSE, "The table's column of keys; or, repeated, ours=the table's.", "COLUMN"),
    ] = None
    table_sheet: Annotated[str | None, option(_CHOOSE, "The workbook's sheet.", "NAME")] = None
    separator: Annotated[str | None, option(_CHOOSE, "What divides its cells.", "CHARACTER")] = None
    decimal: Annotated[Literal[".", ","] | None, option(_CHOOSE, "Its decimal mark.")] = None
    attach: Annotated[
        list[str] | None, option(_CHOOSE, "Other shards, whose fields are added by key.", "SHARDS")
    ] = None
    missing: Annotated[
        Literal["error", "drop", "keep"], option(_CHOOSE, "For samples with no row or group.")
    ] = "error"
    duplicates: Annotated[
        Literal["error", "drop", "keep", "expand"], option(_CHOOSE, "For keys in several rows.")
    ] = "error"
    where: Annotated[
        list[str] | None,
        option(_CHOOSE, "Keep these. Repeat a column to keep any of its values.", "COLUMN=VALUE"),
    ] = None

    def build(self) -> Any:
        """What the command's function takes first."""
        return self.samples()

    def samples(self, skip_bad: bool = False) -> "Samples":
        import wdsray

        if bool(self.table) != bool(self.on):
            raise ValueError("--table and --on go together: --on names the table's column of keys")
        labels = dict(_pairs("--reader-label", self.reader_label))
        read = partial(
            wdsray.read,
            on_error="warn" if skip_bad else "raise",
            key=self.key,
            index_dir=self.index_dir,
            allow_pipe=self.allow_pipe,
            outage_timeout=self.outage_timeout,
            headers=_headers(self.header or ()) or None,
            limits=_limits(dict(_pairs("--limit", self.limit))),
            readers=wdsray.Readers(label_selector=labels or None, concurrency=self.concurrency),
        )
        chosen = None if self.select_channels is None else self.select_channels.split(",")
        samples = read(
            self.shards,
            channels=self.channels,
            select_channels=chosen,
            key_pattern=self.key_pattern,
        )
        for other in self.attach or ():
            samples = samples.attach(read(other), missing=self.missing)
        if self.table and self.on:
            names = "missing", "duplicates", "separator", "decimal"
            rules = {name: getattr(self, name) for name in names}
            samples = samples.join(self.table, _on(self.on), sheet=self.table_sheet, **rules)
        wanted: dict[str, list[Any]] = {}
        for column, text in _pairs("--where", self.where):
            wanted.setdefault(column, []).extend(_meanings(text))
        for column, values in wanted.items():
            samples = samples.where(column, values)
        return samples


@dataclass(frozen=True)
class ReadingOrSkipping(Reading):
    """For the commands that stop at bad data. The others list all of it."""

    skip_bad: Annotated[
        bool, option(_READ, "Warn of bad shards and samples, and go on.", None, "--skip-bad")
    ] = False

    def build(self) -> Any:
        return self.samples(self.skip_bad)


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


def _on(given: list[str]) -> str | dict[str, str]:
    """A name by itself is the table's column of keys. Among several, it is a column of both."""
    if len(given) == 1 and "=" not in given[0]:
        return given[0]
    return {ours: theirs or ours for ours, _, theirs in (text.partition("=") for text in given)}


def _headers(given: Iterable[str]) -> dict[str, str]:
    parts = [text.partition(":") for text in given]
    if not all(name.strip() and colon for name, colon, _ in parts):
        raise ValueError("--header: give a name, ':' and a value")  # The text may be a secret.
    return {name.strip(): value.strip() for name, _, value in parts}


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
