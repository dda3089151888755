"""The columns of samples that `decode` cuts down to segments of their recordings or videos."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from wdsray.columns.read_rows import Column, Rows
from wdsray.common import arrow
from wdsray.common.arrays import Ints
from wdsray.errors import WdsrayError, examples
from wdsray.index.column_parts import readings
from wdsray.media.audio_video.decode_options import Audio, Video
from wdsray.media.audio_video.segments import to_seconds
from wdsray.plan.step import PlanStep
from wdsray.reader.recipe import Recipe


class SegmentColumns:
    """Hands the reader the columns that place segments, and makes "wav.duration" the segment's.

    Args:
        recipe: The content steps of one read.
        steps: Its plan steps.
        asked: The columns that are wanted besides.
        stored_name: Resolves a column that was named through a renamed field.
    """

    def __init__(
        self,
        recipe: Recipe,
        steps: Sequence[PlanStep],
        asked: Sequence[str],
        stored_name: Callable[[str], str],
    ) -> None:
        self._recipe, self._stored_name = recipe, stored_name
        joined = max((n for n, step in enumerate(steps) if step.method == "join"), default=0)
        self._early = [name for step in steps[:joined] for name in step.reads]
        self._late = [*(name for step in steps[joined:] for name in step.reads), *asked]
        self._rows: Rows | None = None
        self._done: set[str] = set()

    def add(self, rows: Rows, fields: Collection[str]) -> None:
        """Call with the stored rows, and again whenever columns or pieces were added."""

        def exists(name: str) -> bool:
            return rows.has(stored := self._stored_name(name)) or bool(readings(stored, fields))

        known = [name for name in self._recipe.segment_columns if exists(name)]
        rows.hidden += [name for name in known if name not in {*rows.hidden, *self._recipe.joined}]
        for name in dict.fromkeys(map(self._stored_name, self._late)):
            option = self._option(name, fields)
            if not option or name in self._done or not set(option.columns) <= set(known):
                continue
            if rows is self._rows and name in map(self._stored_name, self._early):
                raise WdsrayError(
                    f"{name!r} is used before the join() that makes segments, and after it. "
                    f"After it, use the table's own {examples(option.columns)}"
                )
            times = [
                c and self._stored_name(c) for c in (option.start, option.duration, option.end)
            ]
            rows.columns.setdefault(name, _length_of_segment(rows, name, times))
            self._done.add(name)
        self._rows = rows

    def _option(self, column: str, fields: Collection[str]) -> Audio | Video | None:
        """What takes segments of the file whose length the column gives, if anything does."""
        for field, path in readings(column, fields)[:1]:
            for decoder in self._recipe.decoders if path in (("duration",), ("frames",)) else ():
                if option := decoder.option_for(field):
                    return option if option.columns and column not in option.columns else None
        return None


def _length_of_segment(rows: Rows, name: str, times: list[str | None]) -> Column:
    """`times` are the columns of the segments' start, duration and end."""
    whole, columns = rows.column(name), [rows.column(one) if one else None for one in times]

    def values(some: Ints) -> pa.Array:
        if name.endswith("frames"):
            raise WdsrayError(
                f"{name!r} counts the frames of a whole file, but decode() takes segments. Use "
                f"{name.replace('.frames', '.duration')!r}, which is each segment's"
            )
        total = _seconds(whole, some)
        start, duration, end = (_seconds(column, some) for column in columns)
        start = np.nan_to_num(start)  # A bad time is reported when its sample is decoded.
        length = np.fmin(np.fmin(duration, end - start), total - start).clip(0)
        return pa.array(length, mask=np.isnan(total))

    return replace(whole, values=values)


def _seconds(column: Column | None, rows: Ints) -> np.ndarray:
    """With NaN where there is no time."""
    if column is None:
        return np.full(len(rows), np.nan)
    values = arrow.decoded(column.values(rows))
    if arrow.is_number(values.type):
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.array([to_seconds(value) for value in arrow.to_python(values)], float)
