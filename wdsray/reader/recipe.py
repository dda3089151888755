"""A source's content steps as a whole, and what can be told from them before any sample."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from wdsray.common.caching import cached_property
from wdsray.common.field_names import PLACE, FieldName, suggestion
from wdsray.errors import SampleError
from wdsray.media.crops.normalize import Layout, layout_by_name, telling
from wdsray.media.decoder import Decoder
from wdsray.media.values import kind_of
from wdsray.reader.collate import collate, pad
from wdsray.reader.decode_step import Decode
from wdsray.reader.packing import PackedCollate
from wdsray.reader.steps import (
    AddColumns,
    ContentStep,
    Filter,
    Gather,
    Map,
    Rename,
    Select,
    ToTuple,
)

Collate = Callable[[list[Any]], Any]
_COMPANIONS = (".rate", ".box", ".times", ".sound", ".sound.rate")


@dataclass(frozen=True)
class Recipe:
    """How stored samples become a batch. Without `collate`, a batch is a list of samples."""

    steps: tuple[ContentStep, ...] = ()
    collate: Collate | None = None
    used: frozenset[str] | None = None  # The fields of the result that anyone will look at.

    def then(self, step: ContentStep, call: str = "") -> Recipe:
        """This recipe with one more step, which is refused now if it cannot work.

        `call` is what the user wrote, if the step is only a part of that.
        """
        if (
            self.steps
            and isinstance(self.steps[-1], ToTuple)
            and not isinstance(step, Map | Decode)
        ):
            raise ValueError(f"{call or step.text} needs field names: put it before to_tuple()")
        return replace(self, steps=(*self.steps, step))

    @property
    def decoders(self) -> list[Decoder]:
        return [step.decoder for step in self.steps if isinstance(step, Decode)]

    @property
    def segment_columns(self) -> list[str]:
        """The columns that say where each segment or crop lies."""
        named = (name for one in self.decoders for name in (*one.columns, *one.centres))
        return list(dict.fromkeys(named))

    @property
    def functions(self) -> list[Callable[[Any], Any]]:
        """The user's code in the steps."""
        codecs = (decoder.codecs for decoder in self.decoders)
        maps = [step.function for step in self.steps if isinstance(step, Map)]
        return maps + [codec for named in codecs for codec in named.values()]

    @cached_property
    def has_user_collate(self) -> bool:
        inner = self.collate.func if isinstance(self.collate, partial) else self.collate
        return not (inner in (None, collate, pad) or isinstance(inner, PackedCollate))

    @property
    def runs_user_code(self) -> bool:
        return self.has_user_collate or bool(self.functions)

    @property
    def draws(self) -> bool:
        """Whether the result may depend on a sample's seed."""
        return bool(self.functions) or any(decoder.draws for decoder in self.decoders)

    @cached_property
    def first_decoder(self) -> Decoder | None:
        """The one that gets the stored bytes, unless a function of the user's sees them first."""
        first = next((step for step in self.steps if isinstance(step, Decode | Map)), None)
        return first.decoder if isinstance(first, Decode) else None

    def needs(self, field: str) -> bool:
        """Whether a stored field can reach the result."""
        if self.needed is None or field in self.needed:
            return True
        return any(FieldName(name).matches(field) for name in self.needed if "*" in name)

    @cached_property
    def needed(self) -> frozenset[str] | None:
        """The names and patterns of those fields, or None for all."""
        needed = None if self.used is None else _with_sources(self.used)
        for step in reversed(self.steps):
            if isinstance(step, Map):
                needed = None
            elif isinstance(step, Select | ToTuple):
                needed = _with_sources({name for field in step.wanted for name in field.spellings})
            elif isinstance(step, Rename | Gather) and needed is not None:
                renamed = (wanted for new, wanted in step.wanted.items() if new in needed)
                needed |= _with_sources({name for wanted in renamed for name in wanted.spellings})
            elif isinstance(step, Decode) and needed is not None:
                needed |= {*step.counted}
        return None if needed is None else frozenset(needed)

    @property
    def joined(self) -> list[str]:
        """The columns of tables that the steps add as fields."""
        return [name for s in self.steps if isinstance(s, AddColumns) for name in s.columns]

    def stored_name(self, column: str) -> str:
        """A column that was named through a renamed field, named through the stored one."""
        for step in reversed(self.steps):
            if isinstance(step, Rename | Gather):
                options = []
                for option in column.split(";"):
                    head, dot, path = option.partition(".")
                    was = step.wanted[head].text.split(";") if head in step.wanted else [head]
                    options += [name.strip() + dot + path for name in was]
                column = ";".join(options)
        return column

    def layout(self, name: Any) -> Layout:
        """What a field of the result is, by its name or its place in a tuple.

        A function of the user's is taken to leave each field under its name.
        """
        names, decoders = [name], list[tuple[Decoder, Any]]()
        for step in reversed(self.steps):
            if isinstance(step, Decode):
                decoders += [(step.decoder, one) for one in names]
            elif isinstance(step, Select | Rename | Gather | ToTuple):
                sources = _sources(step)
                names = [was for one in names for was in sources.get(one, [one])]
        found = [decoder.layout(str(was), then) for decoder, then in decoders for was in names]
        return telling(found or [layout_by_name(str(was)) for was in names])

    def outputs(self, stored: Iterable[str]) -> list[str]:
        """The fields to expect in a batch, given those that any sample has.

        Raises SampleError if a step before any `map` names a field that no sample has.
        """
        names = dict.fromkeys([*PLACE, *stored], True)  # False for those that may not exist.
        seen: dict[str, bool] = {}
        for step in self.steps:
            seen |= names
            if isinstance(step, Filter):
                continue
            if isinstance(step, Map):
                return []  # Only the function knows what it returns.
            if isinstance(step, Decode):
                _check_named(step, seen)
                names = _with_companions(names, names)
            elif isinstance(step, AddColumns):
                names |= dict.fromkeys(step.columns, True)
            elif isinstance(step, Gather):
                names = _gathered(step, names)
            else:
                names = _reshaped(step, names)
        return [name for name, certain in names.items() if certain and name not in PLACE]


def _sources(step: Select | Rename | Gather | ToTuple) -> dict[Any, Sequence[str]]:
    """For each field that the step makes, the names that it may have had before."""
    if isinstance(step, Rename | Gather):
        return {new: was.spellings for new, was in step.wanted.items()}
    if isinstance(step, Select):
        return {was.spellings[0]: was.spellings for was in step.wanted}
    return {place: was.spellings for place, was in enumerate(step.wanted)}


def _with_sources(names: Iterable[str]) -> set[str]:
    """A companion comes from its field, as a rate does from its recording."""
    return {name.removesuffix(suffix) for name in names for suffix in ("", *_COMPANIONS)}


def _with_companions(names: dict[str, bool], owners: Iterable[str]) -> dict[str, bool]:
    added = (owner + suffix for owner in owners for suffix in _COMPANIONS)
    return names | {name: False for name in added if name.endswith(".rate") or name not in names}


def _check_named(step: Decode, seen: dict[str, bool]) -> None:
    known = seen | {name.lower().removesuffix(".gz"): False for name in seen}
    for field in step.decoder.named:
        if not field.is_pattern and field.find(known) is None:
            absent = field.absent([name for name, certain in seen.items() if certain])
            raise SampleError(absent.problem, "name it so in decode(image=...)", field=field.text)


def _gathered(step: Gather, names: dict[str, bool]) -> dict[str, bool]:
    """A pattern that matches nothing is refused if the samples have files of its kind."""
    known = [name for name, certain in names.items() if certain]
    for pattern in step.wanted.values():
        kinds = set(map(kind_of, pattern.spellings)) - {None}
        if not any(map(pattern.matches, known)) and kinds & set(map(kind_of, known)):
            raise pattern.absent(known, "match their extension, or several, as '*.jpg;*.png' does")
    patterns = step.wanted.values()
    left = {n: sure for n, sure in names.items() if not any(one.matches(n) for one in patterns)}
    return _with_companions(left, step.wanted) | _certain(step.wanted)


def _reshaped(step: Select | Rename | ToTuple, names: dict[str, bool]) -> dict[str, bool]:
    wanted = list(step.wanted.values() if isinstance(step, Rename) else step.wanted)
    for field in wanted:
        if field.find(names) is None:
            known = [name for name, certain in names.items() if certain]
            raise field.absent(known, suggestion(field.text, known) or "name one of those")
    if isinstance(step, Rename):
        gone = {name for field in wanted for name in field.spellings if name not in PLACE}
        left = {name: certain for name, certain in names.items() if name not in gone}
        return _with_companions(left, step.wanted) | _certain(step.wanted)
    kept = [field.spellings[0] for field in wanted] if isinstance(step, Select) else []
    decoded = any(not certain for certain in names.values())
    return _with_companions(_certain([*PLACE, *kept]), kept if decoded else ())


def _certain(names: Iterable[str]) -> dict[str, bool]:
    return dict.fromkeys(names, True)
