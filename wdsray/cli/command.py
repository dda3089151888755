"""Turns a tool into a command: its options, `--json`, `--address`, messages and exit codes."""

import dataclasses
import inspect
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from enum import IntEnum
from typing import Annotated, Any, TextIO, get_type_hints

import typer
from rich.console import Console

from wdsray.cli import show
from wdsray.cli.reading_options import Reading, size
from wdsray.errors import DataError, WdsrayError, printable

Result = dict[str, Any]

_DOCUMENTED = re.compile(r"^    (\w+): (.+(?:\n {8}.+)*)", re.MULTILINE)  # An entry under "Args:".

# The library's messages name its arguments. These are their flags.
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
            help="The Ray cluster to use, or 'auto'. Without one, this machine's cores work.",
        ),
    ] = None


def register(
    app: typer.Typer, tool: Callable[..., Result], source: type[Reading] | None = None, **flags: str
) -> None:
    """Make a command of a function in `wdsray.tools`, with an option for each of its parameters.

    Args:
        app: What to add it to.
        tool: The function.
        source: The options that build its first argument, if that is a pipeline.
        flags: By parameter, the flags that are not simply its name.
    """
    own = _options(tool, flags, skip=1 if source else 0)
    listed = [*(_parameters(source) if source else ()), *own.values(), *_parameters(Common)]
    declared = {p.name: p for p in listed}  # An option that `source` shares is the tool's.

    def run(context: typer.Context, **given: Any) -> None:
        def filled(group: Any) -> Any:
            return group(**{field.name: given[field.name] for field in dataclasses.fields(group)})

        def work() -> Result:
            arguments = {name: given[option.name] for name, option in own.items()}
            arguments = {
                name: size(value) if _is_size(name) else value
                for name, value in arguments.items()
                if value is not None
            }
            return tool(filled(source).build(), **arguments) if source else tool(**arguments)

        known = {flag for parameter in context.command.params for flag in parameter.opts}
        out = sys.stdout
        with redirect_stdout(sys.stderr):
            raise typer.Exit(_run(tool.__name__, work, filled(Common), known, out))

    parameters = [_parameters(run)[0], *declared.values()]
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    app.command(tool.__name__, help=(tool.__doc__ or "").partition("\n")[0])(run)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _options(
    tool: Callable[..., Result], flags: dict[str, str], skip: int
) -> dict[str, inspect.Parameter]:
    """Each parameter as Typer takes it: named as its flag, with its help from the docstring."""
    # The tools do not import these two classes, which is slow.
    types = get_type_hints(tool, localns={"Samples": Any, "Batches": Any})
    helps = dict(_DOCUMENTED.findall(inspect.getdoc(tool) or ""))
    options = {}
    for parameter in _parameters(tool)[skip:]:
        name, kind, default = parameter.name, types[parameter.name], parameter.default
        spellings = flags.get(name, "--" + name.replace("_", "-")).split()
        help, metavar = " ".join(helps.get(name, "").split()), None
        if kind == Sequence[str]:
            kind, default, help = list[str] | None, None, f"{help} Repeatable."
            metavar = "FIELD" if name == "keep" else "COLUMN"
        elif _is_size(name):
            kind, help, metavar = str | None, f"{help} Takes units, as in 500MB or 1GiB.", "SIZE"
        if default is parameter.empty:
            info = typer.Argument(help=help, metavar=name.upper())
        else:
            info = typer.Option(*spellings, help=help, metavar=metavar)
        options[name] = parameter.replace(
            name=spellings[0].removeprefix("--").replace("-", "_"),
            annotation=Annotated[kind, info],
            default=default,
        )
    return options


def _is_size(name: str) -> bool:
    return name.endswith("_bytes")


def _run(
    name: str, work: Callable[[], Result], common: Common, flags: set[str], out: TextIO
) -> Exit:
    if common.address:
        os.environ["RAY_ADDRESS"] = common.address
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
