"""A checkpoint as a folder. Nothing here knows of Ray.

loader.json   the loader's state
NAME.pt       what rank 0 saved whole: a state_dict, or a plain value
NAME/         what all ranks saved in parts
format.json   the version. Version 1 lacks it, and has only whole state_dicts
"""

from __future__ import annotations

import json
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from wdsray.errors import WdsrayError, examples
from wdsray.loader.nested import each
from wdsray.train import sharded

if TYPE_CHECKING:
    from wdsray.loader.loader import Loader

FORMAT = 2


def save(
    folder: Path,
    loader: Loader,
    things: Mapping[str, Any],
    rank: int,
    broadcast: Callable[[Any], Any],
) -> bool:
    """Write this rank's files, and say whether it has any. If rank 0 fails, all ranks raise."""
    spread = [name for name, thing in things.items() if sharded.is_sharded(thing, things)]
    for name in spread:
        sharded.save(folder / name, things[name], things)
    if rank:
        if problem := broadcast(None):
            raise WdsrayError(f"report() failed on rank 0: {problem}")
        return bool(spread)
    try:
        (folder / "format.json").write_text(json.dumps({"format": FORMAT}))
        (folder / "loader.json").write_text(json.dumps(loader.state_dict()))
        for name in things.keys() - spread:
            _save_whole(folder / f"{name}.pt", things[name])
    except Exception as error:
        broadcast(f"{type(error).__name__}: {error}")
        raise
    broadcast(None)
    return True


def load(folder: Path, loader: Loader, things: Mapping[str, Any], adapt: bool) -> dict[str, Any]:
    """Load into the loader and all that has a `state_dict`, and return the plain values."""
    marker = folder / "format.json"
    if marker.exists() and (found := json.loads(marker.read_text())["format"]) > FORMAT:
        raise WdsrayError(
            f"The checkpoint has format {found}, and this wdsray reads up to {FORMAT}: upgrade it"
        )
    if not (folder / "loader.json").exists():
        raise WdsrayError("restore(): the run's last checkpoint is not from wdsray.train.report()")
    loader.load_state_dict(json.loads((folder / "loader.json").read_text()), adapt=adapt)
    values = plain_values(things)
    for name, thing in things.items():
        if (folder / name).is_dir():
            loaded = sharded.load(folder / name, thing, things)
            values |= {name: loaded} if name in values else {}
        elif (file := folder / f"{name}.pt").exists():
            if name in values:
                values[name] = _read(file)
            elif sharded.is_sharded(thing, things):
                sharded.load_whole(name, thing, _read(file))
            else:
                _unwrapped(thing).load_state_dict(_read(file))
        elif name not in values:
            held = {path.stem for path in folder.iterdir()} - {marker.stem}
            raise WdsrayError(
                f"restore(): the checkpoint has no {name!r}, only {examples(sorted(held), 20)}."
                "\nFix: give report() and restore() the same names"
            )
    return values


def plain_values(things: Mapping[str, Any]) -> dict[str, Any]:
    return {name: thing for name, thing in things.items() if not hasattr(thing, "state_dict")}


def _save_whole(file: Path, thing: Any) -> None:
    if hasattr(thing, "state_dict"):
        torch.save(_unwrapped(thing).state_dict(), file)
        return
    torch.save(each(thing, lambda v: v.item() if isinstance(v, np.generic) else v), file)
    try:
        _read(file)
    except pickle.UnpicklingError:
        raise TypeError(
            f"report({file.stem}={thing!r:.80}) could not be restored safely. Give something with "
            "a state_dict(), or numbers, text and tensors, alone or in lists and dicts"
        ) from None


def _read(file: Path) -> Any:
    saved = torch.load(file, map_location="cpu", weights_only=True)
    if sharded.holds_shards(saved):
        raise WdsrayError(
            f"restore(): the checkpoint holds only rank 0's part of {file.stem!r}, as an earlier "
            "wdsray saved no other. It cannot be restored.\nFix: start the run under a new name"
        )
    return saved


def _unwrapped(thing: Any) -> Any:
    """Ray Train wraps a model only when there are several workers, and their number may change."""
    return thing.module if isinstance(thing, DistributedDataParallel) else thing
