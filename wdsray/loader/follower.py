"""Turns the epoch numbers that Lightning gives to `loader.sampler.set_epoch` into the loader's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class EpochFollower:
    """The two counts drift apart in two ways, and a state keeps both.

    With `max_steps`, Lightning skips a number when it resumes at an epoch's end: that is the lag.
    Of several training loaders, it starts the shorter ones again within one of its epochs: those
    are cycles.
    """

    def __init__(self) -> None:
        self._lag = 0
        self._begun = 0  # The loader's epoch when Lightning's began.
        self._resuming = False
        self._following = False

    def follow(self, epoch: int) -> int | None:
        """The epoch that the loader must go to, or None to keep the position just restored."""
        self._following = True
        if self._resuming:
            self._lag = max(self._lag, epoch - self._begun - 1)
            if epoch - self._lag == self._begun:
                return None
        self._begun = max(epoch - self._lag, 0)
        return self._begun

    def moved(self) -> None:
        """A loop has begun, so the position is no longer the one restored."""
        self._resuming = False

    def save(self, epoch: int) -> dict[str, int]:
        """What to add to the state of a loader that is in `epoch`."""
        cycles = epoch - self._begun if self._following else 0
        return {name: n for name, n in {"lag": self._lag, "cycles": cycles}.items() if n > 0}

    def load(self, state: Mapping[str, Any]) -> None:
        self._lag, self._resuming = state.get("lag", 0), True
        self._begun = state["epoch"] - state.get("cycles", 0)
        self._following |= "cycles" in state
