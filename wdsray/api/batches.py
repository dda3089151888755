"""`Batches`: a plan that is ready to be loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from wdsray.api.chain import Chain
from wdsray.common import checks
from wdsray.pipeline.map_batches import MapBatchesStep
from wdsray.plan.batch_with import BatchWithStep
from wdsray.plan.ranks import RankSpec, Tail
from wdsray.reader.failures import Failures
from wdsray.reader.local import read_locally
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
            `batch_by` may reuse samples, `reused` marks their extra turns.
        """
        columns = checks.names("columns", columns, empty=True)
        planner = self._open("plan()", epoch, columns)
        picks = planner.order.whole(epoch)
        sizes = picks.ids if picks.sizes is None else picks.sizes
        frame = planner.metadata.frame(columns, picks.ids)
        own: dict[str, np.ndarray] = {"batch": np.repeat(np.arange(len(sizes)), sizes)}
        own |= {name: picks.marks[name] for name in ("row", "start", "stop") if name in picks.marks}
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
        actors, which live as long as the loader. An exception always stops the run.

        Example:
            >>> scaled = batches.map_batches(lambda batch: {**batch, "png": batch["png"] / 255})

        Args:
            fn: A function from a collated batch to a batch, or a class whose instances are such
                functions and whose constructor needs no arguments.
            num_cpus: CPUs to hold for each worker. An actor holds none by default, so that it
                cannot starve the read tasks.
            num_gpus: GPUs to hold for each worker.
            concurrency: The number of actors, by default 1; or the most tasks at a time.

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
        rank: int = 0,
        world_size: int = 1,
        tail: Tail = "pad",
        format: Format = "torch",
        device: Any = None,
        *,
        pin_memory: bool | None = None,
        prefetch_bytes: int | None = None,
        local: bool = False,
        image_format: Callable[[Any], Any] | None = None,
    ) -> Loader:
        """Make the loader of one rank. It indexes the shards, and starts a local Ray if none runs.

        Example:
            >>> for batch in batches.loader(local=True):
            ...     pass

        Args:
            rank: This process among `world_size`. It takes batches rank, rank + world_size, ...
            world_size: The number of ranks.
            tail: What to do when the ranks do not divide the batches. "pad" repeats early
                batches, "drop" leaves the remainder out, and "uneven" gives each batch once.
            format: "torch" turns arrays into tensors. "numpy" never imports torch.
            device: Where to move the tensors, ahead of the step that needs them.
            pin_memory: Whether to pin them. By default, only on the way to a CUDA device.
            prefetch_bytes: About the most to hold ahead of the trainer, but always one batch. By
                default 2 GiB, or less where Ray's object store is small.
            local: Make the same batches in the calling thread, with no Ray and no prefetching.
            image_format: A `wdsray.image.Normalize`, which makes images float (B, C, H, W) after
                the move to the device.

        Returns:
            A `Loader` at the start of epoch 0.
        """
        from wdsray.loader import agreement
        from wdsray.loader.loader import Loader
        from wdsray.loader.tensors import Converter

        rank, world_size = checks.whole("rank", rank, 0), checks.whole("world_size", world_size)
        if rank >= world_size:
            raise ValueError(f"rank={rank}: give one below world_size={world_size}")
        rank_spec = RankSpec(rank, world_size, checks.one_of("tail", tail, get_args(Tail)))
        prefetch_bytes = checks.whole_or_none("prefetch_bytes", prefetch_bytes)
        converter = Converter(format, device, pin_memory, image_format)
        loader = Loader(self._pipeline, rank_spec, converter, prefetch_bytes, local=bool(local))
        # Equal pipelines can plan differently through a sampler, or a shard that one rank skips.
        may_differ = world_size > 1 and any(
            branch.leaf.policy.on_error != "raise" or branch.find(BatchWithStep)
            for branch in self._pipeline.branches()
        )
        if may_differ and (broadcast := agreement.torch_broadcast(rank, world_size)):
            agreement.check(loader, rank, broadcast)
        return loader

    def to_ray(
        self, epoch: int = 0, *, rows: Literal["batches", "samples"] = "batches"
    ) -> ray.data.Dataset:
        """Turn one epoch into a Ray Dataset, in the plan's order.

        Example:
            >>> dataset = batches.to_ray(rows="samples")

        Args:
            epoch: Which epoch.
            rows: "batches" gives a row for each batch, which `wdsray.train.iter_batches` unpacks.
                "samples" gives ordinary columns, from batches that are dicts of equally long ones.

        Returns:
            A lazy Dataset.
        """
        from wdsray.ray_data import datasets

        checks.one_of("rows", rows, ("batches", "samples"))
        return datasets.of_batches(self._open("to_ray()", epoch), epoch, rows)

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
            from wdsray.api.samples import Samples

            if not name.startswith("_") and hasattr(Samples, name):
                raise AttributeError(
                    f"{name}() works on samples: put it before the batch step. To change whole "
                    "batches, use map_batches()"
                )
            raise AttributeError(f"'Batches' object has no attribute {name!r}")
