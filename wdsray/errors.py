"""The exceptions wdsray raises, and the wording they share."""

from __future__ import annotations

import bdb
import importlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from itertools import islice
from types import ModuleType
from typing import Self


class WdsrayError(Exception):
    """Something that `on_error` cannot skip: the set-up, a table or a state is at fault."""


class DataError(WdsrayError):
    """A shard or a sample is bad. These errors follow `on_error`.

    Code that knows only the problem leaves the place out; its caller adds it with `at`.
    """

    def __init__(
        self,
        problem: str,
        fix: str | None = None,
        shard: str | None = None,
        key: str | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(problem, fix, shard, key, field)
        self.problem, self.fix = problem, fix
        self.shard, self.key, self.field = shard, key, field

    def at(
        self, *, shard: str | None = None, key: str | None = None, field: str | None = None
    ) -> Self:
        """A copy of this error, with the parts of its place that it lacked filled in."""
        error = type(self)(
            self.problem, self.fix, self.shard or shard, self.key or key, self.field or field
        )
        for note in getattr(self, "__notes__", ()):
            error.add_note(note)
        return error

    def __str__(self) -> str:
        parts = {"shard": self.shard, "key": self.key, "field": self.field}
        place = ", ".join(f"{name} {value!r}" for name, value in parts.items() if value is not None)
        text = f"{place}: {printable(self.problem)}" if place else printable(self.problem)
        return f"{text}\nFix: {printable(self.fix)}" if self.fix else text


class ShardError(DataError):
    """A shard is damaged, has changed or cannot be read."""


class SampleError(DataError):
    """A sample cannot be decoded, lacks a field or made a `map` function fail."""


class WdsrayWarning(UserWarning):
    """Something was skipped, or is probably not what the user meant."""


# Ray's cluster launcher sets PYTHONWARNINGS=ignore for all that it starts. Ours report lost data.
if "ignore" in sys.warnoptions:
    warnings.simplefilter("default", WdsrayWarning)


def warn(message: str) -> None:
    warnings.warn(message, WdsrayWarning, stacklevel=3)


# These say nothing of the sample: the machine, the installation or a debugger is the cause.
_NEVER_BAD_DATA = (MemoryError, ImportError, bdb.BdbQuit)


def wrap_error(
    error: Exception, stage: str, field: str | None = None, *, skippable: bool = True
) -> WdsrayError:
    """Turn what a codec or the user's code raised into an error that names the stage.

    The frames outside wdsray go along as a note, since tracebacks do not leave a Ray task.
    """
    if isinstance(error, WdsrayError):
        return error.at(field=field) if isinstance(error, DataError) else error
    problem = f"{stage} raised {type(error).__name__}: {error}"
    skippable = skippable and not isinstance(error, _NEVER_BAD_DATA)
    fix = "mend the sample or the code, or pass on_error='warn' to read() to skip such samples"
    wrapped = (
        SampleError(problem, fix, field=field) if skippable else WdsrayError(printable(problem))
    )
    frames = traceback.extract_tb(error.__traceback__)
    ours = os.path.dirname(__file__) + os.sep
    if lines := traceback.format_list([f for f in frames if not f.filename.startswith(ours)]):
        wrapped.add_note("".join(["It was raised here:\n", *lines]).rstrip())
    return wrapped


def printable(text: str) -> str:
    """Escape control characters, so that text from a shard cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def examples(values: Iterable[object], most: int = 5) -> str:
    """The first few values, quoted, for a message."""
    shown = [repr(value) for value in islice(values, most + 1)]
    return ", ".join([*shown[:most], "..."] if len(shown) > most else shown)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise WdsrayError(
            f"{purpose} needs the package {module!r}. In a checkout of wdsray, and on every "
            f"node, run: pip install '.[{extra}]'"
        ) from error
