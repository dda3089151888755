"""A progress bar on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(
    label: str, total: int | None, unit: str = "shards"
) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar. Off a terminal, only its last state is printed."""
    from rich import progress as bars
    from rich.console import Console

    columns = [label, bars.BarColumn(), bars.MofNCompleteColumn(), unit, bars.TimeElapsedColumn()]
    with bars.Progress(
        *columns,  # type: ignore[arg-type]
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)
