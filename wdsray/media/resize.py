"""Antialiased resizing.

cykooz-resizer defines the pixels. `_resize`, where it is built, gives the same ones for RGB sooner.
Pillow stands in on platforms that have neither, and its pixels differ by up to 2 grey levels.
"""

from __future__ import annotations

import math
import threading
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsray.media.crops import Region, Transform

try:
    import cykooz_resizer as simd
except ImportError:
    simd = None
try:
    native: Any = import_module("wdsray.media._resize")
except ImportError:
    native = None

_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}  # In output pixels.


class Cut(NamedTuple):
    """A region, the whole pixels that the filter reads for it, and its place among those.

    Attributes:
        box: That place: left, top, width and height.
    """

    region: Region
    window: tuple[int, int, int, int]
    box: tuple[float, float, float, float]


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
        self._native = native is not None and self._filter != "nearest" and channels == 3
        if self._simd:
            name = "U8x3" if channels == 3 else "U8" if dtype == np.uint8 else "F32"
            self._kind = simd.PixelType[name]
            self._target = _scratch.target(*self._size[::-1], self._kind)

    def prefers_bgr(self, cut: Cut) -> bool:
        """Whether `fill` is faster from BGR pixels."""
        return cut.region.flip and not self._native

    def cut(self, region: Region, width: int, height: int) -> Cut:
        """Plan the resizing of a region of a `width` x `height` image."""
        left, top, right, bottom = window = self._window(region, width, height)
        x, y = region.left - left, region.top - top
        box = x, y, min(region.right, right) - left - x, min(region.bottom, bottom) - top - y
        return Cut(region, window, box)

    def fill(self, part: np.ndarray, cut: Cut, out: np.ndarray, bgr: bool = False) -> None:
        """Resize and flip the uint8 pixels of the cut's window into a contiguous array."""
        flip, bicubic = cut.region.flip, self._filter == "bicubic"
        if self._native and native.rgb(part, cut.box, bicubic, flip, out):
            return
        if flip:
            _mirror(self.resize(part, cut), out, bgr or part.shape[2] == 1)
        else:
            out.data.cast("B")[:] = self.resize(part, cut)

    def resize(self, part: np.ndarray, cut: Cut) -> bytes:
        """The resized pixels of the cut's window, not yet flipped."""
        height, width, channels = part.shape
        if self._simd:
            options = _options(self._filter).copy()
            options.crop_box = simd.CropBox(*cut.box)
            source = simd.ImageData(width, height, self._kind, part.tobytes())
            _scratch.resizer.resize(source, self._target, options)
            return self._target.get_buffer()
        x, y, across, down = cut.box
        box = x, y, min(x + across, width), min(y + down, height)
        if self._filter == "nearest":
            return nearest(part, box, self._size).tobytes()
        image = Image.fromarray(part[..., 0] if channels == 1 else part)
        return image.resize(self._size[::-1], Image.Resampling[self._filter.upper()], box).tobytes()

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


def _mirror(pixels: bytes, out: np.ndarray, bgr: bool) -> None:
    # A BGR row's bytes in reverse are the mirrored RGB row. NumPy is slow at reversing single
    # bytes or pixels, so this reverses words and swaps the bytes in each.
    word = math.gcd(out.shape[1] * out.shape[2], 8)
    rows = out.reshape(len(out), -1).view(f"<u{word}")
    rows[:, ::-1] = np.ndarray(rows.shape, f">u{word}", pixels)
    if not bgr:
        mirrored = np.ndarray(out.shape, np.uint8, pixels)[:, ::-1]
        out[..., 0], out[..., 2] = mirrored[..., 0], mirrored[..., 2]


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
