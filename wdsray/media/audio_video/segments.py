"""The part of a recording or a video that a sample stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from wdsray.errors import SampleError
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.values import kind_of

# The joined values of a chunk: the column that was chunked, and its bounds in that column's unit.
CHUNK_OF, CHUNK_START, CHUNK_STOP = "__chunk_of__", "__chunk_start__", "__chunk_stop__"

SLACK = 0.05  # Manifests round their times, so a segment may end this many seconds late.


class Segment(NamedTuple):
    """An interval in seconds. `seconds` or `frames` may narrow it to a chunk, from `start` on."""

    start: float = 0
    duration: float | None = None
    seconds: tuple[float, float] | None = None
    frames: tuple[int, int] | None = None

    def bounds(self, rate: int, total: int) -> tuple[int, int]:
        """The first frame and the one after the last, in a recording of `total` frames."""
        first = round(self.start * rate)
        stop = total if self.duration is None else first + round(self.duration * rate)
        if chunk := self.frames or (self.seconds and [round(s * rate) for s in self.seconds]):
            first, stop = first + chunk[0], first + chunk[1]
        if first > total or stop > total + SLACK * rate:
            raise past_the_end(first / rate, stop / rate, total / rate)
        return first, min(stop, total)


def past_the_end(start: float, stop: float, length: float) -> SampleError:
    return SampleError(
        f"the segment from {start:,.3f} to {stop:,.3f} s passes the file's end at {length:,.3f} s",
        "give `start` and `duration` in seconds, and `duration` as a length, not as an end",
    )


def unit_of(column: str, option: Audio | Video) -> str | None:
    """Whether a chunked column counts "seconds" or "frames" of such media; None if neither."""
    field, _, fact = column.split(";")[0].strip().rpartition(".")
    if column == option.duration or fact.endswith("duration"):
        return "seconds"
    own = "audio" if isinstance(option, Audio) else "video"
    return "frames" if field and fact == "frames" and kind_of(field) in (own, None) else None


def segment_of(option: Audio | Video, joined: Mapping[str, Any] | None) -> Segment | None:
    """A sample's segment, from its joined values; None if it is the whole file."""
    if not joined:
        return None
    segment = Segment(_seconds(option.start, joined) or 0, _seconds(option.duration, joined))
    unit = (column := joined.get(CHUNK_OF)) and unit_of(column, option)
    if unit == "seconds":
        return segment._replace(seconds=(float(joined[CHUNK_START]), float(joined[CHUNK_STOP])))
    if unit == "frames":
        return segment._replace(frames=(round(joined[CHUNK_START]), round(joined[CHUNK_STOP])))
    return None if segment == Segment() else segment


def _seconds(column: str | None, joined: Mapping[str, Any]) -> float | None:
    value = joined.get(column) if column else None
    if value is None or value != value:  # An empty cell.
        return None
    if not isinstance(value, Real | Decimal) or not 0 <= float(value) < math.inf:
        problem = f"the column {column!r} holds {value!r:.80}"
        raise SampleError(problem, "give a number of seconds, from 0 up")
    return float(value)
