"""Warns when a transform destroys labels or depth."""

from __future__ import annotations

import re

import numpy as np

from wdsray.media import images
from wdsray.media.crops import Transform
from wdsray.media.notices import notice

_MASK_NAME = re.compile(r"mask|label|trimap|annot|instance|semantic|(?<![a-z])seg", re.IGNORECASE)
_MOST_LABELS = 32
_GRID = 48  # A side of the grid of pixels that is looked at first.


def check_depth(field: str, data: bytes) -> None:
    """For an image that a transform has cut to 8 bits."""
    if images.is_deep(data):
        notice(
            f"The transform cuts {field!r} to 8 bits, which loses its finer values. To keep them, "
            "give it depth='keep', or use its nearest() for a mask"
        )


def check_labels(field: str, pixels: np.ndarray, out: np.ndarray, view: Transform) -> None:
    """Warn if (..., H, W, channels) look like a mask, and `out` has values that they lack."""
    if view.interpolation == "nearest":
        return
    if not _MASK_NAME.search(field):
        down, across = (-(-side // _GRID) for side in pixels.shape[-3:-1])
        grid = pixels[..., ::down, ::across, :]
        if len(_values(grid)) > _MOST_LABELS or not _is_flat(pixels):
            return
    if not np.isin(_values(out), _values(pixels)).all():
        notice(
            f"{field!r} looks like a mask, and the transform blends its labels into new values. "
            f"To keep them, decode it with nearest(), as in image={{{field!r}: crop.nearest()}}"
        )


def _values(pixels: np.ndarray) -> np.ndarray:
    """The distinct values of the first channel: those of a colour-coded mask are few as well."""
    values = pixels[..., 0].ravel()
    return np.flatnonzero(np.bincount(values)) if values.dtype == np.uint8 else np.unique(values)


def _is_flat(pixels: np.ndarray) -> bool:
    """Whether most pixels equal their neighbours, as those of a dim or dithered picture do not."""
    plane = pixels[..., 0]
    return bool(np.count_nonzero(plane[..., 1:] != plane[..., :-1]) <= 0.25 * plane.size)
