"""Finds a field by a user's name for it: as typed or in lower case, and among `;` alternatives."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from wdsray.common.caching import cached_property
from wdsray.errors import SampleError, examples

PLACE = ("__key__", "__url__", "__source__")  # The fields that say where a sample comes from.
_IF_SOME_LACK_IT = (
    "name alternatives as 'jpg;png', or use select(), which gives None where one is absent"
)


@dataclass(frozen=True)
class FieldName:
    """A field as the user named it, such as "jpg;png", or a pattern such as "*.jpg"."""

    text: str

    @cached_property
    def spellings(self) -> tuple[str, ...]:
        names = [name.strip() for name in self.text.split(";")]
        return tuple(dict.fromkeys(form for name in names for form in (name, name.lower())))

    @property
    def is_pattern(self) -> bool:
        return "*" in self.text

    def matches(self, field: Any) -> bool:
        """A pattern is matched as against a file's name, so "*.jpg" covers "jpg" too."""
        if not self.is_pattern or not isinstance(field, str):
            return field in self.spellings
        return any(
            fnmatchcase(form, one) for one in self.spellings for form in (field, f".{field}")
        )

    def column(self, fact: str) -> str:
        """The column of a fact, such as the width, of whichever alternative a sample has."""
        return ";".join(f"{name.strip()}.{fact}" for name in self.text.split(";"))

    def find(self, fields: Mapping[str, Any]) -> str | None:
        """The first spelling that has a value, or else the first whose value is None."""
        found = None
        for name in self.spellings:
            if name in fields:
                if fields[name] is not None:
                    return name
                found = found or name
        return found

    def require(self, fields: Mapping[str, Any]) -> str:
        if (name := self.find(fields)) is None:
            raise self.absent(fields)
        return name

    def absent(self, fields: Collection[str], fix: str = _IF_SOME_LACK_IT) -> SampleError:
        problem = f"no such field; there are {examples(own_fields(fields), 12)}"
        return SampleError(problem, dotted(self.spellings, fields) or fix, field=self.text)


def counted(column: str) -> FieldName | None:
    """The pattern whose fields a column such as "*.jpg.count" counts."""
    if "*" not in column or not column.endswith(".count"):
        return None
    return FieldName(";".join(name.strip().removesuffix(".count") for name in column.split(";")))


def item_name(name: Any, number: int) -> str:
    """What an item of a list is called while it is decoded."""
    return f"{name}[{number}]"


def list_name(name: Any) -> Any:
    """The list of an `item_name`, or any other name as it is."""
    return re.sub(r"\[\d+\]$", "", name) if isinstance(name, str) else name


def natural_order(label: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts `w2` before `w10`."""
    pieces = re.split(r"([0-9]+)", label)
    pieces[1::2] = [digits.lstrip("0") for digits in pieces[1::2]]
    return [(len(piece) if at % 2 else 0, piece) for at, piece in enumerate(pieces)], label


def own_fields(fields: Iterable[str]) -> list[str]:
    return [field for field in fields if field not in PLACE]


def dotted(names: Collection[str], fields: Iterable[str]) -> str | None:
    """The advice to end keys at the last dot, if that would turn a field into one of `names`."""
    ends = tuple(f".{name}" for name in names)
    field = next((field for field in fields if str(field).endswith(ends)), None)
    return field and (
        f"a key ends at the first dot of a file's name, which left the field {field!r}. "
        "If the dots belong to the key, pass read(..., key='last_dot')"
    )


def suggestion(name: str, names: Iterable[str]) -> str | None:
    """The fix, if `name` looks like a misspelling of one of `names`."""
    folded = {other.casefold(): other for other in names if other != name}
    close = get_close_matches(name.casefold(), folded, 1, 0.8)
    return f"did you mean {folded[close[0]]!r}?" if close else None
