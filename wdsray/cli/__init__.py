"""The `wdsray` command. Its modules import nothing heavy until a command runs."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import typer

from wdsray.cli import check, make, plan
from wdsray.cli.command import register

app = typer.Typer(
    help="Make, check and plan WebDataset tar shards, with Ray.",
    epilog="Exit codes: 0 done, 1 a bad shard or sample, 2 wrong usage, 3 any other failure.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (check.inspect, check.verify, check.index, make.pack, make.reshard, plan.plan):
    register(app, _command)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, and end the process with its exit code."""
    try:
        app(args=argv, prog_name="wdsray")
    finally:
        sys.stdout = sys.stderr  # Ray forwards what its workers print until the very end.
