"""Decode one region of an image and resize it, doing as little outside the region as possible."""

from __future__ import annotations

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from cykooz_resizer import (
    CropBox,
    FilterType,
    ImageData,
    PixelType,
    ResizeAlg,
    ResizeOptions,
    Resizer,
)

from wdsray.codecs import images, jpeg
from wdsray.limits import Limits
from wdsray.transforms.crops import Region, Transform

_BILINEAR = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)


class _Scratch(threading.local):
    """Memory that a thread reuses: faulting in fresh pages for each image is slow."""

    def __init__(self) -> None:
        self.resizer = Resizer()
        self.pixels = np.empty(16 << 20, np.uint8)  # pages that are never written cost nothing
        self.target = lru_cache(4)(ImageData)

    def buffer(self, size: int) -> np.ndarray:
        return self.pixels if size <= len(self.pixels) else np.empty(size, np.uint8)


_scratch = _Scratch()


class Prepared(NamedTuple):
    """An image, and its cut if the header tells enough."""

    data: bytes
    seed: int
    frame: jpeg.Frame | None = None
    cut: _Cut | None = None


class _Cut(NamedTuple):
    """A region, the whole pixels that the filter reads for it, and its place among those."""

    region: Region
    window: tuple[int, int, int, int]
    options: ResizeOptions


class Renderer:
    """Applies a transform on one thread: `prepare` reads a header, and `render` the pixels."""

    def __init__(self, transform: Transform, channels: int, limits: Limits) -> None:
        self._transform, self._size, self._limits = transform, transform.shape, limits
        self._grey, self._kind = channels == 1, PixelType.U8 if channels == 1 else PixelType.U8x3
        height, width = self._size
        self._target = _scratch.target(width, height, self._kind)
        self._word = math.gcd(width * channels, 8)

    def prepare(self, data: bytes, seed: int) -> Prepared:
        frame = jpeg.frame(data)
        if not frame or (self._grey and frame.channels != 1):
            return Prepared(data, seed)
        images.check_size(frame.width, frame.height, 3, self._limits)
        region = self._transform.region(frame.width, frame.height, seed)
        return Prepared(data, seed, frame, self._cut(region, frame.width, frame.height))

    def render(self, image: Prepared, out: np.ndarray) -> None:
        """Fill `out`, which is contiguous uint8 (H, W, channels)."""
        pixels, (region, window, options) = self._from_jpeg(image) or self._from_any(image)
        left, top, right, bottom = window
        part = pixels[top:bottom, left:right].tobytes()
        source = ImageData(right - left, bottom - top, self._kind, part)
        _scratch.resizer.resize(source, self._target, options)
        if not region.flip:
            out.data.cast("B")[:] = self._target.get_buffer()
            return
        # The pixels are BGR, so a row's bytes in reverse are the mirrored RGB row. NumPy is slow
        # at reversing single bytes, so this reverses words and swaps the bytes in each.
        rows = out.reshape(len(out), -1).view(f"<u{self._word}")
        rows[:, ::-1] = np.ndarray(rows.shape, f">u{self._word}", self._target.get_buffer())

    def _from_jpeg(self, image: Prepared) -> tuple[np.ndarray, _Cut] | None:
        data, _, frame, cut = image
        if not (frame and cut):
            return None
        colorspace = "GRAY" if self._grey else "BGR" if cut.region.flip else "RGB"
        if self._transform.draft and (shrink := _shrink(cut.region, self._size)) > 1:
            if (pixels := jpeg.decode(data, colorspace, shrink)) is not None:
                cut = self._cut(_scaled(cut.region, shrink), pixels.shape[1], pixels.shape[0])
        else:
            buffer = _scratch.buffer(frame.width * frame.height * 3)
            pixels = jpeg.decode_top(data, frame, cut.window[3], colorspace, buffer)
        return None if pixels is None else (pixels, cut)

    def _from_any(self, image: Prepared) -> tuple[np.ndarray, _Cut]:
        mode = "L" if self._grey else "RGB"
        pixels = np.atleast_3d(images.eight_bit(image.data, mode, self._limits))
        height, width, _ = pixels.shape
        region = self._transform.region(width, height, image.seed)
        return pixels[..., ::-1] if region.flip else pixels, self._cut(region, width, height)

    def _cut(self, region: Region, width: int, height: int) -> _Cut:
        left, top, right, bottom = window = _window(region, self._size, width, height)
        x, y, options = region.left - left, region.top - top, _BILINEAR.copy()
        options.crop_box = CropBox(
            x, y, min(region.right, right) - left - x, min(region.bottom, bottom) - top - y
        )
        return _Cut(region, window, options)


def _shrink(region: Region, size: tuple[int, int]) -> int:
    """The most that libjpeg can scale down while the region still covers the output."""
    spare = min((region.bottom - region.top) / size[0], (region.right - region.left) / size[1])
    return next(factor for factor in (8, 4, 2, 1) if factor <= spare or factor == 1)


def _scaled(region: Region, shrink: int) -> Region:
    left, top, right, bottom = (edge / shrink for edge in region[:4])
    return Region(left, top, right, bottom, region.flip, blend=True)


def _window(
    region: Region, size: tuple[int, int], width: int, height: int
) -> tuple[int, int, int, int]:
    """The whole pixels that the filter reads."""
    left, top, right, bottom, _, blend = region
    across = max((right - left) / size[1], 1) if blend else 0
    down = max((bottom - top) / size[0], 1) if blend else 0
    return (
        max(math.floor(left - across), 0),
        max(math.floor(top - down), 0),
        min(math.ceil(right + across), width),
        min(math.ceil(bottom + down), height),
    )
