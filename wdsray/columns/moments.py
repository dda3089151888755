"""`stats`: each sample's moments as a computed column, and those pooled by group.

Means and variances are pooled, and never sums of squares, which would lose a small spread around a
large mean.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from wdsray.columns.computed import Computed
from wdsray.columns.indexed import IndexedSource
from wdsray.columns.lookup import IndexedMetadata
from wdsray.common import arrow
from wdsray.common.arrays import Floats, Ints
from wdsray.common.field_names import FieldName
from wdsray.errors import WdsrayError, examples
from wdsray.plan.groups import group_codes, members
from wdsray.reader.steps import Select

if TYPE_CHECKING:
    import pandas as pd

# Moments are an array with a row for each of these, and a column for each channel.
_MOMENTS = ("count", "mean", "variance", "min", "max")

_MOST_CHANNELS = 64  # An axis that is longer is probably a side of the image.
_BLOCK_VALUES = 1 << 17  # Of one array, made float64 at a time.
_BLOCK_SAMPLES = 1 << 14  # Whose moments are Python objects at a time.


def stats_frame(
    metadata: IndexedMetadata, ids: Ints, field: str, by: Sequence[str], axis: int | None
) -> pd.DataFrame:
    """A row for each group that has the field. `ids` rise."""
    import pandas as pd

    name = FieldName(field)

    def moments_of(source: IndexedSource, rows: Ints) -> pa.Array:
        steps = (*source.leaf.recipe.steps, Select((name,)))  # Other fields are then not fetched.
        column = Computed.of(f"stats of {field}", _Moments(name.spellings[0], axis), steps, ())
        return column.compute(source, rows - source.rows.first)[0]

    moments = metadata.gather(ids, moments_of)
    if moments.null_count == len(ids):
        known = dict.fromkeys(name for leaf in metadata.leaves for name in leaf.names)
        raise WdsrayError(
            f"stats(): none of the {len(ids):,} samples has a value for {field!r}; their stored "
            f"fields are {examples(known, 20)}"
        )
    ids, moments = ids[moments.is_valid().to_numpy(zero_copy_only=False)], moments.drop_null()
    codes = group_codes(metadata, by, ids, "keep") if by else np.zeros_like(ids)
    places, starts, sizes = members(codes)
    groups = [places[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    pooled = [_of_group(metadata, ids[group], moments.take(group)) for group in groups]
    firsts = ids[places[starts]]
    return pd.DataFrame(
        {
            **{column: arrow.to_series(metadata.values(column, firsts)) for column in by},
            "count": [count.astype(np.int64) for count, *_ in pooled],
            "mean": [mean for _, mean, *_ in pooled],
            "std": [np.sqrt(variance) for _, _, variance, *_ in pooled],
            "min": [least for *_, least, _ in pooled],
            "max": [most for *_, most in pooled],
        }
    )


def _of_group(metadata: IndexedMetadata, ids: Ints, moments: pa.Array) -> Floats:
    channels, parts = len(arrow.to_python(moments[:1])[0]["count"]), []
    for start in range(0, len(ids), _BLOCK_SAMPLES):
        samples = arrow.to_python(moments[start : start + _BLOCK_SAMPLES])
        for place, sample in enumerate(samples, start):
            if len(sample["count"]) != channels:
                first, other = metadata.values("__key__", ids[[0, place]]).to_pylist()
                raise WdsrayError(
                    f"stats(): {first!r} has {channels} channels, and {other!r} of the same group "
                    f"has {len(sample['count'])}.\nFix: decode all alike, as with image='rgb', or "
                    "keep them apart with by="
                )
        parts.append(_pooled([[sample[name] for name in _MOMENTS] for sample in samples]))
    return _pooled(parts)


def _pooled(parts: Any) -> Floats:
    """The moments of all parts together. A channel without values has a count of 0, and NaN."""
    counts, means, variances, least, most = np.array(parts, float).swapaxes(0, 1)
    count, filled = counts.sum(axis=0), counts > 0
    with np.errstate(invalid="ignore"):
        mean = (counts * means).sum(axis=0, where=filled) / count
        variance = (counts * (variances + (means - mean) ** 2)).sum(axis=0, where=filled) / count
    return np.array([count, mean, variance, np.fmin.reduce(least), np.fmax.reduce(most)])


@dataclass(frozen=True)
class _Moments:
    """Measures a field of one sample. The arrays of a list, such as views, count together."""

    field: str
    axis: int | None

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any] | None:
        value = sample[self.field]
        is_many = isinstance(value, list) and not any(isinstance(v, int | float) for v in value)
        given = [one for one in (value if is_many else [value]) if one is not None]
        arrays = [array for array in map(self._by_channel, given) if array.size]
        if len({len(array) for array in arrays}) > 1:
            raise WdsrayError(
                f"stats(): the images in {self.field!r} of {sample.get('__key__')!r} differ in "
                "their channels.\nFix: decode all alike, as with image='rgb'"
            )
        parts = [_of_block(block) for array in arrays for block in _blocks(array)]
        return dict(zip(_MOMENTS, _pooled(parts), strict=True)) if parts else None

    def _by_channel(self, value: Any) -> np.ndarray:
        """The values, with a row for each channel."""
        is_tensor = hasattr(value, "detach")
        if is_tensor and value.is_floating_point() and value.itemsize < 4:
            value = value.float()  # NumPy lacks bfloat16.
        array = np.asarray(value.detach() if is_tensor else value)
        if array.dtype.kind not in "biuf":
            raise WdsrayError(
                f"stats() needs numbers, but {self.field!r} holds {value!r:.40}.\n"
                "Fix: put decode() before it"
            )
        if (axis := self.axis) is None:
            if array.ndim < 3:
                return array.reshape(1, -1)
            count = array.shape[axis := -3 if is_tensor else -1]
            # The pages of a TIFF come first, and are then far fewer than its columns.
            if count > _MOST_CHANNELS or (array.ndim == 3 and count > max(2 * array.shape[0], 4)):
                raise WdsrayError(
                    f"stats(): {self.field!r} has the shape {array.shape}, so axis {axis} seems "
                    "not to hold its channels.\nFix: name the axis that does, with axis="
                )
        elif not -array.ndim <= axis < array.ndim:
            raise WdsrayError(f"stats(axis={axis}): {self.field!r} has the shape {array.shape}")
        channels = array.shape[axis]
        return np.moveaxis(array, axis, 0).reshape(channels, array.size // max(channels, 1))


def _blocks(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, min(array.size // _BLOCK_VALUES + 1, array.shape[1]), axis=1)


def _of_block(block: np.ndarray) -> list[Any]:
    """NaN and infinite values are left out."""
    values = block.astype(np.float64, order="C")
    count = np.full(len(values), values.shape[1])
    finite: Any = True
    if block.dtype.kind == "f" and not np.isfinite(values).all():
        finite = np.isfinite(values)
        count, values[~finite] = finite.sum(axis=1), np.nan
    least, most = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    with np.errstate(invalid="ignore"):
        mean = values.sum(axis=1, where=finite) / count
        values -= mean[:, None]
        variance = np.square(values, out=values).sum(axis=1, where=finite) / count
    return [count, mean, variance, least, most]
