"""Walks the containers that a batch is made of."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

_SCALARS = {str, bytes, int, float, bool, type(None)}


def each(value: Any, change: Callable[[Any], Any], method: str = "") -> Any:
    """A copy of containers and dataclasses, with `change` applied to all in them but scalars.

    One that has `method` knows best what to do with its parts, so `change` gets it whole.
    """
    if type(value) in _SCALARS:
        return value
    if method and has(value, method):
        return change(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Mapping):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, each(getattr(value, field.name), change, method))
        return value
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for name, item in value.items():
            changed[name] = each(item, change, method)
        return changed
    if not isinstance(value, list | tuple):
        return change(value)
    if set(map(type, value)) <= _SCALARS:
        return value
    items = [each(item, change, method) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def has(value: Any, method: str) -> bool:
    """It asks the class, since a dict that offers its keys as attributes may raise KeyError."""
    return callable(getattr(type(value), method, None))
