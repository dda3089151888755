"""Loaders, datasets and checkpoints inside a Ray Train worker."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wdsray.api.batches import Batches
from wdsray.errors import WdsrayError
from wdsray.loader import agreement
from wdsray.loader.launcher import Ranks
from wdsray.loader.loader import Loader
from wdsray.loader.tensors import Converter, Format

if TYPE_CHECKING:
    from wdsray.plan.ranks import Tail


def get_loader(
    batches: Batches | str,
    *,
    tail: Tail = "pad",
    format: Format = "torch",
    device: Any = "auto",
    pin_memory: bool | None = None,
    prefetch_bytes: int | None = None,
    local: bool = False,
    image_format: Callable[[Any], Any] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Loader:
    """Make this worker's loader, with its rank, world size and device from Ray Train.

    Every worker must call it, since they check here that their plans agree.

    Example:
        >>> loader = wdsray.train.get_loader(batches)
        >>> loader = wdsray.train.get_loader("train")
        >>> data = mesh["dp"]  # Workers that share a tensor-parallel model get the same batches.
        >>> loader = get_loader(batches, rank=data.get_local_rank(), world_size=data.size())

    Args:
        batches: The same on every worker. Or the name of a Dataset in the trainer's `datasets=`,
            which began with `Batches.to_ray` and is handed out by `wdsray.train.DataConfig`.
        tail: As in `Batches.loader`.
        format: As in `Batches.loader`.
        device: Where to move the tensors. "auto" is the worker's device; None is the CPU.
        pin_memory: As in `Batches.loader`.
        prefetch_bytes: As in `Batches.loader`.
        local: Make the batches in the worker's own thread.
        image_format: A `wdsray.image.Normalize`, which makes images float (B, C, H, W) after the
            move to the device.
        rank: This worker's data-parallel rank, if that is not its rank in Ray Train. Workers with
            the same one get the same batches.
        world_size: The number of data-parallel ranks. Give it together with `rank`.

    Returns:
        A `Loader` at the start of epoch 0.
    """
    from ray.train.collective import broadcast_from_rank_zero

    if not isinstance(batches, Batches | str):
        raise TypeError(
            f"get_loader() needs Batches or the name of a Dataset, not {type(batches).__name__}: "
            "add batch(size), or give its key in the trainer's datasets="
        )
    if (rank is None) != (world_size is None):
        raise ValueError("get_loader(): give both rank= and world_size=, or neither")
    worker, workers = _place()
    if world_size is not None and world_size > workers:
        raise ValueError(
            f"get_loader(world_size={world_size}): there are only {workers} workers, so some "
            "ranks' batches would be lost"
        )
    ranks = worker if rank is None else rank, world_size or workers, tail
    device = _device(device, format)
    if isinstance(batches, Batches):
        options: Any = {"pin_memory": pin_memory, "prefetch_bytes": prefetch_bytes, "local": local}
        shares_index = any(b.leaf.shards.index_dir for b in batches._pipeline.branches())
        with _first_worker_first() if shares_index and workers > 1 else nullcontext():
            loader = batches.loader(*ranks, format, device, image_format=image_format, **options)
    elif local or prefetch_bytes:
        raise ValueError(
            "get_loader(): Ray Data runs a Dataset and bounds its memory, so local= and "
            "prefetch_bytes= do not apply. Give DataConfig execution_options= instead"
        )
    else:
        converter = Converter(format, device, pin_memory, image_format)
        loader = _dataset_loader(batches, Ranks.checked(*ranks), converter)
    if workers > 1:
        agreement.check(loader.state_dict(), worker, broadcast_from_rank_zero)
    return loader


@contextmanager
def _first_worker_first() -> Iterator[None]:
    """The others then find the index in `index_dir`. Otherwise each node would build it at once."""
    from ray.train.collective import barrier

    if not (is_first := _place()[0] == 0):
        barrier()
    try:
        yield
    finally:
        if is_first:
            barrier()


def _dataset_loader(name: str, ranks: Ranks, converter: Converter) -> Loader:
    import ray.train

    from wdsray.ray_data.trips import loader_of

    return loader_of(ray.train.get_dataset_shard(name), ranks, converter)


def report(metrics: Mapping[str, Any], loader: Loader, **stateful: Any) -> None:
    """Call `ray.train.report` with a checkpoint. Every worker calls it at the same step.

    Each worker saves its own part of a sharded model and of its optimizer, through
    torch.distributed.checkpoint. Everything else is saved as rank 0 has it.

    Example:
        >>> report({"loss": loss.item()}, loader, model=model, optimizer=optimizer, best=best)

    Args:
        metrics: For Ray Train.
        loader: Its position is saved.
        stateful: Things with a `state_dict`, and plain values: numbers, text and tensors, alone or
            in lists and dicts. A sharded optimizer needs its model among them.
    """
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from wdsray.train import checkpoint

    with tempfile.TemporaryDirectory() as folder:
        saved = checkpoint.save(
            Path(folder), loader, stateful, _place()[0], broadcast_from_rank_zero
        )
        files = ray.train.Checkpoint.from_directory(folder) if saved else None
        ray.train.report(dict(metrics), checkpoint=files)


def restore(loader: Loader, *, adapt: bool = False, **stateful: Any) -> Any:
    """Load what `report` last saved in this run, on any number of workers.

    Example:
        >>> restore(loader, model=model, optimizer=optimizer)
        False
        >>> restore(loader, model=model, best=math.inf)["best"]
        inf

    Args:
        loader: It goes to the saved position.
        adapt: Go on though the pipeline has changed, as in `Loader.load_state_dict`.
        stateful: Things with a `state_dict`, which are loaded in place; and for each plain value,
            what to use if none was saved.

    Returns:
        Whether there was a checkpoint. If plain values were given, a dict of them instead, which
        is true only if there was one.
    """
    import ray.train

    from wdsray.train import checkpoint

    _place()
    values = checkpoint.plain_values(stateful)
    if (saved := ray.train.get_checkpoint()) is None:
        return _Defaults(values) if values else False
    with saved.as_directory() as folder:
        return checkpoint.load(Path(folder), loader, stateful, adapt) or True


class _Defaults(dict[str, Any]):
    """Plain values where nothing was restored, so that `if restore(...)` holds with them too."""

    def __bool__(self) -> bool:
        return False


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
