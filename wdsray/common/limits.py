"""Ceilings on what a shard may make us allocate."""

from __future__ import annotations

from dataclasses import dataclass, fields

from wdsray.errors import SampleError


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Sizes above which input is refused before memory is spent on it. Pass to `read`.

    Attributes:
        member_bytes: One file in a shard.
        header_bytes: One pax header or GNU long name.
        pixels: Width x height x frames of one image, or of the frames taken from a video.
        unpacked_bytes: One field once it is decompressed or decoded.
        json_depth: Nesting of JSON and MessagePack values.
    """

    member_bytes: int = 64 << 30
    header_bytes: int = 16 << 20
    pixels: int = 1 << 30
    unpacked_bytes: int = 16 << 30
    json_depth: int = 200

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"Limits({field.name}={value!r}): give a whole number above 0")

    def check(self, name: str, amount: int, what: str) -> None:
        """Refuse `what` if `amount` is over the limit called `name`."""
        limit = getattr(self, name)
        if amount > limit:
            raise SampleError(
                f"{what} is {amount:,}, over the limit of {limit:,}",
                f"if that is expected, pass read(..., limits=wdsray.Limits({name}=...))",
            )
