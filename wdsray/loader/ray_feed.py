"""A loader's steps from Ray: one execution for its life, and a prefetcher for each stretch."""

from __future__ import annotations

from wdsray.errors import warn
from wdsray.loader.feeds import LocalFeed
from wdsray.loader.prefetch import Prefetcher
from wdsray.loader.sizing import RequestSizer
from wdsray.loader.steps import Delivery
from wdsray.loader.tensors import Converter
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position, RankSpec
from wdsray.ray_data.cluster import TrialStarved
from wdsray.ray_data.execution import Execution
from wdsray.ray_data.remote import stages_of
from wdsray.ray_data.shared import pickled


class RayFeed:
    """It refuses functions that cannot be pickled at once, and starts nothing before `get`."""

    def __init__(
        self,
        planner: Planner,
        rank_spec: RankSpec,
        converter: Converter,
        prefetch_bytes: int | None,
    ) -> None:
        self._planner, self._rank_spec, self._converter = planner, rank_spec, converter
        self._spec, self._readers = pickled(planner.spec), planner.pipeline.readers
        self._sizer = RequestSizer(self._readers, rank_spec.world_size, prefetch_bytes)
        self._execution: Execution | None = None
        self._prefetcher: Prefetcher | None = None
        self._local: LocalFeed | None = None

    @property
    def cpus(self) -> float | None:
        return None if self._local else self._sizer.cpus

    def get(self, position: Position, horizon: int) -> Delivery:
        while not self._local:
            try:
                if step := self._running(position).get(horizon):
                    return step
                self.pause()  # The batches have outgrown their requests, so ask again.
            except TrialStarved as reason:
                warn(str(reason))
                self.close()
                self._local = LocalFeed(self._planner, self._rank_spec, self._converter)
        return self._local.get(position, horizon)

    def pause(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.stop()
        if self._local:
            self._local.pause()

    def close(self) -> None:
        self.pause()
        execution, self._execution = self._execution, None
        if execution:
            execution.close()

    def _running(self, position: Position) -> Prefetcher:
        if not (self._execution and self._execution.is_open):
            self.close()
            self._execution = Execution(self._spec, self._readers, stages_of(self._planner.spec))
        if not self._prefetcher:
            parts = self._planner, self._rank_spec, self._converter, self._sizer
            self._prefetcher = Prefetcher(self._execution, position, *parts)
        return self._prefetcher
