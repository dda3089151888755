"""Columns that `select`, `rename` or `to_tuple` name as if they were fields."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from wdsray.columns.read_rows import PARENT
from wdsray.common.field_names import FieldName, counted
from wdsray.media.metadata import is_column
from wdsray.reader.context import Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.recipe import Recipe
from wdsray.reader.steps import AddColumns, ContentStep, Rename, Select, ToTuple


@dataclass(frozen=True)
class AddSelected(AddColumns):
    """Makes columns fields, unless a step before has made fields of those names."""

    required: tuple[str, ...] = ()  # Those that were named without alternatives.

    def __call__(self, sample: Any, context: Context) -> Any:
        if not isinstance(sample, Mapping):
            return sample
        return {**{name: context.joined[name] for name in self.columns}, **sample}


def candidates(recipe: Recipe, added: Collection[str]) -> list[str]:
    """The names in a recipe that may mean columns. Only the index can tell for sure."""
    steps = with_selected(recipe, added, lambda name: True).steps
    return [name for step in steps if isinstance(step, AddSelected) for name in step.columns]


def _named(step: ContentStep) -> list[FieldName]:
    if isinstance(step, Rename):
        return list(step.wanted.values())
    return list(step.wanted) if isinstance(step, Select | ToTuple) else []


def _is_path(name: str) -> bool:
    """Whether it reads as a path into a field, or a fact of one."""
    if counted(name) or name == PARENT:
        return True
    parts = name.split(".")
    readings = ((".".join(parts[:end]).lower(), tuple(parts[end:])) for end in range(1, len(parts)))
    return parts[-1] != "gz" and any(p == ("nbytes",) or is_column(f, p) for f, p in readings)


def with_selected(
    recipe: Recipe, added: Collection[str], is_known: Callable[[str], bool]
) -> Recipe:
    """The recipe with the columns that it names added, each just before it is needed."""
    steps: list[ContentStep] = []
    for step in recipe.steps:
        decoded = any(isinstance(earlier, Decode) for earlier in steps)
        texts = [field.text for field in _named(step)]
        names = tuple(
            name
            for name in (option.strip() for text in texts for option in text.split(";"))
            if name in added or _is_path(name)
            if not (decoded and name.endswith(".rate")) and is_known(name)
        )
        required = tuple(name for name in names if name in texts)
        steps += [AddSelected(names, required), step] if names else [step]
    return replace(recipe, steps=tuple(steps))
