"""`Batches`: a plan that is ready to be loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from wdsray.api.chain import Chain
from wdsray.common import checks
from wdsray.pipeline.pipeline import MapBatchesStep
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Tail
from wdsray.reader.failures import Failures
from wdsray.reader.read import read_locally
from wdsray.reader.spec import BatchMap

if TYPE_CHECKING:
    import pandas as pd
    import ray.data

    from wdsray.loader.loader import Loader
    from wdsray.loader.tensors import Format


class Batches(Chain):
    """Batches of samples, from a batch step or `wdsray.mix`. Each step returns a new object.

    They describe a plan, which `loader` carries out. The same steps, seed and epoch give the same
    batches, bit for bit, on any number of ranks.

    Example:
        >>> batches = wdsray.read("screen").shuffle().decode().batch(16)
        >>> batches[0]["png"].shape
        torch.Size([16, 8, 8, 3])
    """

    def plan(self, epoch: int = 0, columns: str | Sequence[str] = ()) -> pd.DataFrame:
        """List an epoch's samples in delivery order, without decoding any.

        Example:
            >>> sizes = batches.plan().groupby("batch").size()

        Args:
            epoch: Which epoch.
            columns: Those to add to `batch`, `__key__`, `__url__` and `__source__`. One that has
                the name of a column of the plan's own gets a trailing underscore.

        Returns:
            A frame with a row for each place in a batch. After `batch_packed`, items `start` to
            `stop` of the sample lie in `row` of the batch, after those listed before it. Where
            `batch_by` may reuse samples, `reused` marks their extra turns. After
            `batch_by_shape`, `height` and `width` are the batch's shape.
        """
        columns = checks.names("columns", columns, empty=True)
        planner = self._open("plan()", epoch, columns)
        picks = planner.order.whole(epoch)
        sizes = picks.ids if picks.sizes is None else picks.sizes
        frame = planner.metadata.frame(columns, picks.ids)
        own: dict[str, np.ndarray] = {"batch": np.repeat(np.arange(len(sizes)), sizes)}
        shown = ("row", "start", "stop", "height", "width")
        own |= {name: picks.marks[name].astype(np.int64) for name in shown if name in picks.marks}
        if "reused" in picks.marks:
            own["reused"] = picks.marks["reused"] > 0
        frame = frame.rename(columns={name: f"{name}_" for name in own}).assign(**own)
        return frame[["batch", *frame.columns.drop("batch")]]

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        concurrency: int | None = None,
    ) -> Batches:
        """Apply a function to each whole batch, seeded from the batch's place in the plan.

        A plain function runs where the batch was made. A class is constructed once in each of its
        own workers, which live as long as the loader. An exception always stops the run.

        Example:
            >>> scaled = batches.map_batches(lambda batch: {**batch, "png": batch["png"] / 255})

        Args:
            fn: A function from a collated batch to a batch, or a class whose instances are such
                functions and whose constructor needs no arguments.
            num_cpus: CPUs to hold for each worker. An actor holds none by default, so that it
                cannot starve the read tasks.
            num_gpus: GPUs to hold for each worker.
            concurrency: The workers for a class, by default 1; or the most tasks at a time.

        Returns:
            New `Batches`.
        """
        for name, amount in (("num_cpus", num_cpus), ("num_gpus", num_gpus)):
            checks.amount(name, amount or 0, zero=True)
        concurrency = checks.whole_or_none("concurrency", concurrency)
        batch_map = BatchMap(checks.function("fn", fn), num_cpus, num_gpus, concurrency)
        return self._then(MapBatchesStep(batch_map))

    def loader(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "pad",
        format: Format = "torch",
        device: Any = None,
        *,
        pin_memory: bool | None = None,
        prefetch_bytes: int | None = None,
        local: bool = False,
        image_format: Callable[[Any], Any] | None = None,
    ) -> Loader:
        """Make the loader of one rank. It reads on Ray if one runs, or else on this machine.

        Example:
            >>> for batch in batches.loader(local=True):
            ...     pass

        Args:
            rank: This process among `world_size`. It takes batches rank, rank + world_size, ...
            world_size: The number of ranks. By default, both come from torch.distributed or the
                launcher, as they are when the loader is used; without either, it is rank 0 of 1.
            tail: What to do when the ranks do not divide the batches. "pad" repeats early
                batches, "drop" leaves the remainder out, and "uneven" gives each batch once.
            format: "torch" turns arrays into tensors. "numpy" never imports torch.
            device: Where to move the tensors, ahead of the step that needs them.
            pin_memory: Whether to pin them. By default, only on the way to a CUDA device.
            prefetch_bytes: About the most to hold ahead of the trainer, but always one batch. By
                default 2 GiB, or less where Ray's object store is small.
            local: Make the same batches in the calling thread, with no workers.
            image_format: A `wdsray.image.Normalize`, which makes images float (B, C, H, W) after
                the move to the device.

        Returns:
            A `Loader` at the start of epoch 0.
        """
        from wdsray.loader.feeds import LocalFeed, PoolFeed
        from wdsray.loader.launcher import Ranks
        from wdsray.loader.loader import Loader
        from wdsray.loader.tensors import Converter

        ranks = Ranks.checked(rank, world_size, tail)
        prefetch_bytes = checks.whole_or_none("prefetch_bytes", prefetch_bytes)
        converter = Converter(format, device, pin_memory, image_format)
        planner = Planner(self._pipeline, threaded=not local, local=bool(local))
        feed = LocalFeed if local else partial(PoolFeed, prefetch_bytes=prefetch_bytes)
        return Loader(planner, ranks, converter, feed)

    def to_ray(
        self, epoch: int = 0, *, rows: Literal["batches", "samples"] = "batches"
    ) -> ray.data.Dataset:
        """Turn the batches into a Ray Dataset, whose rows have their batch's number in `__batch__`.

        Under `wdsray.train.DataConfig`, `get_loader` makes a `Loader` of it, with every epoch.
        Anywhere else it is one epoch, in the plan's order.

        Example:
            >>> dataset = batches.to_ray(rows="samples").filter(lambda row: row["cls"] > 0)

        Args:
            epoch: Which epoch; or where a loader begins.
            rows: "samples" gives a row for each sample, from batches that are dicts of equally
                long columns. "batches" gives a row for each batch, with a column for each field;
                a batch that is no dict is in the column "item".

        Returns:
            A lazy Dataset. Ray is started if none runs.
        """
        from wdsray.ray_data import batch_source

        checks.one_of("rows", rows, ("batches", "samples"))
        return batch_source.dataset(Planner(self._pipeline), checks.whole("epoch", epoch, 0), rows)

    def __getitem__(self, index: int) -> Any:
        """A batch of epoch 0, as `loader()` gives it, made in this process."""
        from wdsray.loader.tensors import Converter

        planner = self._planner
        request = planner.request(0, np.array([self._position(index)]))
        [result] = read_locally(planner.spec, request)
        Failures().settle(result, planner.policies, at_end=False)
        return Converter("torch", None, None).prepare(self._content_of(result))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("Batches describe a plan. To go through them, use batches.loader()")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and any(hasattr(k, name) for k in Chain.__subclasses__()):
                raise AttributeError(
                    f"{name}() works on samples: put it before the batch step. To change whole "
                    "batches, use map_batches()"
                )
            raise AttributeError(f"'Batches' object has no attribute {name!r}")
