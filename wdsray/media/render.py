"""Decodes an image once for its 8-bit views, doing as little outside their regions as possible."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media import images, jpeg, losses
from wdsray.media.crops import Region, Transform
from wdsray.media.resize import Cut, Resizer


class _Scratch(threading.local):
    """Memory that a thread reuses: faulting in fresh pages for each image is slow."""

    def __init__(self) -> None:
        self.pixels = np.empty(16 << 20, np.uint8)  # pages that are never written cost nothing

    def buffer(self, size: int) -> np.ndarray:
        return self.pixels if size <= len(self.pixels) else np.empty(size, np.uint8)


_scratch = _Scratch()


class Prepared(NamedTuple):
    """An image, a seed for each view, and the views' cuts if the header tells enough."""

    data: bytes
    seeds: Sequence[int]
    frame: jpeg.Frame | None = None
    cuts: Sequence[Cut] = ()  # Their windows are relative to `window`, which holds them all.
    window: jpeg.Window = (0, 0, 0, 0)
    shrink: int = 1  # How many times smaller the image is decoded.


class Renderer:
    """Applies transforms on one thread: `prepare` reads a header, and `render` the pixels.

    Args:
        views: Transforms with 8-bit output.
        channels: 3 for RGB, or 1 for grey.
        limits: Sizes above which an image is refused.
        field: What warnings call the image.
    """

    def __init__(
        self, views: Sequence[Transform], channels: int, limits: Limits, field: str = "image"
    ) -> None:
        self._views, self._limits, self._field = views, limits, field
        self._resizers = [Resizer(view, channels) for view in views]
        self._grey, self._draft = channels == 1, all(view.draft for view in views)

    def prepare(self, data: bytes, seeds: Sequence[int]) -> Prepared:
        frame = jpeg.frame(data)
        if not frame or (self._grey and frame.channels != 1):
            return Prepared(data, seeds)
        images.check_size(frame.width, frame.height, 3, self._limits)
        cuts = self._cuts(frame.width, frame.height, seeds)
        shrink = min(map(_shrink, cuts, self._views)) if self._draft else 1
        if shrink > 1:
            size = math.ceil(frame.width / shrink), math.ceil(frame.height / shrink)
            cuts = [
                resizer.cut(_scaled(cut.region, shrink), *size)
                for resizer, cut in zip(self._resizers, cuts, strict=True)
            ]
        return Prepared(data, seeds, frame, *_within_one_window(cuts), shrink)

    def render(self, image: Prepared, outs: Sequence[np.ndarray]) -> None:
        """Fill each view's array, which is contiguous uint8 (H, W, channels)."""
        if decoded := self._from_jpeg(image):
            return self._fill(*decoded, outs)
        mode = "L" if self._grey else "RGB"
        pixels = np.atleast_3d(images.eight_bit(image.data, mode, self._limits))
        self.render_pixels(pixels, image.seeds, outs)
        losses.check_depth(self._field, image.data)
        losses.check_labels(self._field, pixels, outs[0], self._views[0])

    def render_pixels(
        self, pixels: np.ndarray, seeds: Sequence[int], outs: Sequence[np.ndarray]
    ) -> None:
        """Like `render`, from uint8 (H, W, channels)."""
        self._fill(pixels, self._cuts(pixels.shape[1], pixels.shape[0], seeds), False, outs)

    def _cuts(self, width: int, height: int, seeds: Sequence[int]) -> list[Cut]:
        return [
            resizer.cut(view.region(width, height, seed), width, height)
            for view, resizer, seed in zip(self._views, self._resizers, seeds, strict=True)
        ]

    def _from_jpeg(self, image: Prepared) -> tuple[np.ndarray, Sequence[Cut], bool] | None:
        data, _, frame, cuts, window, shrink = image
        if not frame:
            return None
        bgr = len(cuts) == 1 and self._resizers[0].prefers_bgr(cuts[0])
        colorspace = "GRAY" if self._grey else "BGR" if bgr else "RGB"
        buffer = _scratch.buffer(frame.width * frame.height * 3)
        pixels = jpeg.decode_window(data, frame, window, colorspace, buffer, shrink)
        return None if pixels is None else (pixels, cuts, bgr)

    def _fill(
        self, pixels: np.ndarray, cuts: Sequence[Cut], bgr: bool, outs: Sequence[np.ndarray]
    ) -> None:
        for resizer, cut, out in zip(self._resizers, cuts, outs, strict=True):
            left, top, right, bottom = cut.window
            resizer.fill(pixels[top:bottom, left:right], cut, out, bgr)


def _within_one_window(cuts: Sequence[Cut]) -> tuple[list[Cut], jpeg.Window]:
    lefts, tops, rights, bottoms = zip(*[cut.window for cut in cuts], strict=True)
    x, y = min(lefts), min(tops)
    moved = [
        Cut(region, (left - x, top - y, right - x, bottom - y), box)
        for region, (left, top, right, bottom), box in cuts
    ]
    return moved, (x, y, max(rights), max(bottoms))


def _shrink(cut: Cut, view: Transform) -> int:
    """The most that libjpeg can scale down while the region still covers the output."""
    (left, top, right, bottom, *_), (height, width) = cut.region, view.shape
    spare = min((bottom - top) / height, (right - left) / width)
    return next(factor for factor in (8, 4, 2, 1) if factor <= spare or factor == 1)


def _scaled(region: Region, shrink: int) -> Region:
    left, top, right, bottom = (edge / shrink for edge in region[:4])
    return Region(left, top, right, bottom, region.flip, blend=True)
