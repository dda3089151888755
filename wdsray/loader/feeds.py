"""Where a loader's steps come from: the calling thread, or Ray."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Protocol

from wdsray.loader.steps import Delivery, RankPlan
from wdsray.loader.tensors import Converter
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.ray_data import session
from wdsray.reader.local import read_locally

_MOST_PLANNED = 64


class Feed(Protocol):
    @property
    def cpus(self) -> float | None:
        """This rank's share of the CPUs for reading. None if it reads in the calling thread."""

    def get(self, position: Position, horizon: int) -> Delivery:
        """The step after `position`, with its batch converted.

        Until `pause`, each call must go on from the last. No epoch after `horizon` is prefetched.
        """

    def pause(self) -> None:
        """Drop what has been prefetched."""

    def close(self) -> None:
        """Also free what it holds. It can still be used."""


class LocalFeed:
    """Makes each batch when it is asked for."""

    cpus = None

    def __init__(self, planner: Planner, rank_spec: RankSpec, converter: Converter) -> None:
        self._planner, self._rank_spec, self._converter = planner, rank_spec, converter
        self._read = partial(read_locally, planner.spec)
        self._steps: Iterator[Delivery] | None = None

    def get(self, position: Position, horizon: int) -> Delivery:
        self._steps = self._steps or self._walk(position)
        step = next(self._steps)
        if step.result:
            step.result.batch = self._converter.prepare(step.result.batch)
        return step

    def pause(self) -> None:
        self._steps = None

    close = pause

    def _walk(self, position: Position) -> Iterator[Delivery]:
        plan, count = RankPlan(self._planner, self._rank_spec, position, self._read), 1
        while True:
            steps, request = plan.advance(count)
            yield from steps if request is None else map(plan.fill, steps, self._read(request))
            count = min(2 * count, _MOST_PLANNED)


def ray_feed(
    planner: Planner, rank_spec: RankSpec, converter: Converter, prefetch_bytes: int | None
) -> Feed:
    """Importing Ray waits until here."""
    session.connect()
    from wdsray.loader.ray_feed import RayFeed

    return RayFeed(planner, rank_spec, converter, prefetch_bytes)
