"""Finds the files that a Dataset may read, so that a write never deletes them."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from typing import Any

import ray.data
from ray import cloudpickle


def paths_in(data: ray.data.Dataset) -> Iterator[str]:
    """`input_files` forgets them at the first map, so look through all that the Dataset holds."""
    finder = _PathFinder()
    finder.dump(data)
    yield from (path for path in [*data.input_files(), *finder.paths] if _may_be_path(path))


def _may_be_path(text: Any) -> bool:
    return isinstance(text, str) and 0 < len(text) < 4096 and text.isprintable()


class _PathFinder(cloudpickle.CloudPickler):
    """Notes the paths in what it pickles. A bare word is one only in a Datasource's attributes."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.paths: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, os.PathLike):
            self.paths.append(os.fspath(value))
        elif isinstance(value, str) and ("/" in value or value.endswith(".tar")):
            self.paths.append(value)
        elif isinstance(value, ray.data.Datasource):
            for held in vars(value).values():
                self.paths += held if isinstance(held, list | tuple) else [held]
        return 0 if isinstance(value, ray.ObjectRef) else None  # Pickling one would pin its object.
