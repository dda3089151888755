"""Finds the files that a Dataset may read, so that a write never deletes them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import ray.data

from wdsray.common.walk import values_in


def paths_in(data: ray.data.Dataset) -> Iterator[str]:
    """`input_files` forgets them at the first map, so look through all that the Dataset holds."""
    paths: list[Any] = list(data.input_files())
    for value in values_in(data):
        if isinstance(value, os.PathLike):
            paths.append(os.fspath(value))
        elif isinstance(value, str) and ("/" in value or value.endswith(".tar")):
            paths.append(value)
        elif isinstance(value, ray.data.Datasource):  # Only here can a bare word be a path.
            for held in vars(value).values():
                paths += held if isinstance(held, list | tuple) else [held]
    yield from (p for p in paths if isinstance(p, str) and 0 < len(p) < 4096 and p.isprintable())
