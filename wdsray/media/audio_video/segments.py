"""The part of a recording or a video that a sample stands for."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from wdsray.errors import SampleError
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.values import kind_of

# The joined values of a chunk: the column that was chunked, and its bounds in that column's unit.
CHUNK_OF, CHUNK_START, CHUNK_STOP = "__chunk_of__", "__chunk_start__", "__chunk_stop__"

# How far a segment may pass the end of its file.
_SLACK = 0.05  # Seconds. Manifests round their times.
_PADDING = 3 * 1152  # Frames. Some tools count what a lossy encoder adds at both ends.
TRACK_SLACK = 0.25  # Seconds. A video and its sound seldom end together.

_LONGEST = 1e12  # Seconds. Frames at any rate can be counted up to here.
_EMPTY = ("", "na", "nan", "null", "none")  # How programs write an empty cell.
_CLOCK = re.compile(r"(?:(\d+) days?,? )?(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d*)?)")


class Segment(NamedTuple):
    """An interval in seconds. `seconds` or `frames` may narrow it to a chunk, from `start` on."""

    start: float = 0
    duration: float | None = None
    end: float | None = None
    seconds: tuple[float, float] | None = None
    frames: tuple[int, int] | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """Where it begins and ends, leaving `frames` aside. The end may be infinity."""
        if self.seconds:
            return self.start + self.seconds[0], self.start + self.seconds[1]
        if self.duration is not None:
            return self.start, self.start + self.duration
        return self.start, math.inf if self.end is None else self.end

    def wanted(self, rate: int) -> tuple[int, int | None]:
        """A recording's first frame, and the one after the last unless that is its end."""
        first = round(self.start * rate)
        if chunk := self.frames or (self.seconds and [round(s * rate) for s in self.seconds]):
            return first + chunk[0], first + chunk[1]
        if self.duration is not None:
            return first, first + round(self.duration * rate)
        return first, None if self.end is None else round(self.end * rate)

    def bounds(self, rate: int, total: int, lossy: bool = False) -> tuple[int, int]:
        """The same, within a recording of `total` frames."""
        first, stop = self.wanted(rate)
        stop = total if stop is None else stop
        slack = (TRACK_SLACK if self.seconds else _SLACK) * rate + lossy * _PADDING
        if stop > total + slack or (first > total and not self.seconds):
            raise past_the_end(first / rate, stop / rate, total / rate)
        return min(first, total), min(stop, total)


def past_the_end(start: float, stop: float, length: float) -> SampleError:
    return SampleError(
        f"the segment from {start:,.3f} to {stop:,.3f} s passes the file's end at {length:,.3f} s",
        "give times in seconds, and name a column of ends with `end=`, not with `duration=`",
    )


def unit_of(column: str, option: Audio | Video) -> str | None:
    """Whether a chunked column counts "seconds" or "frames" of media; None if neither."""
    field, _, fact = column.split(";")[0].strip().rpartition(".")
    if column == option.duration or fact.endswith("duration"):
        return "seconds"
    is_media = field and kind_of(field) in ("audio", "video", None)
    return "frames" if is_media and fact == "frames" else None


def counted_fields(column: str) -> list[str]:
    """The recordings and videos whose frames a column counts: ["mp4"] for "mp4.frames"."""
    names = (name.strip().lower().rpartition(".") for name in column.split(";"))
    media = ("audio", "video")
    return [field for field, _, fact in names if fact == "frames" and kind_of(field) in media]


def cell_column(column: str) -> str:
    """The hidden column that has the text of a table's cell where `column` has no value.

    That is "" for an empty cell, or such as "#REF!". It is None if the sample has no row.
    """
    return f"__cell_{column}__"


def in_seconds(joined: Mapping[str, Any], seconds: tuple[float, float]) -> dict[str, Any]:
    """The joined values, with the chunk at these seconds from the segment's start."""
    return {**joined, CHUNK_OF: "duration", CHUNK_START: seconds[0], CHUNK_STOP: seconds[1]}


def segment_of(option: Audio | Video, joined: Mapping[str, Any] | None) -> Segment:
    """A sample's segment, from its joined values. Without any, it is the whole file."""
    if not joined:
        return Segment()
    start, duration, end = (_time(c, joined) for c in (option.start, option.duration, option.end))
    # A sample that has no row in the table is its whole file.
    has_row = option.start in joined and joined.get(cell_column(str(option.start)), "") is not None
    if start is None and has_row:
        problem = f"the column {option.start!r} gives this segment no start"
        raise SampleError(problem, "fill it in; a segment from the file's beginning starts at 0")
    segment = Segment(start or 0, duration, end)
    if end is not None and end < segment.start:
        problem = f"the segment ends at {end:,.3f} s, before its start at {segment.start:,.3f} s"
        raise SampleError(problem, "name a column of lengths with `duration=`, not with `end=`")
    unit = (column := joined.get(CHUNK_OF)) and unit_of(column, option)
    if unit == "seconds":
        return segment._replace(seconds=(float(joined[CHUNK_START]), float(joined[CHUNK_STOP])))
    if unit == "frames":
        return segment._replace(frames=(round(joined[CHUNK_START]), round(joined[CHUNK_STOP])))
    return segment


def to_seconds(value: Any) -> float:
    """A number, a timedelta, a time of day or text such as "00:01:02.5". NaN for anything else."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, datetime.time):
        value = value.isoformat()
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        days, hours, minutes, seconds = (part.replace(",", ".") for part in clock.groups("0"))
        return float(((int(days) * 24 + int(hours)) * 60 + int(minutes)) * 60 + Decimal(seconds))
    try:
        return float(value) if isinstance(value, Real | Decimal | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _time(column: str | None, joined: Mapping[str, Any]) -> float | None:
    if not column:
        return None
    if (value := joined.get(column)) is None:
        value = joined.get(cell_column(column))
    if value is None or value != value or (isinstance(value, str) and value.lower() in _EMPTY):
        return None
    if not 0 <= (seconds := to_seconds(value)) < _LONGEST:
        problem = f"the column {column!r} holds {value!r:.80}"
        raise SampleError(problem, "give a number of seconds from 0 up, or a time as 00:01:02.5")
    return seconds
