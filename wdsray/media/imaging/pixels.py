"""Rules that hold in every image format: depth, size limits, frames and modes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError

if TYPE_CHECKING:
    from PIL.Image import Image


def to_eight_bits(values: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Scale floats from 0 to 1, or unsigned values of `bits` bits (by default, their dtype's)."""
    bits = bits or 8 * values.itemsize
    if values.dtype.kind == "u" and bits <= 16:
        scaled = values >> (bits - 8) if bits >= 8 else np.rint(values * (255 / (2**bits - 1)))
        return scaled.astype(np.uint8, copy=False)
    if values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1:
        return np.rint(values * 255).astype(np.uint8)
    beyond = " beyond 0 and 1" if values.dtype.kind == "f" else ""
    raise SampleError(
        f"an image of {values.dtype} values{beyond} has no one right 8-bit form",
        "use decode(image='native') or a transform with depth='keep', and scale it in map()",
    )


def check_size(width: int, height: int, channels: int, limits: Limits) -> None:
    """Refuse an 8-bit image that is over either limit."""
    limits.check("pixels", width * height, "the image's pixel count")
    limits.check("unpacked_bytes", width * height * channels, "the image's size in bytes")


def is_animated(image: Image) -> bool:
    """Whether it has several frames. The previews in a camera's JPEG do not count."""
    return getattr(image, "n_frames", 1) > 1 and image.format != "MPO"


def native_mode(image: Image) -> str:
    """The Pillow mode in which `images.native` gives its pixels."""
    if image.mode in ("P", "PA") or image.format == "GIF":
        return "RGBA" if image.has_transparency_data else "RGB"
    return {"1": "L", "YCbCr": "RGB"}.get(image.mode, image.mode)
