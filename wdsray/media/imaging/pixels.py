"""Rules that hold in every image format: depth, size limits, frames and modes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError

if TYPE_CHECKING:
    from PIL.Image import Image

# Some formats can pack a blank image of any size into a few bytes, so size alone shows no damage.
_LARGE, PIXELS_PER_BYTE = 1 << 25, 1 << 16
_DEFAULT_PIXELS = Limits().pixels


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


def check_depth(values: np.ndarray, bits: int | None = None) -> None:
    """Refuse (H, W) or (H, W, C) if `to_eight_bits` would leave only a few levels of them.

    That is so for 12 bits that are stored in 16, and for distances in millimetres.
    """
    bits = bits or 8 * values.itemsize
    if values.dtype.kind == "f" and 0 <= values.min() < (high := values.max()) <= 1 / 16:
        raise _too_deep(values.min(), high, 1)
    if values.dtype.kind != "u" or not 8 < bits <= 16:
        return
    values = np.atleast_3d(values)
    full, is_grey = 2**bits - 1, values.shape[2] < 3
    values = values[..., :1] if is_grey else values[..., :3]
    if is_grey:  # Hot pixels and marks for "no value" do not count.
        some = values[:: 1 + len(values) // 256].ravel()
        ordered = np.sort(some[some != full]) if (some != full).any() else some
        low, high = ordered[len(ordered) // 1000], ordered[-1 - len(ordered) // 1000]
    else:
        low, high = values.min(), values.max()
    if high <= full // 4 or (is_grey and full // 256 < high - low <= full // 16):
        step = 1 << (bits - 8)
        # Eight bits that were widened lose nothing.
        if (values % step).any() and (values % step != values // step >> (16 - bits)).any():
            raise _too_deep(low, high, full)


def _too_deep(low: float, high: float, full: int) -> SampleError:
    return SampleError(
        f"the image's values lie between about {low:g} and {high:g} of {full:,}, so 8 bits would "
        "keep few of them apart",
        "use decode(image='native') or a transform with depth='keep', or its nearest() for a mask. "
        "To cut it to 8 bits all the same, give the transform depth=8",
    )


def check_size(
    pixels: int, nbytes: int, file_bytes: int, limits: Limits, per_byte: int = PIXELS_PER_BYTE
) -> None:
    """Refuse an image that is over a limit, or large with over `per_byte` pixels in a byte."""
    limits.check("pixels", pixels, "the image's pixel count")
    limits.check("unpacked_bytes", nbytes, "the image's size in bytes")
    is_huge = max(pixels, nbytes // 4) > max(_LARGE, file_bytes * per_byte)
    if is_huge and limits.pixels <= _DEFAULT_PIXELS:
        raise SampleError(
            f"a file of {file_bytes:,} bytes declares {pixels:,} pixels",
            "replace the file. If it is sound and nearly blank, pass "
            f"read(..., limits=wdsray.Limits(pixels=...)) with more than {_DEFAULT_PIXELS:,}",
        )


def is_animated(image: Image) -> bool:
    """Whether it has several frames. The previews in a camera's JPEG do not count."""
    return getattr(image, "n_frames", 1) > 1 and image.format != "MPO"


def native_mode(image: Image) -> str:
    """The Pillow mode in which `images.native` gives its pixels."""
    if image.mode in ("P", "PA") or image.format == "GIF":
        return "RGBA" if image.has_transparency_data else "RGB"
    return {"1": "L", "YCbCr": "RGB"}.get(image.mode, image.mode)
