"""A source's content steps as a whole, and what can be told from them before any sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from wdsray.transforms.fields import PLACE
from wdsray.transforms.steps import AddColumns, ContentStep, Decode, Map, Rename, Select, ToTuple

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Recipe:
    """How stored samples become a batch. Without `collate`, a batch is a list of samples."""

    steps: tuple[ContentStep, ...] = ()
    collate: Collate | None = None

    @cached_property
    def needed(self) -> frozenset[str] | None:
        """The stored fields that can reach the result, or None for all of them."""
        needed: set[str] | None = None
        for step in reversed(self.steps):
            if isinstance(step, Map):
                needed = None
            elif isinstance(step, Select | ToTuple):
                needed = {name for wanted in step.wanted for name in wanted.spellings}
                needed |= {name.removesuffix(".rate") for name in needed}
            elif isinstance(step, Rename) and needed is not None:
                renamed = (wanted for new, wanted in step.wanted.items() if new in needed)
                needed |= {name for wanted in renamed for name in wanted.spellings}
        return None if needed is None else frozenset(needed)

    @property
    def joined(self) -> list[str]:
        """The columns of tables that the steps add as fields."""
        return [name for s in self.steps if isinstance(s, AddColumns) for name in s.columns]

    def stored_name(self, column: str) -> str:
        """A column that was named through a renamed field, named through the stored one."""
        for step in reversed(self.steps):
            if isinstance(step, Rename):
                options = []
                for option in column.split(";"):
                    head, dot, path = option.partition(".")
                    was = step.wanted[head].text.split(";") if head in step.wanted else [head]
                    options += [name.strip() + dot + path for name in was]
                column = ";".join(options)
        return column

    def outputs(self, stored: Iterable[str]) -> list[str]:
        """The fields to expect in a batch, given those that any sample has.

        Raises SampleError if a step before any `map` names a field that no sample has.
        """
        names = dict.fromkeys([*PLACE, *stored], True)  # False for those that may not exist.
        for step in self.steps:
            if isinstance(step, Map):
                return []  # Only the function knows what it returns.
            if isinstance(step, Decode):
                names |= dict.fromkeys([f"{name}.rate" for name in names], False)
            elif isinstance(step, AddColumns):
                names |= dict.fromkeys(step.columns, True)
            else:
                names = _reshaped(step, names)
        return [name for name, certain in names.items() if certain and name not in PLACE]


def _reshaped(step: Select | Rename | ToTuple, names: dict[str, bool]) -> dict[str, bool]:
    wanted = list(step.wanted.values() if isinstance(step, Rename) else step.wanted)
    for field in wanted:
        if field.find(names) is None:
            raise field.absent([name for name, certain in names.items() if certain])
    if isinstance(step, Rename):
        gone = {name for field in wanted for name in field.spellings if name not in PLACE}
        rates = dict.fromkeys([f"{name}.rate" for name in step.wanted], False)
        return {n: c for n, c in names.items() if n not in gone} | rates | _certain(step.wanted)
    kept = [field.spellings[0] for field in wanted] if isinstance(step, Select) else []
    return _certain([*PLACE, *kept])


def _certain(names: Iterable[str]) -> dict[str, bool]:
    return dict.fromkeys(names, True)
