"""The `wdsray` command. Its modules import nothing heavy until a command runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from wdsray.cli.batching_options import Batching
from wdsray.cli.command import register
from wdsray.cli.reading_options import Reading, ReadingOrSkipping
from wdsray.tools import index, inspect, pack, plan, reshard, verify

app = typer.Typer(
    help="Make, check and plan WebDataset tar shards.",
    epilog="Exit codes: 0 done, 1 a bad shard or sample, 2 wrong usage, 3 any other failure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
register(app, inspect.inspect, Reading, columns="--column -c")
register(app, verify.verify, Reading)
register(app, index.index, Reading, columns="--column -c")
register(app, pack.pack, sheet="--table-sheet")
register(app, reshard.reshard, ReadingOrSkipping, group_by="--group --group-by")
register(app, plan.plan, Batching, group="--purity")


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, and end the process with its exit code."""
    try:
        app(args=argv, prog_name="wdsray")
    finally:
        sys.stdout = sys.stderr  # Ray forwards what its workers print until the very end.
