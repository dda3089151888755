"""Saves and loads what is spread over the ranks, through torch.distributed.checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Module
from torch.optim import Optimizer

from wdsray.errors import WdsrayError, examples
from wdsray.loader.nested import each


def holds_shards(value: Any) -> bool:
    """Whether there is a DTensor among some containers."""
    found: list[Any] = []
    each(value, found.append)
    return any(isinstance(item, DTensor) for item in found)


def is_sharded(thing: Any, others: Mapping[str, Any]) -> bool:
    """Whether no rank has all of `thing`. `others` are saved with it."""
    if isinstance(thing, Module):
        wrapped = any(isinstance(part, FullyShardedDataParallel) for part in thing.modules())
        return wrapped or holds_shards([*thing.parameters(), *thing.buffers()])
    if isinstance(thing, Optimizer):
        model = _model_of(thing, others)
        return holds_shards(_parameters(thing)) if model is None else is_sharded(model, others)
    return holds_shards(thing.state_dict() if hasattr(thing, "state_dict") else thing)


def save(folder: Path, thing: Any, others: Mapping[str, Any]) -> None:
    """Every rank must call this. Each writes its own files, so they may have a folder each."""
    unused = isinstance(thing, Optimizer) and not thing.state
    state = _state(folder.name, thing, others)
    if unused:  # To fill its state, torch has made it take a step, which Adam would count.
        thing.state.clear()
        state["state"] = {}
    dcp.save({"state": state}, checkpoint_id=folder)


def load(folder: Path, thing: Any, others: Mapping[str, Any]) -> Any:
    """Load into `thing`, however it is sharded now, and return it. Every rank must call this."""
    if isinstance(thing, Optimizer):
        _load_optimizer(folder, thing, others)
        return thing
    box = {"state": _state(folder.name, thing, others)}
    dcp.load(box, checkpoint_id=folder)
    if isinstance(thing, Module):
        states.set_model_state_dict(thing, box["state"])
    elif hasattr(thing, "load_state_dict"):
        thing.load_state_dict(box["state"])
    else:
        return box["state"]
    return thing


def _load_optimizer(folder: Path, optimizer: Optimizer, others: Mapping[str, Any]) -> None:
    paths = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
    saved = {path[2] for path in paths if path[1] == "state"}  # Those that ever had a gradient.
    with _as_new(optimizer):
        state = _state(folder.name, optimizer, others)
        if missing := saved - state["state"].keys():
            raise WdsrayError(
                f"restore(): the checkpoint's {folder.name!r} has state for parameters that this "
                f"optimizer lacks: {examples(sorted(missing))}.\nFix: before restore(), give it "
                "all the parameters that it had, also those that are frozen at first"
            )
        # Older versions of torch want an entry for each parameter, even with strict=False.
        stateless: dict[str, Any] = {name: {} for name in state["state"].keys() - saved}
        state["state"] = {name: own for name, own in state["state"].items() if name in saved}
        box = {"state": state}
        dcp.load(box, checkpoint_id=folder)
        box["state"]["state"] |= stateless
        model, options = _model_of(optimizer, others), states.StateDictOptions(strict=False)
        assert model is not None
        states.set_optimizer_state_dict(model, optimizer, box["state"], options=options)
    for parameter in [one for one, own in optimizer.state.items() if not (own and saved)]:
        del optimizer.state[parameter]


@contextmanager
def _as_new(optimizer: Optimizer) -> Iterator[None]:
    """Clear an optimizer's state and gradients, and unfreeze its parameters for a while.

    Torch loads only into state that exists. It makes that only for an optimizer with no state and
    no gradients, and only for the parameters that are not frozen.
    """
    optimizer.state.clear()
    optimizer.zero_grad(set_to_none=True)
    frozen = [p for p in _parameters(optimizer) if p.is_floating_point() and not p.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def load_whole(name: str, thing: Any, saved: dict[str, Any]) -> None:
    """Load what was saved unsharded into a sharded model or optimizer."""
    if isinstance(thing, Module):
        options = states.StateDictOptions(full_state_dict=True)
        states.set_model_state_dict(thing, saved, options=options)
    elif isinstance(thing, Optimizer) and holds_shards(parameters := _parameters(thing)):
        for number, state in saved["state"].items():
            state.update({key: _like(parameters[number], value) for key, value in state.items()})
        thing.load_state_dict(saved)
    else:
        raise WdsrayError(
            f"restore(): {name!r} was saved whole and is sharded now, which works for models, and "
            "for optimizers under fully_shard.\nFix: restore it before you shard it"
        )


def _like(parameter: Any, value: Any) -> Any:
    """This rank's part of an optimizer's value for a parameter."""
    if not isinstance(parameter, DTensor) or getattr(value, "shape", None) != parameter.shape:
        return value
    mesh, placements = parameter.device_mesh, parameter.placements
    return distribute_tensor(value, mesh, placements, src_data_rank=None)


def _state(name: str, thing: Any, others: Mapping[str, Any]) -> Any:
    if isinstance(thing, Module):
        return states.get_model_state_dict(thing)
    if not isinstance(thing, Optimizer):
        return thing.state_dict() if hasattr(thing, "state_dict") else thing
    if (model := _model_of(thing, others)) is None:
        raise WdsrayError(
            f"The optimizer {name!r} is sharded, so its state goes by the names of its "
            "parameters.\nFix: also pass the one model that holds them all, as model=..."
        )
    return states.get_optimizer_state_dict(model, thing)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _model_of(optimizer: Optimizer, others: Mapping[str, Any]) -> Module | None:
    own = set(map(id, _parameters(optimizer)))
    models = (thing for thing in others.values() if isinstance(thing, Module))
    return next((model for model in models if own <= set(map(id, model.parameters()))), None)
