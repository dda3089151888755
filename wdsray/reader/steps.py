"""The content steps. Each takes one sample and gives one; `text` names it in saved states."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsray.common.field_names import PLACE, FieldName, dotted
from wdsray.common.generators import seed_all
from wdsray.common.walk import name_of
from wdsray.errors import SampleError, WdsrayError, wrap_error
from wdsray.media.notices import note_rates
from wdsray.reader import lists
from wdsray.reader.context import UNDECODED, Context, fields_of
from wdsray.reader.decode_step import Decode


@dataclass(frozen=True)
class Select:
    """Keeps the wanted fields, each under its first name; None stands for an absent one.

    A decoded field keeps its companions, such as its rate or its box.
    """

    wanted: tuple[FieldName, ...]

    @property
    def text(self) -> str:
        return f"select({', '.join(field.text for field in self.wanted)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = fields_of(sample, "select")
        kept = {name: fields[name] for name in PLACE if name in fields}
        stored_as, companions = {}, []
        for wanted in self.wanted:
            name, found = wanted.spellings[0], wanted.find(fields)
            kept[name] = None if found is None else fields[found]
            if found is not None:
                stored_as[name] = context.stored_as.get(found, found)
                for suffix in context.companions:
                    if not isinstance(value := fields.get(found + suffix), UNDECODED):
                        companions.append((name, suffix, value))
        if not stored_as and dotted(self.wanted[0].spellings, fields):
            raise self.wanted[0].absent(fields)
        for name, suffix, value in companions:
            kept.setdefault(name + suffix, value)
        context.stored_as = stored_as
        return kept


@dataclass(frozen=True)
class Rename:
    """Renames all at once, so that two fields can swap names. Companions go along."""

    wanted: Mapping[str, FieldName]

    @property
    def text(self) -> str:
        return f"rename({', '.join(f'{new}={was.text}' for new, was in self.wanted.items())})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = fields_of(sample, "rename")
        old = {new: wanted.require(fields) for new, wanted in self.wanted.items()}
        ends = (".rate", *context.companions)
        along = ((new + end, was + end) for new, was in old.items() for end in ends)
        old |= {new: was for new, was in along if was in fields}
        renamed = {k: v for k, v in fields.items() if k in PLACE or k not in old.values()}
        if taken := [name for name in old if name in renamed]:
            fix = "rename that field too, or leave it out with select()"
            raise SampleError("rename() would overwrite this field", fix, field=taken[0])
        context.stored_as |= {new: context.stored_as.get(was, was) for new, was in old.items()}
        return renamed | {new: fields[was] for new, was in old.items()}


@dataclass(frozen=True)
class Gather:
    """Puts the fields that match each pattern into one list. Their companions become lists too."""

    wanted: Mapping[str, FieldName]

    @property
    def text(self) -> str:
        return f"gather({', '.join(f'{new}={was.text}' for new, was in self.wanted.items())})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields, gone, made = fields_of(sample, "select"), set[str](), dict[str, Any]()
        for new, pattern in self.wanted.items():
            names = lists.matching(pattern, fields, context.companions)
            made[new] = [fields[name] for name in names]
            if any(isinstance(item, UNDECODED) for item in made[new]):
                made[new], context.has_lists = lists.FileList(made[new]), True
                made[new].fields = tuple(context.stored_as.get(name, name) for name in names)
            context.stored_as[new] = pattern.text
            for suffix in context.companions:
                if any(name + suffix in fields for name in names):
                    made[new + suffix] = [fields.get(name + suffix) for name in names]
            gone.update(name + suffix for name in names for suffix in ("", *context.companions))
        rest = {name: value for name, value in fields.items() if name not in gone}
        if taken := [name for name in made if rest.get(name) is not None]:
            fix = "give the list another name, or rename that field first"
            raise SampleError("the list would overwrite this field", fix, field=taken[0])
        return rest | made


@dataclass(frozen=True)
class ToTuple:
    wanted: tuple[FieldName, ...]

    @property
    def text(self) -> str:
        return f"to_tuple({', '.join(field.text for field in self.wanted)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        fields = fields_of(sample, "to_tuple")
        names = [wanted.require(fields) for wanted in self.wanted]
        context.stored_as = {i: context.stored_as.get(name, name) for i, name in enumerate(names)}
        return tuple([fields[name] for name in names])


@dataclass(frozen=True)
class AddColumns:
    """Makes the columns of a joined table fields."""

    columns: tuple[str, ...]

    @property
    def text(self) -> str:
        return f"joined({', '.join(self.columns)})"

    def __call__(self, sample: Any, context: Context) -> Any:
        return {
            **fields_of(sample, "join"),
            **{name: context.joined[name] for name in self.columns},
        }


@dataclass(frozen=True)
class Map:
    function: Callable[[Any], Any]
    text = "map()"

    @property
    def name(self) -> str:
        return self.text.replace("()", f"({name_of(self.function)})")

    def __call__(self, sample: Any, context: Context) -> Any:
        is_dict = isinstance(sample, dict)
        place = {name: sample[name] for name in PLACE if name in sample} if is_dict else {}
        result = self._call(sample, context)
        if result is None:
            raise WdsrayError(
                f"map(): the function returned None for key {place.get('__key__')!r}. It must "
                "return the sample. To leave samples out, use where() or filter()"
            )
        if context.rates:  # The function may have resampled, so only `<field>.rate` can tell.
            fields = result if isinstance(result, dict) else {}
            rates = (
                (n, r) for n, r in fields.items() if type(r) is int and str(n).endswith(".rate")
            )
            context.rates = {name.removesuffix(".rate"): rate for name, rate in rates}
        return place | result if type(result) is dict else result

    def _call(self, sample: Any, context: Context) -> Any:
        if not context.seeded:
            seed_all(context.seed, context.generators)
            context.seeded = True
        try:
            return self.function(sample)
        except Exception as error:
            raise wrap_error(error, self.name) from None


class Filtered(Exception):
    """A `filter` has dropped the sample. That is no error."""


class Filter(Map):
    text = "filter()"

    def __call__(self, sample: Any, context: Context) -> Any:
        keep = self._call(sample, context)
        if keep is None or getattr(keep, "ndim", 0) > 0:
            raise WdsrayError(f"filter(): the function returned {keep!r:.80}, not True or False")
        if not keep:
            raise Filtered
        return sample


ContentStep = Decode | Select | Rename | Gather | ToTuple | AddColumns | Map


def apply(
    steps: Sequence[ContentStep],
    sample: Any,
    seed: int,
    joined: Mapping[str, Any],
    transformed: dict[Any, Any] | None = None,
    generators: Sequence[Any] = (),
) -> Any:
    """Run the steps on one sample, which is left as it was."""
    had_torch = "torch" in sys.modules
    context, result = Context(seed, joined, {}, transformed, generators), dict(sample)
    for step in steps:
        result = step(result, context)
        if context.waiting:
            result = context.waiting.attempt(result, context)
    if context.waiting:
        raise context.waiting.failure(context)
    if not had_torch and "torch" in sys.modules:
        # A step imported torch, too late to seed it.
        return apply(steps, sample, seed, joined, None, generators)
    if context.rates:
        note_rates(context.rates)
    return result
