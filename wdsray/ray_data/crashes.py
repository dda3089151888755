"""Finds the sample that kills its worker, by what Ray's retries of the task report.

A first attempt reports nothing. A retry says which batch it is at, and within a batch where a
worker has died, which sample. A lost node is unlikely to strike twice at the same sample, so only
a second death there makes the sample bad.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

# A batch of the request, and a row. No row is the batch as a whole; neither is anything else.
Place = tuple[int | None, int | None]
NOWHERE: Place = (None, None)

_DEATHS_OF_A_SAMPLE, _DEATHS_OF_A_BATCH, _DEATHS_OF_A_TASK = 2, 3, 12


@dataclass
class Attempts:
    """Where one task's workers have died, and where its current one is."""

    place: Place = NOWHERE
    deaths: Counter[Place] = field(default_factory=Counter)
    timed_out: set[Place] = field(default_factory=set)

    @property
    def suspect_batches(self) -> set[int | None]:
        return {batch for batch, _ in self.deaths}

    @property
    def bad_rows(self) -> dict[int, bool]:
        """Each row to leave out, and whether it is for taking too long."""
        return {
            row: (batch, row) in self.timed_out
            for (batch, row), deaths in self.deaths.items()
            if row is not None and (deaths >= _DEATHS_OF_A_SAMPLE or (batch, row) in self.timed_out)
        }

    def is_hopeless(self, batch: int | None) -> bool:
        """Whether workers keep dying in this batch, or outside any, with no sample to blame."""
        most = _DEATHS_OF_A_TASK if batch is None else _DEATHS_OF_A_BATCH
        return self.deaths[batch, None] >= most


class CrashLog:
    """The attempts of the tasks that have begun and not ended, by task id."""

    def __init__(self) -> None:
        self._tasks: dict[str, Attempts] = {}

    def begin(self, task: str) -> Attempts:
        if attempts := self._tasks.get(task):
            attempts.deaths[attempts.place] += 1
            attempts.place = NOWHERE
        return self._tasks.setdefault(task, Attempts())

    def enter(self, task: str, place: Place, timed_out: bool = False) -> None:
        if attempts := self._tasks.get(task):  # Its request may have been withdrawn.
            attempts.place = place
            if timed_out:
                attempts.timed_out.add(place)

    def end(self, task: str) -> None:
        self._tasks.pop(task, None)
