"""Fields that a pattern such as "*.jpg" gathers into one list."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from wdsray.common.field_names import PLACE, FieldName, item_name, natural_order


class FileList(list[Any]):
    """A list that is still to be decoded. `fields` are the names that its items were stored as."""

    fields: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # Outside the reader it is a plain list.


def matching(pattern: FieldName, fields: Mapping[Any, Any], companions: Iterable[str]) -> list[str]:
    """In natural order, and without the fields that only come with another, such as its rate."""
    names = [name for name in fields if name not in PLACE and pattern.matches(name)]
    along = {name + suffix for name in names for suffix in companions}
    found = (name for name in names if name not in along and fields[name] is not None)
    return sorted(found, key=natural_order)


def spread(sample: Mapping[Any, Any], stored_as: dict[Any, str]) -> dict[Any, Any]:
    """The sample with a field for each item of its lists, which is noted in `stored_as`."""
    fields = {}
    for name, value in sample.items():
        if type(value) is not FileList:
            fields[name] = value
            continue
        # A map may have changed the list. Then its files are taken to be of the first one's type.
        stored = value.fields if len(value.fields) == len(value) else value.fields[:1] * len(value)
        for number, item in enumerate(value):
            fields[item_name(name, number)] = item
            if stored:
                stored_as[item_name(name, number)] = stored[number]
    return fields


def regathered(
    sample: Mapping[Any, Any], decoded: dict[Any, Any], companions: Iterable[str]
) -> dict[Any, Any]:
    """Undoes `spread` once the fields are decoded. Their companions become lists too."""
    fields = {}
    for name, value in sample.items():
        if type(value) is not FileList:
            fields[name] = decoded.pop(name)
            continue
        items = [item_name(name, number) for number in range(len(value))]
        fields[name] = [decoded.pop(item) for item in items]
        for suffix in companions:
            if any(item + suffix in decoded for item in items):
                fields[f"{name}{suffix}"] = [decoded.pop(item + suffix, None) for item in items]
    return fields | decoded
