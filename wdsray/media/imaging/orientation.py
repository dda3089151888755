"""Orientation: how a file's stored pixels are turned to give what a viewer shows.

An orientation is EXIF's number, from 1 to 8. Broken metadata counts as 1, which turns nothing.
"""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import numpy as np

from wdsray.media.imaging import containers

if TYPE_CHECKING:
    from PIL.Image import Image

TAG = 274
_SHORT, _LONG = 3, 4
# The stored rows and columns are reversed first. From 5 on, the two axes then change places.
_REVERSES_ROWS, _REVERSES_COLUMNS = (3, 4, 6, 7), (2, 3, 7, 8)
_PILLOW = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}

Box = tuple[float, float, float, float]  # Left, top, right and bottom.


def of_exif(exif: bytes) -> int:
    """The orientation in a block of EXIF."""
    found, _ = _find(exif)
    return found


def of_file(data: bytes) -> int:
    """The orientation of a JPEG, PNG or WebP; 1 for any other file."""
    return of_exif(containers.exif(data))


def size(width: int, height: int, orientation: int) -> tuple[int, int]:
    """The upright size for a stored one, or the stored size for an upright one."""
    return (height, width) if orientation > 4 else (width, height)


def turn(pixels: np.ndarray, orientation: int, rows: int = 0, columns: int = 1) -> np.ndarray:
    """An upright view of stored pixels, whose rows and columns lie along the given axes."""
    if orientation in _REVERSES_ROWS:
        pixels = np.flip(pixels, rows)
    if orientation in _REVERSES_COLUMNS:
        pixels = np.flip(pixels, columns)
    return pixels.swapaxes(rows, columns) if orientation > 4 else pixels


def copy_turned(pixels: np.ndarray, orientation: int, out: np.ndarray) -> None:
    """Put (H, W, channels) upright into `out`. NumPy is faster by channel than by pixel."""
    for channel in range(pixels.shape[2]):
        out[..., channel] = turn(pixels[..., channel], orientation)


def turn_image(image: Image, orientation: int) -> Image:
    """The upright image. Its EXIF says so, and nobody will turn it a second time."""
    from PIL.Image import Transpose

    if orientation not in _PILLOW:
        return image
    turned = image.transpose(Transpose[_PILLOW[orientation]])
    turned.format = image.format
    if exif := image.info.get("exif"):
        _, turned.info["exif"] = _find(exif, reset=True)
    return turned


def stored_box(box: Box, width: int, height: int, orientation: int) -> Box:
    """Where a box in the upright image lies in the stored one, which is `width` x `height`."""
    left, top, right, bottom = box
    if orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    if orientation in _REVERSES_ROWS:
        top, bottom = height - bottom, height - top
    if orientation in _REVERSES_COLUMNS:
        left, right = width - right, width - left
    return left, top, right, bottom


def _find(exif: bytes, reset: bool = False) -> tuple[int, bytes]:
    """The orientation, and the block. With `reset`, the block that is returned says 1."""
    start = 0
    while exif.startswith(containers.EXIF, start):
        start += len(containers.EXIF)
    if not (order := {b"II": "<", b"MM": ">"}.get(exif[start : start + 2])):
        return 1, exif
    try:
        first = start + struct.unpack_from(order + "I", exif, start + 4)[0] + 2
        (count,) = struct.unpack_from(order + "H", exif, first - 2)
        for at in range(first, first + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == TAG and kind in (_SHORT, _LONG):
                number = struct.Struct(order + ("H" if kind == _SHORT else "I"))
                (found,) = number.unpack_from(exif, at + 8)
                if reset:
                    exif = exif[: at + 8] + number.pack(1) + exif[at + 8 + number.size :]
                return found if found in _PILLOW else 1, exif
    except struct.error:
        pass
    return 1, exif
