"""A sample as the files that store it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from wdsray.decode.encode import encode
from wdsray.decode.fields import PLACE
from wdsray.decode.steps import Channels
from wdsray.decode.values import KINDS
from wdsray.errors import DataError

_BYTES = bytes | bytearray | memoryview


def files(
    key: str,
    sample: Mapping[Any, Any],
    stored_as: Mapping[Any, str],
    columns: Collection[str] = (),
    verbatim: bool = False,
) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key, field and payload.

    Args:
        stored_as: The former names of renamed fields.
        columns: Fields that came from a table, where "id" or "class" is a name and not a type.
        verbatim: Whether all bytes are as they were stored, and so need no compressing.
    """
    for name, value in sample.items():
        field = str(name)
        is_rate = field.endswith(".rate") and not isinstance(value, _BYTES)
        if value is None or name in PLACE or (is_rate and field.removesuffix(".rate") in sample):
            continue
        rate = sample.get(f"{field}.rate")
        if not _has_type(field) or (name in columns and field.lower() not in ("cls", "txt")):
            field += _extension(value, stored_as.get(name, ""), rate)
        if isinstance(value, Channels):
            yield from ((f"{key}_c{n}", field, data) for n, data in enumerate(value))
        elif verbatim and type(value) is bytes:
            yield key, field, value
        else:
            try:
                yield key, field, encode(field, value, rate=rate)
            except DataError as error:
                raise error.at(field=str(name)) from None


def _has_type(field: str) -> bool:
    extension = field.lower().rpartition(".")[2]
    return extension in KINDS or extension == "gz"


def _extension(value: Any, was: str, rate: Any) -> str:
    """One under which the value reads back."""
    if isinstance(value, _BYTES | Channels):
        return f".{was}" if _has_type(was) else ""
    if isinstance(value, str):
        return ".txt"
    if rate is not None:
        return ".wav"
    if type(value).__module__.startswith("PIL."):
        return ".png"
    return ".npy" if getattr(value, "ndim", 0) else ".json"
