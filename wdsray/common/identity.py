"""A digest of functions and what they hold, the same in every process.

Pickles will not do: they name a module's function without its code, and they hold addresses,
random class ids and sets in the order of their hashes.
"""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import hashlib
import pickle
import sys
from collections.abc import Iterator, MappingView
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from wdsray.common.generators import is_installed

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")

# A job's digest is stored beside its shards, so ours count under the names that the first version
# of that file saw. A field that a dataclass has gained since then counts only if it is set.
_FIRST_NAMES = {
    "KeyRule": ("shards.tar.keys", "KeyRule", "key channels"),
    "Limits": ("limits", "Limits", "member_bytes header_bytes pixels unpacked_bytes json_depth"),
    "Decoder": ("decode.codecs", "Decoder", ""),
    "FieldName": ("decode.fields", "Wanted", "text"),
    "Decode": ("decode.steps", "Decode", "decoder"),
    "Select": ("decode.steps", "Select", "wanted"),
    "Rename": ("decode.steps", "Rename", "wanted"),
    "ToTuple": ("decode.steps", "ToTuple", "wanted"),
    "AddColumns": ("decode.steps", "AddColumns", "columns"),
    "Map": ("decode.steps", "Map", "function"),
    "CenterCrop": ("decode.transforms", "CenterCrop", "size draft resize"),
    "RandomResizedCrop": ("decode.transforms", "RandomResizedCrop", "size draft scale ratio flip"),
    "shrink_images": ("encode.shrink", "shrink_images", ""),
}


def identify(value: Any, *, exact: bool = True) -> str:
    """Changes with the user's code, and with the defaults, closures and globals that it uses.

    The first release's digests were not `exact`. They count a global whose name the code uses only
    for an attribute. They miss what `_unreduced` finds, and modules within the user's modules.
    """
    known: dict[int, tuple[Any, bytes]] = {}

    def digest(item: Any) -> bytes:
        if item is None or type(item) in (bool, int, float, complex, str):
            item = ascii(item).encode()
        if isinstance(item, bytes | bytearray | pickle.PickleBuffer):
            return hashlib.sha256(item).digest()
        if id(item) not in known:
            known[id(item)] = item, b"cycle"
            parts = [digest(part) for part in _parts(item, exact)]
            parts = sorted(parts) if isinstance(item, set | frozenset) else parts
            known[id(item)] = item, digest(_kind(item).encode() + b"".join(parts))
        return known[id(item)][1]

    return digest(value).hex()[:32]


def _first_names(thing: Any) -> tuple[str, str, list[str]] | None:
    """The module, name and fields of one of our classes or functions, in the first version."""
    if not str(thing.__module__).startswith("wdsray.") or thing.__qualname__ not in _FIRST_NAMES:
        return None
    module, name, fields = _FIRST_NAMES[thing.__qualname__]
    return f"wdsray.{module}", name, fields.split()


def _kind(item: Any) -> str:
    first = _first_names(type(item))
    return first[1] if first else type(item).__name__


def _address(thing: Any) -> tuple[str, str]:
    first = _first_names(thing)
    return first[:2] if first else (thing.__module__, thing.__qualname__)


def _fields(item: Any) -> list[Any]:
    fields = dataclasses.fields(item)
    if not (first := _first_names(type(item))):
        return [getattr(item, field.name, None) for field in fields]
    gained = (f for f in fields if f.name not in first[2] and getattr(item, f.name) != f.default)
    return [getattr(item, n) for n in first[2]] + [(f.name, getattr(item, f.name)) for f in gained]


def _parts(item: Any, exact: bool) -> Any:
    if type(item) in (list, tuple, set, frozenset):
        return item
    if type(item) is dict:
        return item.items()
    if isinstance(item, ModuleType):
        return [item.__name__]
    if exact and (parts := _unreduced(item)) is not None:
        return parts
    if isinstance(item, CodeType):
        return [item.co_code, item.co_consts, item.co_names]
    if isinstance(item, FunctionType):
        held = [item.__qualname__, item.__defaults__, item.__kwdefaults__, item.__closure__]
        if is_installed(item.__globals__.get("__name__")):
            return [_address(item)[0], *held]
        return [*held, item.__code__, list(_globals(item.__code__, item.__globals__, exact))]
    if isinstance(item, type):
        if is_installed(item.__module__):
            return _address(item)
        own = {k: v for k, v in vars(item).items() if not k.startswith("__") or callable(v)}
        return [item.__qualname__, item.__bases__, sorted(own.items())]
    if dataclasses.is_dataclass(item):  # Its __dict__ may also hold what was cached so far.
        return [type(item), *_fields(item)]
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return [str(item.dtype), item.shape, item.tobytes()]
    if (torch := sys.modules.get("torch")) and isinstance(item, torch.Tensor):
        raw = item.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8)
        return [str(item.dtype), tuple(item.shape), raw.numpy()]
    try:
        for wrapped in ("cell_contents", "fget", "__wrapped__"):
            if hasattr(type(item), wrapped) or wrapped in getattr(item, "__dict__", ()):
                return [getattr(item, wrapped)]
        return list(map(_pickled_part, item.__reduce_ex__(4)))
    except Exception:
        return [type(item)]  # A lock, a connection or the like.


def _unreduced(item: Any) -> Any:
    """The parts of values that have no `__reduce__`, such as regular expressions and ufuncs."""
    if isinstance(item, MappingProxyType):
        return item.items()
    if isinstance(item, MappingView):
        return item
    reduce = copyreg.dispatch_table.get(type(item))
    return reduce(item) if reduce else None


def _pickled_part(part: Any) -> Any:
    if type(part) is dict and "deprecation_warnings" in part:
        return part | {"deprecation_warnings": {}}  # Hugging Face's tokenizers fill it as they go.
    return list(part) if isinstance(part, Iterator) else part


def _globals(code: CodeType, scope: dict[str, Any], exact: bool) -> Iterator[Any]:
    loads = (step for step in dis.get_instructions(code) if step.opname in _GLOBAL_LOADS)
    for name in dict.fromkeys(step.argval for step in loads) if exact else code.co_names:
        yield (value := scope.get(name))
        modules = [value] if _is_users_module(value) else []
        for module in modules:
            yield (attributes := [vars(module).get(attribute) for attribute in code.co_names])
            modules += [m for m in attributes if exact and _is_users_module(m) and m not in modules]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant, scope, exact)


def _is_users_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_installed(value.__name__)
