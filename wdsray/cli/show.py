"""Each command's result, for people. Text from the data goes through `printable`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from wdsray.errors import DataError, examples, printable
from wdsray.tools.figures import count, figures, span

Result = dict[str, Any]


def inspect(console: Console, result: Result) -> None:
    each, size = result["samples_per_shard"], result["bytes"]
    line = f"{_amount(result)}, {span(each['min'], each['max'])} in each"
    _say(console, line if size is None else f"{line}; {decimal(size)}", "bold")
    if ignored := result["ignored_files"]:
        _say(console, f"{count(ignored, 'file')} not named KEY.FIELD, and ignored")
    rows = []
    for name, field in result["fields"].items():
        nbytes = field["bytes"]
        sizes = [decimal(round(nbytes[part])) if nbytes else "" for part in ("mean", "max")]
        rows.append([name, field["type"], f"{field['samples']:,}", *sizes, field["example"] or ""])
    _table(console, ["Field", "Type", ">Samples", ">Mean", ">Largest", "First sample"], rows)
    for name, field in result["fields"].items():
        if field["channels"]:
            _say(console, f"{name} stacks the channels {examples(field['channels'], 20)}")
        if field["missing"]:
            lacking = (
                f"{count(field['missing'], 'sample')}, such as {examples(field['missing_from'])}"
            )
            _say(console, f"{name} is missing from {lacking}", "yellow")
    for name, column in result["columns"].items():
        rows = [
            [repr(row["value"]), f"{row['samples']:,}", f"{row['samples'] / result['samples']:.1%}"]
            for row in column["counts"]
        ]
        _table(console, [f"<{name}", ">Samples", ">Share"], rows)
        line = f"{name} has {count(column['distinct'], 'distinct value')}"
        if ends := column["range"]:
            low, high, mean = (float(ends[part]) for part in ("min", "max", "mean"))
            line += f" from {low:,.10g} to {high:,.10g}, mean {mean:,.6g}"
        _say(console, f"{line}; {column['missing']:,} missing")
    if result["sheet"]:
        _say(console, f"Contact sheet: {result['sheet']}")


def verify(console: Console, result: Result) -> None:
    bad = f"{result['bad_samples']:,} bad"
    damaged = f"{result['damaged_shards']:,} of {count(result['shards'], 'shard')} damaged"
    style = "bold red" if result["problems"] else "bold green"
    _say(console, f"{count(result['good_samples'], 'good sample')}, {bad}; {damaged}", style)
    if unknown := result["not_decoded"]:
        _say(console, f"Read but not decoded, as the type is unknown: {examples(unknown, 20)}")


def index(console: Console, result: Result) -> None:
    columns = f", with {examples(result['columns'], 20)}" if result["columns"] else ""
    _say(console, f"Indexed {_amount(result)}{columns}", "bold")


def pack(console: Console, result: Result) -> None:
    urls = result["shards"]
    _say(console, f"Wrote {_amount({**result, 'shards': len(urls)})}", "bold")
    for url in urls if len(urls) < 5 else [*urls[:2], "...", urls[-1]]:
        _say(console, f"  {url}")
    if renamed := result.get("renamed_keys"):
        _say(console, f"Dots became '_' in {count(renamed, 'key')}", "yellow")
    for field, labels in result.get("channels", {}).items():
        _say(
            console,
            f"{field} has the channels {examples(labels, 20)}; read with the same --channels",
        )
    if classes := result.get("classes"):
        _say(console, f"Classes, in the order of cls: {examples(classes, 20)}")


reshard = pack


def plan(console: Console, result: Result) -> None:
    _say(console, f"Epoch {result['epoch']} of {', '.join(result['pipeline'])}", "bold")
    _table(console, ["", ">", ""], figures(result))
    if result["report"]:
        _say(console, f"Report: {result['report']}")


def problems(console: Console, listed: Sequence[Result]) -> str:
    """One line for each problem, then each distinct fix once. Returns the fixes."""
    for problem in listed:
        place = problem["shard"], problem["key"], problem["field"]
        _say(console, str(DataError(problem["problem"], None, *place)), "red")
    fixes = list(dict.fromkeys(problem["fix"] for problem in listed if problem["fix"]))
    for fix in fixes:
        _say(console, f"Fix: {fix}")
    return "\n".join(fixes)


def _amount(result: Result) -> str:
    return f"{count(result['samples'], 'sample')} in {count(result['shards'], 'shard')}"


def _say(console: Console, line: str, style: str = "") -> None:
    console.print(Text(printable(line), style), soft_wrap=True)


def _table(console: Console, heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A head's first character may be "<" or ">", which aligns its column."""
    columns = [
        Column(
            Text(printable(head[1:] if head[:1] in "<>" else head)),
            justify="right" if head[:1] == ">" else "left",
            overflow="fold",
        )
        for head in heads
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_header=bool(heads[0]))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print(table)
