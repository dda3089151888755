"""Gathers bad shards and samples, for commands that list them all rather than stop at one."""

from __future__ import annotations

from dataclasses import replace

from wdsray.api.samples import Samples
from wdsray.errors import DataError, ShardError
from wdsray.reader.failures import Policy

_PARTS = ("shard", "key", "field", "problem", "fix")


class Problems:
    """Each problem once, however often the samples are opened."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, ...], DataError] = {}

    def watch(self, samples: Samples) -> Samples:
        """The same samples, whose problems come here and never stop the run."""
        policy = Policy(self.add, budget=1)
        return Samples(samples._pipeline.each_leaf(lambda leaf: replace(leaf, policy=policy)))

    def add(self, error: DataError) -> None:
        self._found[tuple(getattr(error, part) or "" for part in _PARTS)] = error

    def __len__(self) -> int:
        return len(self._found)

    def listed(self) -> list[dict[str, str | None]]:
        """By shard and key. `kind` tells a damaged "shard" from a bad "sample"."""
        errors = (self._found[place] for place in sorted(self._found))
        return [
            {"kind": "shard" if isinstance(error, ShardError) else "sample"}
            | {part: getattr(error, part) for part in _PARTS}
            for error in errors
        ]
