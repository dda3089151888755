"""What the reader needs for any request of a pipeline: the storage, and the user's code."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from wdsray.common import generators, seeds
from wdsray.common.caching import cached_property
from wdsray.common.walk import generators_of, name_of
from wdsray.errors import wrap_error
from wdsray.reader.recipe import Recipe
from wdsray.storage.access import Storage


@dataclass(frozen=True)
class SourceSpec:
    """How to read one leaf's samples. Batches get None for the `expected` fields they lack."""

    storage: Storage
    recipe: Recipe
    source: str | None
    expected: tuple[str, ...] = ()

    @cached_property
    def generators(self) -> list[Any]:
        """Those that the user's functions hold, to be seeded beside the global ones."""
        return generators_of([*self.recipe.functions, self.recipe.collate])


@dataclass(frozen=True)
class BatchMap:
    """The arguments of `map_batches`."""

    function: Callable[..., Any]
    num_cpus: float | None = None
    num_gpus: float | None = None
    concurrency: int | None = None

    @property
    def is_class(self) -> bool:
        return inspect.isclass(self.function)

    @property
    def runs_apart(self) -> bool:
        """Whether it needs workers of its own. Otherwise it runs where the batch was made."""
        return self.is_class or (self.num_cpus, self.num_gpus, self.concurrency) != (None,) * 3

    @property
    def name(self) -> str:
        return f"map_batches({name_of(self.function)})"


@dataclass(frozen=True)
class BatchMapSpec:
    """A `map_batches`, and the leaves whose batches it gets."""

    batch_map: BatchMap
    leaves: range

    @cached_property
    def function(self) -> Callable[[Any], Any]:
        """A class is constructed here, seeded, so that every worker has the same instance."""
        if not self.batch_map.is_class:
            return self.batch_map.function
        try:
            with generators.seeded(seeds.CONSTRUCTOR):
                return self.batch_map.function()
        except Exception as error:
            stage = f"constructing the class of {self.batch_map.name}"
            raise wrap_error(error, stage, skippable=False) from None

    @cached_property
    def generators(self) -> list[Any]:
        return generators_of(self.function)


@dataclass(frozen=True)
class ReadSpec:
    """It can be large, so it reaches each worker once, apart from the requests."""

    sources: tuple[SourceSpec, ...]
    batch_maps: tuple[BatchMapSpec, ...] = ()

    @property
    def stages(self) -> list[range]:
        """The numbers of the batch maps that run in the read tasks, then in each later operator."""
        apart = [n for n, spec in enumerate(self.batch_maps) if spec.batch_map.runs_apart]
        return list(map(range, [0, *apart], [*apart, len(self.batch_maps)]))
