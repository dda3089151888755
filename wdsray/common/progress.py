"""A progress bar on standard error, for work that takes long enough to need one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_QUIET_SECONDS = 1.0
_REFRESH_SECONDS = 0.1


@contextmanager
def progress(
    label: str, total: int | None, unit: str = "shards"
) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. Off a terminal, only its last state is printed."""
    began = time.monotonic()
    due, done = began + _QUIET_SECONDS, 0
    bar: Any = None

    def advance(count: int) -> None:
        nonlocal bar, done, due
        done += count
        if (now := time.monotonic()) >= due:
            bar = bar or stack.enter_context(_bar(label, total, unit, began))
            bar.update(bar.task_ids[0], completed=done, refresh=True)
            due = now + _REFRESH_SECONDS

    with ExitStack() as stack:
        yield advance
        if bar:
            bar.update(bar.task_ids[0], completed=done)


def _bar(label: str, total: int | None, unit: str, began: float) -> Any:
    from rich import progress as bars
    from rich.console import Console

    columns = [label, bars.BarColumn(), bars.MofNCompleteColumn(), unit, bars.TimeElapsedColumn()]
    bar = bars.Progress(
        *columns,  # type: ignore[arg-type]
        console=Console(stderr=True),
        auto_refresh=False,  # Its thread could hold a lock while a pool forks.
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(label, total=total)
    bar.tasks[0].start_time = began
    return bar
