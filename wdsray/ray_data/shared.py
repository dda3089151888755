"""Sends a large value, such as the user's functions, to each worker once."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import ray
from ray import cloudpickle

from wdsray.errors import WdsrayError
from wdsray.ray_data.worker import value_of


def pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise WdsrayError(
            f"A map, codec or collate function cannot be sent to Ray's workers: {error}.\nFix: "
            "open files, locks and connections inside the function, not around it"
        ) from None


@dataclass(frozen=True)
class Shared:
    """A pickle in the object store. Tasks carry only this handle."""

    digest: bytes
    ref: ray.ObjectRef = field(compare=False)

    @classmethod
    def put(cls, data: bytes) -> Shared:
        return cls(hashlib.sha256(data).digest(), ray.put(data))

    def get(self) -> Any:
        """The value. A worker keeps it, so a function that holds a model loads it once."""
        if not (box := _box(self.digest)):
            box.append(pickle.loads(value_of(self.ref)))
        return box[0]


@lru_cache(4)
def _box(digest: bytes) -> list[Any]:
    return []
