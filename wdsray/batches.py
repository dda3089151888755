"""`Batches`: a plan that is ready to be loaded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from wdsray import checks
from wdsray.pipeline.chain import Chain
from wdsray.plan.order import everything
from wdsray.plan.ranks import RankSpec, Tail

if TYPE_CHECKING:
    import pandas as pd
    import ray.data

    from wdsray.loader.loader import Loader
    from wdsray.loader.tensors import Format


class Batches(Chain):
    """Batches of samples. The same steps, seed and epoch give the same ones, bit for bit."""

    def plan(self, epoch: int = 0, columns: str | Sequence[str] = ()) -> pd.DataFrame:
        """An epoch in delivery order, one row for each sample. It decodes nothing.

        The columns are `batch`, `__key__`, `__url__`, `__source__` and those asked for.
        """
        columns = checks.names("columns", columns, empty=True)
        planner = self._open("plan()", epoch, columns)
        picks = everything(planner.order, epoch)
        sizes = picks.ids if picks.sizes is None else picks.sizes
        frame = planner.facts.frame(columns, picks.ids)
        frame = frame.rename(columns={"batch": "batch_"})  # As in a table of experiments.
        frame.insert(0, "batch", np.repeat(np.arange(len(sizes)), sizes))
        return frame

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
    ) -> Loader:
        """The loader of one rank. It starts a local Ray if none runs, and indexes the shards.

        Args:
            rank: This process among `world_size`. It takes batches rank, rank + world_size, ...
            world_size: The number of ranks.
            tail: What to do when the ranks do not divide the batches. "pad" repeats early
                batches, "drop" leaves the remainder out, and "uneven" gives each batch once.
            format: "torch" turns arrays into tensors. "numpy" never imports torch.
            device: Where to move the tensors, ahead of the step that needs them.
            pin_memory: Whether to pin them. By default, only on the way to a CUDA device.
            prefetch_bytes: About the most to read ahead, into Ray's object store. By default
                2 GiB, or less where the store is small.
        """
        from wdsray.loader import agreement
        from wdsray.loader.loader import Loader
        from wdsray.loader.tensors import Converter

        rank, world_size = checks.whole("rank", rank, 0), checks.whole("world_size", world_size)
        if rank >= world_size:
            raise ValueError(f"rank={rank}: give one below world_size={world_size}")
        rank_spec = RankSpec(rank, world_size, checks.one_of("tail", tail, get_args(Tail)))
        prefetch_bytes = checks.whole_or_none("prefetch_bytes", prefetch_bytes)
        loader = Loader(
            self._pipeline, rank_spec, Converter(format, device, pin_memory), prefetch_bytes
        )
        # Equal pipelines can plan differently through a sampler, or a shard that one rank skips.
        may_differ = world_size > 1 and any(
            branch.leaf.policy.on_error != "raise" or "batch_with" in [s.name for s in branch.steps]
            for branch in self._pipeline.branches()
        )
        if may_differ and (broadcast := agreement.torch_broadcast(rank, world_size)):
            agreement.check(loader, rank, broadcast)
        return loader

    def to_ray(self, epoch: int = 0) -> ray.data.Dataset:
        """One epoch with one row for each batch, which `wdsray.train.iter_batches` unpacks."""
        from wdsray.ray_data import datasets

        return self._dataset(epoch, datasets.batch_blocks)

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("Batches describe a plan. To go through them, use batches.loader()")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            from wdsray.samples import Samples

            if not name.startswith("_") and hasattr(Samples, name):
                raise AttributeError(
                    f"{name}() works on samples: put it before the batch step. To change whole "
                    "batches, pass collate= to that step"
                )
            raise AttributeError(f"'Batches' object has no attribute {name!r}")
