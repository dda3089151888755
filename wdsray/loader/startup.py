"""The first batches, made in the calling thread until a local Ray's workers are up."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from wdsray.loader.feeds import Feed
from wdsray.loader.steps import Delivery
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.batch_with import BatchWithStep
from wdsray.plan.ranks import Position
from wdsray.reader.resources import Readers

_ALONE_SECONDS = 0.5  # A run that reads for less than this never starts Ray.
_WARMING_STEPS = 3  # They make Ray start its workers, and the workers import what they need.
# Reading drops the GIL so often and so briefly that the loader's own threads would hardly get it.
_PAUSE_SHARE, _PAUSE_SECONDS = 0.2, 0.005


def suits_startup(pipeline: Pipeline) -> bool:
    """Whether reading runs none of the user's code. A crash in that must not end the trainer."""
    if any(b.leaf.recipe.runs_user_code or b.find(BatchWithStep) for b in pipeline.branches()):
        return False
    return pipeline.readers == Readers() and not any(pipeline.batch_maps())


class StartupFeed:
    """Gives the steps of `here` until Ray's workers are up, and then those of `on_ray()`."""

    def __init__(self, here: Feed, on_ray: Callable[[], Feed]) -> None:
        self._feed, self._on_ray = here, on_ray
        self._seconds = 0.0
        self._next: Future[Feed] | None = None

    @property
    def cpus(self) -> float | None:
        return self._feed.cpus

    def get(self, position: Position, horizon: int) -> Delivery:
        if self._next and self._next.done() and self._feed is not self._next.result():
            self._feed.close()
            self._feed = self._next.result()
        if self._next is None and self._seconds > _ALONE_SECONDS:
            # Ray itself starts in this thread, where the trainer's generators can be put back.
            feed = self._on_ray()
            self._next = Future()
            arguments = feed, self._next, position
            threading.Thread(None, self._warm, "wdsray-warm", arguments, daemon=True).start()
        began = time.perf_counter()
        step = self._feed.get(position, horizon)
        self._seconds += (seconds := time.perf_counter() - began)
        if self._next and not self._next.done():
            time.sleep(min(_PAUSE_SHARE * seconds, _PAUSE_SECONDS))
        return step

    def pause(self) -> None:
        self._feed.pause()

    def close(self) -> None:
        self._feed.close()
        if self._next:
            self._next.add_done_callback(_close)

    def _warm(self, feed: Feed, made: Future[Feed], position: Position) -> None:
        try:
            for _ in range(_WARMING_STEPS):
                if (step := feed.get(position, position.epoch)).last:
                    break
                position = step.after
            feed.pause()
            made.set_result(feed)
        except BaseException as error:
            made.set_exception(error)


def _close(made: Future[Feed]) -> None:
    if not made.exception():
        made.result().close()
