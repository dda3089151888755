"""The one way in which other depths become 8 bits."""

from __future__ import annotations

import numpy as np

from wdsray.errors import SampleError


def to_eight_bits(values: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Values of `bits` bits, by default all of their dtype's; or floats from 0 to 1."""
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
