"""Loaders, datasets and checkpoints inside a Ray Train worker."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsray.errors import WdsrayError
from wdsray.loader import agreement
from wdsray.loader.loader import Loader
from wdsray.loader.tensors import Converter, Format

if TYPE_CHECKING:
    from wdsray.batches import Batches
    from wdsray.plan.ranks import Tail

_LOADER_FILE = "loader.json"


def _place() -> tuple[int, int]:
    import ray.train

    try:
        context = ray.train.get_context()
        return context.get_world_rank(), context.get_world_size()
    except RuntimeError:
        raise WdsrayError(
            "This works only inside a Ray Train worker. Elsewhere, use "
            "batches.loader(rank=..., world_size=...) and its state_dict()"
        ) from None


def _device(device: Any, format: Format) -> Any:
    if not (isinstance(device, str) and device == "auto"):
        return device
    if format != "torch":
        return None
    import ray.train.torch

    return ray.train.torch.get_device()


def get_loader(
    batches: Batches,
    *,
    tail: Tail = "pad",
    format: Format = "torch",
    device: Any = "auto",
    pin_memory: bool | None = None,
    prefetch_bytes: int | None = None,
    local: bool = False,
) -> Loader:
    """This worker's loader, with its rank, world size and device from Ray Train.

    Every worker must call it, since they check here that their plans agree. The arguments are
    those of `Batches.loader`; `device=None` leaves tensors on the CPU.
    """
    from ray.train.collective import broadcast_from_rank_zero

    from wdsray.batches import Batches

    if not isinstance(batches, Batches):
        raise TypeError(
            f"get_loader() needs Batches, not {type(batches).__name__}: add batch(size)"
        )
    rank, world_size = _place()
    loader = batches.loader(
        rank,
        world_size,
        tail=tail,
        format=format,
        device=_device(device, format),
        pin_memory=pin_memory,
        prefetch_bytes=prefetch_bytes,
        local=local,
    )
    if world_size > 1:
        agreement.check(loader, rank, broadcast_from_rank_zero)
    return loader


def iter_batches(shard: Any, *, format: Format = "torch", device: Any = None) -> Iterator[Any]:
    """The batches in a Dataset from `Batches.to_ray`, or in a worker's shard of one."""
    from wdsray.ray_data.datasets import results_in

    converter = Converter(format, _device(device, format), None)
    for result in results_in(shard):
        yield converter.hand_over(converter.prepare(result.batch))


def report(metrics: Mapping[str, Any], loader: Loader, **stateful: Any) -> None:
    """`ray.train.report` with a checkpoint of the loader and of a model, an optimizer or the like.

    Every worker calls it at the same step. Each of `stateful` needs a `state_dict`.
    """
    import ray.train
    import torch

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if _place()[0] == 0:
            Path(folder, _LOADER_FILE).write_text(json.dumps(loader.state_dict()))
            for name, thing in stateful.items():
                torch.save(_unwrapped(thing).state_dict(), Path(folder, f"{name}.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(dict(metrics), checkpoint=checkpoint)


def restore(loader: Loader, **stateful: Any) -> bool:
    """Load what `report` last saved in this run, and say whether there was anything."""
    import ray.train
    import torch

    _place()
    if (checkpoint := ray.train.get_checkpoint()) is None:
        return False
    with checkpoint.as_directory() as folder:
        loader.load_state_dict(json.loads(Path(folder, _LOADER_FILE).read_text()))
        for name, thing in stateful.items():
            saved = torch.load(Path(folder, f"{name}.pt"), map_location="cpu", weights_only=True)
            _unwrapped(thing).load_state_dict(saved)
    return True


def _unwrapped(thing: Any) -> Any:
    """Ray Train wraps a model only when there are several workers, and their number may change."""
    from torch.nn.parallel import DistributedDataParallel

    return thing.module if isinstance(thing, DistributedDataParallel) else thing
