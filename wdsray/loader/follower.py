"""Turns the epoch numbers that Lightning gives to `loader.sampler.set_epoch` into the loader's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class EpochFollower:
    """The two counts drift apart in two ways, and a state keeps both.

    Lightning may have skipped a number when it resumed at an epoch's end: that is the lag.
    Of several training loaders, it starts the shorter ones again within one of its epochs: those
    are cycles.
    """

    def __init__(self) -> None:
        self._lag = 0
        self._begun: int | None = None  # The loader's epoch when Lightning's began.
        self._resumed: int | None = None  # The same from a state, until the next loop begins.

    def follow(self, epoch: int) -> int | None:
        """The epoch that the loader must start, or None to keep the position just restored."""
        if self._resumed is not None:
            self._lag = max(self._lag, epoch - self._resumed - 1)
        self._begun = max(epoch - self._lag, 0)
        return None if self._begun == self._resumed else self._begun

    def moved(self) -> None:
        """A loop has begun, so the position is no longer the one restored."""
        self._resumed = None

    def save(self, epoch: int) -> dict[str, int]:
        """What to add to the state of a loader that is in `epoch`."""
        cycles = 0 if self._begun is None else epoch - self._begun
        return {name: n for name, n in {"lag": self._lag, "cycles": cycles}.items() if n > 0}

    def load(self, state: Mapping[str, Any]) -> None:
        self._lag, self._resumed = state.get("lag", 0), state["epoch"] - state.get("cycles", 0)
        self._begun = self._resumed if "cycles" in state else None
