"""A digest of functions and what they hold, the same in every process.

Pickles will not do: they name a module's function without its code, and they hold addresses,
random class ids and sets in the order of their hashes.
"""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def identify(value: Any) -> str:
    """Changes with the user's code, and with the defaults, closures and globals that it uses."""
    known: dict[int, tuple[Any, bytes]] = {}

    def digest(item: Any) -> bytes:
        if item is None or type(item) in (bool, int, float, complex, str):
            item = ascii(item).encode()
        if isinstance(item, bytes | bytearray | pickle.PickleBuffer):
            return hashlib.sha256(item).digest()
        if id(item) not in known:
            known[id(item)] = item, b"cycle"
            parts = [digest(part) for part in _parts(item)]
            parts = sorted(parts) if isinstance(item, set | frozenset) else parts
            known[id(item)] = item, digest(type(item).__name__.encode() + b"".join(parts))
        return known[id(item)][1]

    return digest(value).hex()[:32]


def _parts(item: Any) -> Any:
    if type(item) in (list, tuple, set, frozenset):
        return item
    if type(item) is dict:
        return item.items()
    if isinstance(item, ModuleType):
        return [item.__name__]
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    if isinstance(item, FunctionType):
        held = [item.__qualname__, item.__defaults__, item.__kwdefaults__, item.__closure__]
        if _is_installed(item.__globals__.get("__name__")):
            return [item.__module__, *held]
        return [*held, item.__code__, list(_globals(item.__code__, item.__globals__))]
    if isinstance(item, type):
        if _is_installed(item.__module__):
            return [item.__module__, item.__qualname__]
        own = {k: v for k, v in vars(item).items() if not k.startswith("__") or callable(v)}
        return [item.__qualname__, item.__bases__, sorted(own.items())]
    if dataclasses.is_dataclass(item):  # Its __dict__ may also hold what was cached so far.
        return [type(item), *(getattr(item, f.name, None) for f in dataclasses.fields(item))]
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return [str(item.dtype), item.shape, item.tobytes()]
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
        raw = item.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
        return [str(item.dtype), tuple(item.shape), raw.numpy()]
    try:
        for wrapped in ("cell_contents", "fget", "__wrapped__"):
            if hasattr(type(item), wrapped) or wrapped in getattr(item, "__dict__", ()):
                return [getattr(item, wrapped)]
        reduced = item.__reduce_ex__(4)
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]
    except Exception:
        return [type(item)]  # A lock, a connection or the like.


def _globals(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    for name in code.co_names:
        yield (value := scope.get(name))
        if isinstance(value, ModuleType) and not _is_installed(value.__name__):
            yield [vars(value).get(attribute) for attribute in code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, scope)


def _is_installed(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in ("wdsray", *sys.stdlib_module_names) or "-packages" in path
