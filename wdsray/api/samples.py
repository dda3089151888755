"""`Samples`: a pipeline before its batch step, and the ways to look at it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc

from wdsray.api.batches import Batches
from wdsray.api.batching import BatchMethods
from wdsray.api.chain import Columns
from wdsray.api.choosing import ChoosingMethods
from wdsray.api.content import ContentMethods
from wdsray.api.ordering import OrderMethods
from wdsray.columns.moments import stats_frame
from wdsray.common import checks, seeds
from wdsray.errors import examples
from wdsray.pipeline.planner import Planner
from wdsray.plan.batch_fixed import FixedBatchStep
from wdsray.reader.failures import Failures
from wdsray.reader.read import read_locally
from wdsray.reader.result import BatchResult
from wdsray.reader.steps import Select

if TYPE_CHECKING:
    import pandas as pd
    import ray.data


class Samples(ChoosingMethods, OrderMethods, ContentMethods, BatchMethods):
    """Samples from `wdsray.read` or `wdsray.mix`. Each step returns a new object.

    A column is a small value of each sample: a field ("cls"), a path into a JSON field
    ("json.plate.id"), a fact from a header ("wav.duration"), a joined column, "__key__", "__url__"
    or "__source__".

    Example:
        >>> wdsray.read("screen").shuffle().decode()[0]["png"].shape
        (8, 8, 3)
    """

    def metadata(self, *columns: str) -> pd.DataFrame:
        """List the samples of epoch 0 with their columns, without decoding any.

        Example:
            >>> frame = samples.metadata("cls", "json.experiment")

        Args:
            columns: Those to add to `__key__`, `__url__` and `__source__`.

        Returns:
            A frame in which row i is sample i.
        """
        planner = self._open("metadata()", 0, checks.names("columns", columns, empty=True))
        return planner.metadata.frame(columns, planner.order.whole(0).ids)

    def stats(
        self, field: str, by: Columns | None = None, *, axis: int | None = None
    ) -> pd.DataFrame:
        """Measure each channel of a field, over the samples of epoch 0 after the content steps.

        Each sample is read once, and the result is cached as `with_column`'s is. NaN and infinite
        values are left out.

        Example:
            >>> plates = samples.decode().stats("png", by="json.experiment")
            >>> joined = samples.join(plates, on=["json.experiment"], columns=["mean", "std"])

        Args:
            field: One that holds images or other arrays. Samples without it are left out.
            by: Columns whose groups are measured apart.
            axis: That of the channels. By default it is the last of an array, and that before the
                height of a tensor. With fewer than three axes, all values are one channel.

        Returns:
            A frame with a row for each group. It has the columns `by`, and then "count", "mean",
            "std", "min" and "max", in which each cell is an array with a number for each channel.
        """
        [field] = checks.names("field", [field])
        columns = () if by is None else checks.names("by", by)
        axis = None if axis is None else operator.index(axis)
        for branch in self._pipeline.branches():
            branch.leaf.recipe.then(Select(()), "stats()")  # This refuses samples that are tuples.
        planner = self._open("stats()", 0, columns)
        ids = np.unique(planner.order.whole(0).ids)
        return stats_frame(planner.metadata, ids, field, columns, axis)

    def get(self, key: str) -> Any:
        """Make one sample in this process, as epoch 0 first gives it.

        Example:
            >>> samples.decode().get("e01w03")["cls"]
            0

        Args:
            key: Its `__key__`. One that no sample has is a KeyError.

        Returns:
            The sample, after all content steps.
        """
        self._pipeline.require_end("get()")
        keys = self._planner.metadata.values("__key__", self._planner.order.whole(0).ids)
        position = pc.index(keys, key).as_py() if len(keys) and isinstance(key, str) else -1
        if position < 0:
            raise KeyError(f"{key!r}; the keys look like {examples(keys[:4].to_pylist(), 3)}")
        return self[position]

    def to_ray(self, epoch: int = 0) -> ray.data.Dataset:
        """Turn one epoch into a Ray Dataset with a row for each sample.

        Rows keep their order if a step has asked for one, as `shuffle` does.

        Example:
            >>> dataset = samples.decode().to_ray()

        Args:
            epoch: Which epoch.

        Returns:
            A lazy Dataset, read by a `wdsray.Datasource` with this pipeline's `readers`.
        """
        from wdsray.ray_data.datasource import SampleDatasource, read

        pipeline = self._pipeline
        pipeline.require_end("A Dataset")
        source = SampleDatasource(pipeline, checks.whole("epoch", epoch, 0))
        return read(source, pipeline.readers, ordered=pipeline.traits.varies)

    def __iter__(self) -> Iterator[Any]:
        """The samples of the first epoch, in order."""
        from wdsray.loader.feeds import PoolFeed
        from wdsray.loader.launcher import Ranks
        from wdsray.loader.loader import Loader
        from wdsray.loader.tensors import Converter

        # list() asks for the length first, and on_error must not hear of a sample twice.
        looked = vars(self).get("_planner")
        failures = Failures(known=looked.failures.told if looked else ())
        chunks = self._pipeline.then(FixedBatchStep(seeds.CHUNK))
        planner = Planner(chunks, threaded=True, failures=failures)
        if not planner.order.length(0, 1):
            return
        alone, converter = Ranks(0, 1, "uneven"), Converter("numpy", None, None)
        with Loader(planner, alone, converter, partial(PoolFeed, epochs_ahead=0)) as loader:
            for chunk in loader:
                yield from chunk

    def __getitem__(self, index: int) -> Any:
        """A sample of epoch 0, made in this process. In a DataLoader's worker it draws anew."""
        data = sys.modules.get("torch.utils.data")
        [result] = self._lookup([index], fresh=bool(data and data.get_worker_info()))
        return self._content_of(result)[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[Any]:
        """A batch for torch's DataLoader. Samples draw anew, and bad ones follow `on_error`."""
        planner, results = self._planner, list(self._lookup(indexes, fresh=True))
        for result in results:
            planner.failures.settle(result, planner.policies, at_end=False)
        good = [result for result in results if result.keys]
        return [self._content_of(result)[0] for result in good or results]

    def _lookup(self, indexes: Sequence[int], *, fresh: bool) -> Iterator[BatchResult]:
        planner, positions = self._planner, np.array(list(map(self._position, indexes)), np.int64)
        # A DataLoader tells no epoch, but torch's generator moves on, as augmentations expect.
        epoch = int(sys.modules["torch"].randint(1 << 62, ())) if fresh else 0
        drawn = seeds.of_samples(planner.order.entropy, epoch, positions)
        request = planner.request_for(planner.order.at(0, positions), drawn)
        return read_locally(planner.spec, request)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(Batches, name):
                raise AttributeError(f"{name}() works on batches: add batch(size) before it")
            raise AttributeError(f"'Samples' object has no attribute {name!r}")
