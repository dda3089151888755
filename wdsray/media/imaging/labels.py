"""Tells masks from pictures, so that resizing does not blend their labels into new ones."""

from __future__ import annotations

import re

import numpy as np

_NAME = re.compile(
    r"mask(?!ed)|label(?!l?ed)|trimap|annot(?!ated)|instance|semantic|panoptic"
    r"|(?<![a-z])(seg(?!ment(?!ation))|gt(?![a-z])|gtfine|gtcoarse|lbl)",
    re.IGNORECASE,
)
_FEW = 32
_GRID = 48  # Values are first counted in a grid of this many pixels a side.
_DARK, _VOID = 64, 255


def has_mask_name(field: str) -> bool:
    return bool(_NAME.search(field))


def is_named_mask(field: str, pixels: np.ndarray) -> bool:
    """Whether the name says so, and (..., H, W, channels) are no photograph, as of a wine label."""
    if not has_mask_name(field):
        return False
    grid = _grid(pixels)
    is_few = len(np.unique(grid[..., 0])) <= _FEW
    return is_few or (pixels.dtype.kind != "f" and (_is_grey(grid) or _is_flat(pixels)))


def look_like_labels(pixels: np.ndarray, *, beside_image: bool) -> bool:
    """Whether (..., H, W, channels) are probably a mask, whatever they are called.

    Clip art has flat areas and hard edges too. So these count only beside another image of the
    same size, or if their values are typical: deep integers, nearly black, or a known palette.
    """
    grid = _grid(pixels)
    is_voc = pixels.dtype == np.uint8 and not (grid % 32).any()  # PASCAL VOC's palette.
    if not (beside_image or is_voc or _is_grey(grid)):
        return False
    is_ids = pixels.dtype.kind in "bi" and pixels.itemsize != 2 and len(np.unique(grid)) <= _FEW
    if not (is_ids or (_is_flat(pixels) and _has_hard_edges(pixels[..., 0]))):
        return False
    if beside_image or pixels.dtype != np.uint8:
        return beside_image or pixels.dtype.kind != "f"
    if pixels.min() > 0:
        return False
    return 0 < pixels[pixels != _VOID].max() < _DARK or (is_voc and not (pixels % 32).any())


def _grid(pixels: np.ndarray) -> np.ndarray:
    down, across = (-(-side // _GRID) for side in pixels.shape[-3:-1])
    return pixels[..., ::down, ::across, :]


def _is_grey(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[..., :1]).all())


def _is_flat(pixels: np.ndarray) -> bool:
    """Whether most pixels equal their neighbours. In a dim or dithered picture they do not."""
    rows = pixels[..., :: -(-pixels.shape[-3] // _GRID), :, 0]
    return bool(np.count_nonzero(rows[..., 1:] != rows[..., :-1]) <= 0.25 * rows.size)


def _has_hard_edges(plane: np.ndarray) -> bool:
    """Whether a change along a row is seldom followed by another, as it is in a smoothed edge."""
    changes = plane[..., 1:] != plane[..., :-1]
    return bool(np.count_nonzero(changes[..., 1:] & changes[..., :-1]) < 0.3 * changes.sum())
