"""Makes stored images smaller, and keeps their format, bit depth and channels."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image

from wdsray.common.limits import Limits
from wdsray.errors import wrap_error
from wdsray.media.encoder import encode
from wdsray.media.imaging import images, tiff
from wdsray.media.imaging.image_encoding import encode_image
from wdsray.media.imaging.pixels import is_animated
from wdsray.media.values import gunzip, kind_of
from wdsray.reader.steps import Channels

_FILTER = Image.Resampling.BILINEAR  # Antialiased, and it never leaves the range of the values.
_KEPT = ("icc_profile", "exif", "transparency")


def shrink_images(
    sample: dict[str, Any], side: int, quality: int, limits: Limits
) -> dict[str, Any]:
    """The sample, with no image whose shorter side is over `side`."""

    def shrink(field: str, stored: bytes) -> bytes:
        data = gunzip(stored, limits) if field.lower().endswith(".gz") else stored
        small = _shrink(data, side, quality, limits)
        return stored if small is data else encode(field, small)

    shrunk = dict(sample)
    for field, value in sample.items():
        if kind_of(field) == "image":
            try:
                if isinstance(value, Channels):
                    shrunk[field] = Channels(shrink(field, one) for one in value)
                elif isinstance(value, bytes):
                    shrunk[field] = shrink(field, value)
            except Exception as error:
                raise wrap_error(error, "resizing", field) from None
    return shrunk


def _shrink(data: bytes, side: int, quality: int, limits: Limits) -> bytes:
    width, height, channels = images.header(data)
    if (shorter := min(width, height)) <= side:
        return data
    size = round(width * side / shorter), round(height * side / shorter)
    if tiff.is_scientific(data):
        return encode_image("tif", _resized(images.native(data, limits), channels, size))
    image = images.pil(data, limits)
    name = "JPEG" if image.format == "MPO" else str(image.format)
    if name != "JPEG":
        pixels = images.native(data, limits)
        if is_animated(image) or pixels.dtype != np.uint8:  # Too much for a Pillow image.
            extension = "jp2" if name == "JPEG2000" else name.lower()
            return encode_image(extension, _resized(pixels, channels, size))
    options = {key: image.info[key] for key in _KEPT if key in image.info}
    if name == "WEBP":
        options["exact"] = True  # Keeps the colours of transparent pixels.
    if name == "WEBP" and b"VP8L" in data[:4096]:
        options["lossless"] = True
    elif name in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = quality
    if image.mode in ("LA", "RGBA"):  # Pillow would weight by the last band, which may be data.
        small = Image.merge(image.mode, [band.resize(size, _FILTER) for band in image.split()])
    else:
        small = image.resize(size, _FILTER)  # A palette takes the nearest pixel.
    out = io.BytesIO()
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
