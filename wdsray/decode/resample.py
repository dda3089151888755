"""Decode one region of an image and resize it, doing as little outside the region as possible."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable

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

from wdsray.decode import images, jpeg
from wdsray.decode.transforms import Region
from wdsray.limits import Limits


class _Scratch(threading.local):
    """Memory that a thread reuses: faulting in fresh pages for each image is slow."""

    def __init__(self) -> None:
        self.resizer = Resizer()
        self.options = ResizeOptions(ResizeAlg.convolution(FilterType.bilinear), use_alpha=False)
        self.pixels = np.empty(16 << 20, np.uint8)  # pages that are never written cost nothing

    def buffer(self, size: int) -> np.ndarray:
        return self.pixels if size <= len(self.pixels) else np.empty(size, np.uint8)


_scratch = _Scratch()


def render(
    data: bytes,
    choose: Callable[[int, int], Region],
    size: tuple[int, int],
    *,
    grey: bool,
    draft: bool,
    limits: Limits,
) -> np.ndarray:
    """The region `choose(width, height)` at `size`, as uint8 (H, W, 3), or (H, W, 1) if `grey`."""
    pixels = None
    if (frame := jpeg.frame(data)) and (not grey or frame.channels == 1):
        images.check_size(frame.width, frame.height, 3, limits)
        region = choose(frame.width, frame.height)
        # Reversing the bytes of a BGR row gives the mirrored RGB row, at a fraction of the cost.
        colorspace = "GRAY" if grey else "BGR" if region.flip else "RGB"
        if draft and (shrink := _shrink(region, size)) > 1:
            pixels = jpeg.decode(data, colorspace, shrink)
            if pixels is not None:
                region = _scaled(region, shrink)
        else:
            rows = _window(region, size, frame.width, frame.height)[3]
            buffer = _scratch.buffer(frame.width * frame.height * 3)
            pixels = jpeg.decode_top(data, frame, rows, colorspace, buffer)
    if pixels is None:
        pixels = np.atleast_3d(images.eight_bit(data, "L" if grey else "RGB", limits))
        region = choose(pixels.shape[1], pixels.shape[0])
        if region.flip:
            pixels = pixels[..., ::-1]
    return _resize(pixels, region, size)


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


def _resize(pixels: np.ndarray, region: Region, size: tuple[int, int]) -> np.ndarray:
    (height, width), channels = size, pixels.shape[2]
    left, top, right, bottom = _window(region, size, pixels.shape[1], pixels.shape[0])
    kind = PixelType.U8x3 if channels == 3 else PixelType.U8
    source = ImageData(right - left, bottom - top, kind, pixels[top:bottom, left:right].tobytes())
    target = ImageData(width, height, kind)
    x, y = region.left - left, region.top - top
    _scratch.options.crop_box = CropBox(
        x, y, min(region.right, right) - left - x, min(region.bottom, bottom) - top - y
    )
    _scratch.resizer.resize(source, target, _scratch.options)
    if not region.flip:
        return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, -1).copy()
    # Words in reverse order, each with its bytes swapped: NumPy is slow at reversing single bytes.
    word = math.gcd(width * channels, 8)
    rows = np.frombuffer(target.get_buffer(), f">u{word}").reshape(height, -1)
    return rows[:, ::-1].astype(f"<u{word}", order="C").view(np.uint8).reshape(height, width, -1)
