"""What the content steps share: the state beside a sample, and the kinds of stored value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wdsray.errors import WdsrayError
from wdsray.media.audio_video.lazy_bytes import LazyBytes


class Channels(list[bytes]):
    """The files of a field that has one for each channel, in order."""


UNDECODED = (type(None), bytes, Channels, LazyBytes)


@dataclass(slots=True)
class Context:
    """What travels beside a sample through the steps.

    Attributes:
        seed: 64 bits that depend on the sample's place in the plan.
        joined: Its values from joined tables.
        stored_as: For a renamed field, the name whose extension gives its type.
        transformed: What the first `decode` will make of some fields, where that is known.
        generators: Those that the user's functions hold.
        seeded: Whether they and the global generators have been seeded for it.
        companions: The suffixes of the fields that `decode` has added, such as ".box".
        has_lists: Whether a step has gathered files that are still to be decoded.
        waiting: A cut that is made as soon as a step gives something to cut.
        rates: Those of its recordings, by stored field, for as long as they are known.
    """

    seed: int
    joined: Mapping[str, Any]
    stored_as: dict[Any, str]
    transformed: dict[Any, Any] | None = None
    generators: Sequence[Any] = ()
    seeded: bool = False
    companions: tuple[str, ...] = ()
    has_lists: bool = False
    waiting: Any = None
    rates: dict[str, int] | None = None


def fields_of(sample: Any, step: str) -> Mapping[Any, Any]:
    if type(sample) is not dict and not isinstance(sample, Mapping):
        raise WdsrayError(
            f"{step}() needs a dict, but the map() before it returned a {type(sample).__name__}"
        )
    return sample
