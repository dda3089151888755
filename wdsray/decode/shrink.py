"""Makes stored images smaller, and keeps their format, bit depth and channels."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image

from wdsray.decode import images, tiff
from wdsray.decode.encode_image import encode_image
from wdsray.decode.steps import Channels
from wdsray.decode.values import KINDS
from wdsray.errors import blame
from wdsray.limits import Limits

_FILTER = Image.Resampling.BILINEAR  # Antialiased, and it never leaves the range of the values.
_KEPT = ("icc_profile", "exif", "transparency")


def shrink_images(sample: dict[str, Any], side: int, quality: int) -> dict[str, Any]:
    """The sample, with no image whose shorter side is over `side`."""
    shrunk = dict(sample)
    for field, value in sample.items():
        if KINDS.get(field.lower().rpartition(".")[2]) == "image":
            try:
                if isinstance(value, Channels):
                    shrunk[field] = Channels(_shrink(one, side, quality) for one in value)
                elif isinstance(value, bytes):
                    shrunk[field] = _shrink(value, side, quality)
            except Exception as error:
                raise blame(error, "resizing", field) from None
    return shrunk


def _shrink(data: bytes, side: int, quality: int) -> bytes:
    width, height, channels = images.header(data)
    if (shorter := min(width, height)) <= side:
        return data
    size = round(width * side / shorter), round(height * side / shorter)
    if tiff.is_scientific(data):
        return encode_image("tif", _resized(images.native(data, Limits()), channels, size))
    image = images.pil(data, Limits())
    name = "JPEG" if image.format == "MPO" else str(image.format)
    if name not in ("JPEG", "AVIF"):
        pixels = images.native(data, Limits())
        frames = pixels.ndim > (3 if channels > 1 else 2)
        if frames or pixels.dtype != np.uint8:  # More than one Pillow image can hold.
            return encode_image(name.lower(), _resized(pixels, channels, size))
    options = {key: image.info[key] for key in _KEPT if key in image.info}
    if name == "WEBP" and b"VP8L" in data[:4096]:
        options |= {"lossless": True, "exact": True}
    elif name in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = quality
    small, out = image.resize(size, _FILTER), io.BytesIO()  # A palette takes the nearest pixel.
    small.save(out, name, **options)
    return out.getvalue()


def _resized(pixels: np.ndarray, channels: int, size: tuple[int, int]) -> np.ndarray:
    """Plane by plane, in float32."""
    planes = np.moveaxis(pixels, -1, 0) if channels > 1 else pixels
    flat = planes.reshape(-1, *planes.shape[-2:])
    small = np.array([Image.fromarray(p.astype(np.float32)).resize(size, _FILTER) for p in flat])
    small = small.reshape(*planes.shape[:-2], *small.shape[1:])
    small = (small if pixels.dtype.kind == "f" else np.rint(small)).astype(pixels.dtype)
    return np.ascontiguousarray(np.moveaxis(small, 0, -1) if channels > 1 else small)
