"""Antialiased resizing, by the first of three back ends that is there and takes the pixels.

Each has a case that the others do not serve. The times are for decoding a 500 x 375 JPEG into a
random crop of 224 x 224, on one core.

- `_resize`, our extension, takes 440 us. It resizes only 8-bit RGB, and needs a compiler, Linux and
  AVX2. Its pixels equal those of cykooz-resizer.
- cykooz-resizer takes 525 us. It defines the pixels, resizes grey and float planes too, and comes
  as a wheel.
- Pillow takes 1,000 us, and its pixels differ by up to 2 grey levels. It is for Linux on ARM, where
  cykooz-resizer has no wheel.
"""

from __future__ import annotations

import math
import threading
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np

Interpolation = Literal["bilinear", "bicubic", "nearest"]

_RADIUS = {"nearest": 1, "bilinear": 1, "bicubic": 2}  # In output pixels.


class Region(NamedTuple):
    """A box in source pixels. With `blend`, the filter also reads the pixels just outside it."""

    left: float
    top: float
    right: float
    bottom: float
    flip: bool = False
    blend: bool = False


class Cut(NamedTuple):
    """A region, located in an image.

    Attributes:
        window: The whole pixels that the filter reads for it: left, top, right and bottom.
        box: The region relative to that window: left, top, width and height.
    """

    region: Region
    window: tuple[int, int, int, int]
    box: tuple[float, float, float, float]


@cache
def extension() -> Any:
    """`_resize`, or None if it is not built or the processor lacks AVX2."""
    try:
        return import_module("wdsray.media._resize")
    except ImportError:
        return None


@cache
def cykooz() -> Any:
    """cykooz-resizer, or None if it is not installed. It imports Pillow, so it is loaded late."""
    try:
        return import_module("cykooz_resizer")
    except ImportError:
        return None


class _Scratch(threading.local):
    """Memory that a thread reuses for cykooz-resizer: faulting in fresh pages is slow."""

    def __init__(self) -> None:
        self.resizer = cache(lambda: cykooz().Resizer())
        self.target = lru_cache(8)(lambda *layout: cykooz().ImageData(*layout))


_scratch = _Scratch()


class Resizer:
    """Resizes to one size on one thread: uint8 with 1 or 3 channels, or one float32 plane."""

    def __init__(self, shape: tuple[int, int], interpolation: Interpolation, channels: int) -> None:
        self.shape, self._filter = shape, interpolation
        self._extension = extension() if interpolation != "nearest" and channels == 3 else None

    def prefers_bgr(self, cut: Cut) -> bool:
        """Whether `fill` is faster from BGR pixels."""
        return cut.region.flip and not self._extension

    def cut(self, region: Region, width: int, height: int) -> Cut:
        """Locate a region in a `width` x `height` image."""
        left, top, right, bottom = window = self._window(region, width, height)
        x, y = region.left - left, region.top - top
        box = x, y, min(region.right, right) - left - x, min(region.bottom, bottom) - top - y
        return Cut(region, window, box)

    def fill(self, part: np.ndarray, cut: Cut, out: np.ndarray, bgr: bool = False) -> None:
        """Resize and flip the uint8 pixels of the cut's window into a contiguous array."""
        flip, bicubic = cut.region.flip, self._filter == "bicubic"
        if self._extension and self._extension.rgb(part, cut.box, bicubic, flip, out):
            return
        if flip:
            _mirror(self.resize(part, cut), out, bgr or part.shape[2] == 1)
        else:
            out.data.cast("B")[:] = self.resize(part, cut)

    def resize(self, part: np.ndarray, cut: Cut) -> bytes:
        """The resized pixels of the cut's window, not yet flipped."""
        height, width, channels = part.shape
        if self._filter != "nearest" and (library := cykooz()):
            name = "U8x3" if channels == 3 else "U8" if part.itemsize == 1 else "F32"
            kind, options = library.PixelType[name], _cykooz_options(self._filter).copy()
            options.crop_box = library.CropBox(*cut.box)
            source = library.ImageData(width, height, kind, part.tobytes())
            target = _scratch.target(*self.shape[::-1], kind)
            _scratch.resizer().resize(source, target, options)
            return target.get_buffer()
        x, y, across, down = cut.box
        box = x, y, min(x + across, width), min(y + down, height)
        if self._filter == "nearest":
            return _nearest(part, box, self.shape).tobytes()
        from PIL import Image

        image = Image.fromarray(part[..., 0] if channels == 1 else part)
        resampling = Image.Resampling[self._filter.upper()]
        return image.resize(self.shape[::-1], resampling, box).tobytes()

    def _window(self, region: Region, width: int, height: int) -> tuple[int, int, int, int]:
        left, top, right, bottom, _, blend = region
        radius = _RADIUS[self._filter] if blend else 0
        across = max((right - left) / self.shape[1], 1) * radius
        down = max((bottom - top) / self.shape[0], 1) * radius
        return (
            max(math.floor(left - across), 0),
            max(math.floor(top - down), 0),
            min(math.ceil(right + across), width),
            min(math.ceil(bottom + down), height),
        )


def resize_planes(
    planes: np.ndarray, region: Region, shape: tuple[int, int], interpolation: Interpolation
) -> np.ndarray:
    """A region of (frames, H, W, channels), resized and flipped, in the same dtype."""
    frames, height, width, channels = planes.shape
    out = np.empty((frames, *shape, channels), planes.dtype)
    target = out[:, :, ::-1] if region.flip else out
    if interpolation == "nearest":
        target[:] = _nearest(planes, region[:4], shape)
        return out
    resizer = Resizer(shape, interpolation, 1)
    cut = resizer.cut(region, width, height)
    left, top, right, bottom = cut.window
    for frame, channel in np.ndindex(frames, channels):
        plane = planes[frame, top:bottom, left:right, channel, None].astype(np.float32)
        small = np.ndarray(shape, np.float32, resizer.resize(plane, cut))
        target[frame, ..., channel] = _rounded(small, planes.dtype)
    return out


def _nearest(pixels: np.ndarray, box: tuple[float, ...], shape: tuple[int, int]) -> np.ndarray:
    """The pixels of (..., H, W, channels) that lie under the centres of the output's."""
    left, top, right, bottom = box
    for axis, start, stop, count in ((-3, top, bottom, shape[0]), (-2, left, right, shape[1])):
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
def _cykooz_options(interpolation: Interpolation) -> Any:
    library = cykooz()
    kind = library.FilterType["catmull_rom" if interpolation == "bicubic" else "bilinear"]
    return library.ResizeOptions(library.ResizeAlg.convolution(kind), use_alpha=False)
