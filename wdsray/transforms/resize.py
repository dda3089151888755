"""Antialiased resizing: by cykooz-resizer, or by Pillow on platforms that it has no wheel for."""

from __future__ import annotations

import math
import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsray.transforms.crops import Region, Transform

try:
    import cykooz_resizer as simd
except ImportError:
    simd = None

_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}  # In output pixels.


class Cut(NamedTuple):
    """A region, the whole pixels that the filter reads for it, and how to resize those."""

    region: Region
    window: tuple[int, int, int, int]
    options: Any


class _Scratch(threading.local):
    """Memory that a thread reuses: faulting in fresh pages for each image is slow."""

    def __init__(self) -> None:
        self.resizer = simd and simd.Resizer()
        self.target = simd and lru_cache(8)(simd.ImageData)


_scratch = _Scratch()


class Resizer:
    """Resizes for one transform on one thread: uint8 with 1 or 3 channels, or one float32 plane."""

    def __init__(self, transform: Transform, channels: int, dtype: Any = np.uint8) -> None:
        self._size, self._filter = transform.shape, transform.interpolation
        self._simd = simd is not None and self._filter != "nearest"
        if self._simd:
            kinds = simd.PixelType
            self._kind = (
                kinds.U8x3 if channels == 3 else kinds.U8 if dtype == np.uint8 else kinds.F32
            )
            self._target = _scratch.target(*self._size[::-1], self._kind)

    def cut(self, region: Region, width: int, height: int) -> Cut:
        """Plan the resizing of a region of a `width` x `height` image."""
        left, top, right, bottom = window = self._window(region, width, height)
        x, y = region.left - left, region.top - top
        x_end, y_end = min(region.right, right) - left, min(region.bottom, bottom) - top
        if not self._simd:
            return Cut(region, window, (x, y, x_end, y_end))
        options = _options(self._filter).copy()
        options.crop_box = simd.CropBox(x, y, x_end - x, y_end - y)
        return Cut(region, window, options)

    def resize(self, pixels: np.ndarray, cut: Cut) -> bytes:
        """The resized region of (H, W, channels), not yet flipped."""
        left, top, right, bottom = cut.window
        part = pixels[top:bottom, left:right]
        if self._simd:
            source = simd.ImageData(right - left, bottom - top, self._kind, part.tobytes())
            _scratch.resizer.resize(source, self._target, cut.options)
            return self._target.get_buffer()
        if self._filter == "nearest":
            return nearest(part, cut.options, self._size).tobytes()
        image = Image.fromarray(part[..., 0] if part.shape[2] == 1 else part)
        resample = Image.Resampling[self._filter.upper()]
        return image.resize(self._size[::-1], resample, cut.options).tobytes()

    def _window(self, region: Region, width: int, height: int) -> tuple[int, int, int, int]:
        left, top, right, bottom, _, blend = region
        radius = _RADIUS[self._filter] if blend else 0
        across = max((right - left) / self._size[1], 1) * radius
        down = max((bottom - top) / self._size[0], 1) * radius
        return (
            max(math.floor(left - across), 0),
            max(math.floor(top - down), 0),
            min(math.ceil(right + across), width),
            min(math.ceil(bottom + down), height),
        )


def resize_exactly(planes: np.ndarray, transform: Transform, region: Region) -> np.ndarray:
    """A region of (frames, H, W, channels) in its own dtype, resized and flipped."""
    frames, height, width, channels = planes.shape
    out = np.empty((frames, *transform.shape, channels), planes.dtype)
    target = out[:, :, ::-1] if region.flip else out
    if transform.interpolation == "nearest":
        target[:] = nearest(planes, region[:4], transform.shape)
        return out
    resizer = Resizer(transform, 1, np.float32)
    cut = resizer.cut(region, width, height)
    left, top, right, bottom = cut.window
    cut = cut._replace(window=(0, 0, right - left, bottom - top))
    for frame, channel in np.ndindex(frames, channels):
        plane = planes[frame, top:bottom, left:right, channel, None].astype(np.float32)
        small = np.ndarray(transform.shape, np.float32, resizer.resize(plane, cut))
        target[frame, ..., channel] = _rounded(small, planes.dtype)
    return out


def nearest(pixels: np.ndarray, box: tuple[float, ...], size: tuple[int, int]) -> np.ndarray:
    """The pixels of (..., H, W, channels) that lie under the centres of the output's."""
    left, top, right, bottom = box
    for axis, start, stop, count in ((-3, top, bottom, size[0]), (-2, left, right, size[1])):
        centres = start + (np.arange(count) + 0.5) * ((stop - start) / count)
        pixels = pixels.take(centres.astype(np.intp), axis, mode="clip")
    return pixels


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return values
    if dtype.kind == "b":
        return values >= 0.5
    info = np.iinfo(dtype)  # Bicubic overshoots at edges.
    return np.rint(values, dtype=np.float64).clip(info.min, np.nextafter(info.max + 1.0, 0))


@cache
def _options(interpolation: str) -> Any:
    kind = simd.FilterType.catmull_rom if interpolation == "bicubic" else simd.FilterType.bilinear
    return simd.ResizeOptions(simd.ResizeAlg.convolution(kind), use_alpha=False)
