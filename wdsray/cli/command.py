"""What all commands share: `--json`, `--address`, error messages and exit codes."""

import dataclasses
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from enum import IntEnum
from functools import partial
from typing import Annotated, Any, TextIO

import typer
from rich.console import Console

from wdsray import loopback
from wdsray.cli import show
from wdsray.errors import DataError, WdsrayError, printable

Result = dict[str, Any]

# The library's messages name its arguments. These are the same on the command line.
_FLAGS = {
    "key='last_dot'": "--key last_dot",
    "select_channels=": "--select-channels",
    "allow_pickle=": "--allow-pickle",
    "allow_pipe=": "--allow-pipe",
    "overwrite=": "--overwrite",
    "on_error=": "--skip-bad",
    "missing='drop'": "--missing drop",
    "duplicates=": "--duplicates",
    "separator=": "--separator",
    "sheet=": "--table-sheet",
    "headers=": "--header",
    "outage_timeout": "--outage-timeout",
    "decimal=": "--decimal",
    "Limits(": "--limit NAME=NUMBER",
}


class Exit(IntEnum):
    DONE = 0
    BAD_DATA = 1
    USAGE = 2
    FAILED = 3


@dataclasses.dataclass(frozen=True)
class Common:
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on stdout.")
    ] = False
    address: Annotated[
        str | None,
        typer.Option(
            envvar="RAY_ADDRESS",
            metavar="HOST:PORT",
            help="The Ray cluster to use, or 'auto'. Without it, one starts on 127.0.0.1.",
        ),
    ] = None


def register(app: typer.Typer, command: Callable[..., Result]) -> None:
    """Add a command. A parameter whose type is a dataclass stands for one option per field."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        n: p.annotation for n, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    plain = [parameter for name, parameter in own.items() if name not in groups]
    for group in (*groups.values(), Common):
        plain += inspect.signature(group).parameters.values()

    def run(context: typer.Context, **given: Any) -> None:
        def gather(group: Any) -> Any:
            return group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})

        common, gathered = gather(Common), {name: gather(kind) for name, kind in groups.items()}
        flags = {flag for parameter in context.command.params for flag in parameter.opts}
        work, out = partial(command, **gathered, **given), sys.stdout
        with redirect_stdout(sys.stderr):
            raise typer.Exit(_run(command.__name__, work, common, flags, out))

    parameters = [inspect.signature(run).parameters["context"], *plain]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    app.command(command.__name__, help=command.__doc__)(run)


def _run(
    name: str, work: Callable[[], Result], common: Common, flags: set[str], out: TextIO
) -> Exit:
    if common.address not in (None, "local"):
        os.environ["RAY_ADDRESS"] = str(common.address)
    else:
        os.environ.pop("RAY_ADDRESS", None)
        loopback.confine()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _tell("Warning", str(message))
            result = _plain(work())
    except Exception as error:
        if os.environ.get("WDSRAY_TRACEBACK"):
            raise
        code, message = _explain(error)
        _tell("Error", message + _hint(message, flags))
        if common.as_json:
            print(json.dumps({"error": message, "exit_code": code}), file=out)
        return code
    if common.as_json:
        print(json.dumps(result, indent=2), file=out)
    else:
        # Without markup, emoji and highlighting, Rich prints the data's text as it is.
        console = Console(file=out, markup=False, emoji=False, highlight=False)
        getattr(show, name)(console, result)
        fixes = show.problems(console, result.get("problems", []))
        if hint := _hint(fixes, flags):
            console.print(hint.strip())
    return Exit.BAD_DATA if result.get("problems") else Exit.DONE


def _plain(result: Result) -> Result:
    """Only what strict JSON can hold: a table's dates and infinities become text."""
    return json.loads(json.dumps(result, default=str), parse_constant=str)


def _explain(error: BaseException) -> tuple[Exit, str]:
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    if isinstance(error, WdsrayError | OSError):
        return Exit.BAD_DATA if isinstance(error, DataError) else Exit.FAILED, message
    if isinstance(error, ValueError):
        return Exit.USAGE, message
    return Exit.FAILED, f"{type(error).__name__}: {message}\nFor more, set WDSRAY_TRACEBACK=1"


def _hint(message: str, flags: set[str]) -> str:
    found = [flag for text, flag in _FLAGS.items() if text in message and flag.split()[0] in flags]
    return f"\nOn the command line: {', '.join(found)}" if found else ""


def _tell(label: str, message: str) -> None:
    print(f"{label}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
