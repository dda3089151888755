"""Warnings that arise while a batch is made. They travel with it, as nobody sees a worker's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Protocol, TypeVar

from wdsray.errors import warn


class _Result(Protocol):
    warnings: list[str]


R = TypeVar("R", bound=_Result)


class _Notices:
    def __init__(self) -> None:
        self.messages: list[str] = []
        self.rates = defaultdict[str, set[int]](set)

    def warnings(self) -> list[str]:
        mixed = [
            f"A batch holds clips of different rates in {field!r}. Resample them with "
            "decode(audio=wdsray.Audio(rate=...)), or keep them apart with batch_by()"
            for field, rates in self.rates.items()
            if len(rates) > 1
        ]
        return [*self.messages, *mixed]


_of_batch = ContextVar[_Notices | None]("notices", default=None)


def notice(message: str) -> None:
    """Warn the user, who sees each distinct message once. It should name no sample."""
    if (notices := _of_batch.get()) is None:
        warn(message)
    elif message not in notices.messages:
        notices.messages.append(message)


def note_rates(rates: Mapping[str, int]) -> None:
    """Record the rate of each audio field of a finished sample."""
    if notices := _of_batch.get():
        for field, rate in rates.items():
            notices.rates[field].add(rate)


def with_warnings(results: Iterator[R]) -> Iterator[R]:
    """Give each result the warnings that arose while it was made."""
    while True:
        token = _of_batch.set(notices := _Notices())
        try:
            result = next(results, None)
        finally:
            _of_batch.reset(token)
        if result is None:
            return
        result.warnings = notices.warnings()
        yield result
        del result  # A batch can be too large to hold twice.
