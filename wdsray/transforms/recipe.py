"""A source's content steps as a whole, and what can be told from them before any sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wdsray.transforms.fields import PLACE
from wdsray.transforms.steps import (
    AddColumns,
    ContentStep,
    Decode,
    Filter,
    Map,
    Rename,
    Select,
    ToTuple,
)

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Recipe:
    """How stored samples become a batch. Without `collate`, a batch is a list of samples."""

    steps: tuple[ContentStep, ...] = ()
    collate: Collate | None = None
    used: frozenset[str] | None = None  # The fields of the result that anyone will look at.

    def then(self, step: ContentStep) -> Recipe:
        """This recipe with one more step, which is refused now if it cannot work."""
        if (
            self.steps
            and isinstance(self.steps[-1], ToTuple)
            and not isinstance(step, Map | Decode)
        ):
            raise ValueError(f"{step.text} needs field names: put it before to_tuple()")
        return replace(self, steps=(*self.steps, step))

    @property
    def functions(self) -> list[Callable[[Any], Any]]:
        """The user's code in the steps."""
        codecs = (step.decoder.codecs for step in self.steps if isinstance(step, Decode))
        maps = [step.function for step in self.steps if isinstance(step, Map)]
        return maps + [codec for named in codecs for codec in named.values()]

    @property
    def draws(self) -> bool:
        """Whether the result may depend on a sample's seed."""
        decoders = (step.decoder for step in self.steps if isinstance(step, Decode))
        return bool(self.functions) or any(getattr(d.image, "draws", False) for d in decoders)

    @cached_property
    def needed(self) -> frozenset[str] | None:
        """The stored fields that can reach the result, or None for all of them."""
        needed = None if self.used is None else _with_audio(self.used)
        for step in reversed(self.steps):
            if isinstance(step, Map):
                needed = None
            elif isinstance(step, Select | ToTuple):
                needed = _with_audio({name for field in step.wanted for name in field.spellings})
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
            if isinstance(step, Filter):
                continue
            if isinstance(step, Map):
                return []  # Only the function knows what it returns.
            if isinstance(step, Decode):
                names |= dict.fromkeys([f"{name}.rate" for name in names], False)
            elif isinstance(step, AddColumns):
                names |= dict.fromkeys(step.columns, True)
            else:
                names = _reshaped(step, names)
        return [name for name, certain in names.items() if certain and name not in PLACE]


def _with_audio(names: Iterable[str]) -> set[str]:
    """A rate comes from its recording."""
    return {form for name in names for form in (name, name.removesuffix(".rate"))}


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
