"""Decodes an image once for all its views, doing as little outside their regions as possible."""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media import array_files
from wdsray.media.crops.resize import Cut, Interpolation, Region, Resizer, resize_planes
from wdsray.media.imaging import images, jpeg, tiff
from wdsray.media.imaging.pixels import check_size
from wdsray.media.notices import notice

_MASK_NAME = re.compile(r"mask|label|trimap|annot|instance|semantic|(?<![a-z])seg", re.IGNORECASE)
_MOST_LABELS = 32
_GRID = 48  # Labels are first counted in a grid of this many pixels a side.


class View(Protocol):
    """What rendering needs of a `Transform`."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def interpolation(self) -> Interpolation: ...
    @property
    def depth(self) -> Literal[8, "keep"]: ...
    @property
    def draft(self) -> bool: ...
    def region(self, width: int, height: int, seed: int) -> Region: ...


def render_views(
    views: Sequence[View],
    data: bytes,
    seeds: Sequence[int],
    limits: Limits,
    grey: bool = False,
    field: str = "image",
) -> list[np.ndarray]:
    """An array for each view. Those that need the same pixels share one decode."""
    groups: dict[tuple[bool, bool], list[int]] = {}
    for number, view in enumerate(views):
        keeps = view.depth == "keep"
        groups.setdefault((keeps, keeps and view.interpolation == "nearest"), []).append(number)
    found: dict[int, np.ndarray] = {}
    for (keeps, is_mask), numbers in groups.items():
        group = [views[n] for n in numbers], [seeds[n] for n in numbers]
        if keeps:
            made = _full_depth(*_stored_values(data, limits, is_mask), *group, field)
        else:
            made = _eight_bit(data, *group, limits, grey, field)
        found.update(zip(numbers, made, strict=True))
    return [found[number] for number in range(len(views))]


def size_of(data: bytes) -> tuple[int, int]:
    """The width and height of an image, or of an npy array that holds one."""
    if not data.startswith(array_files.NPY_MAGIC):
        return images.header(data)[:2]
    height, width = array_files.npy_header(data)[0][:2]
    return width, height


class _Scratch(threading.local):
    """Memory that a thread reuses: faulting in fresh pages for each image is slow."""

    def __init__(self) -> None:
        self.pixels = np.empty(16 << 20, np.uint8)  # pages that are never written cost nothing

    def buffer(self, size: int) -> np.ndarray:
        return self.pixels if size <= len(self.pixels) else np.empty(size, np.uint8)


_scratch = _Scratch()


class Prepared(NamedTuple):
    """An image and a seed for each view. For an ordinary JPEG, also what to decode of it."""

    data: bytes
    seeds: Sequence[int]
    frame: jpeg.Frame | None = None
    cuts: Sequence[Cut] = ()  # Their windows are relative to `window`, which holds them all.
    window: jpeg.Window = (0, 0, 0, 0)
    shrink: int = 1  # How many times smaller the image is decoded.


class Renderer:
    """Makes 8-bit views on one thread: `prepare` reads a header, and `render` the pixels.

    Args:
        views: Transforms with 8-bit output.
        channels: 3 for RGB, or 1 for grey.
        limits: Sizes above which an image is refused.
        field: What warnings call the image.
    """

    def __init__(
        self, views: Sequence[View], channels: int, limits: Limits, field: str = "image"
    ) -> None:
        self._views, self._limits, self._field = views, limits, field
        self._resizers = [Resizer(view.shape, view.interpolation, channels) for view in views]
        self._grey, self._draft = channels == 1, all(view.draft for view in views)

    def prepare(self, data: bytes, seeds: Sequence[int]) -> Prepared:
        frame = jpeg.frame(data)
        if not frame or (self._grey and frame.channels != 1):
            return Prepared(data, seeds)
        check_size(frame.width, frame.height, 3, self._limits)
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
        if images.is_deep(image.data):
            notice(
                f"The transform cuts {self._field!r} to 8 bits, which loses its finer values. To "
                "keep them, give it depth='keep', or use its nearest() for a mask"
            )
        _check_labels(self._field, pixels, outs[0], self._views[0])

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


def _shrink(cut: Cut, view: View) -> int:
    """The most that libjpeg can scale down while the region still covers the output."""
    (left, top, right, bottom, *_), (height, width) = cut.region, view.shape
    spare = min((bottom - top) / height, (right - left) / width)
    return next(factor for factor in (8, 4, 2, 1) if factor <= spare or factor == 1)


def _scaled(region: Region, shrink: int) -> Region:
    left, top, right, bottom = (edge / shrink for edge in region[:4])
    return Region(left, top, right, bottom, region.flip, blend=True)


def _eight_bit(
    data: bytes, views: list[View], seeds: list[int], limits: Limits, grey: bool, field: str
) -> list[np.ndarray]:
    if data.startswith(array_files.NPY_MAGIC):
        fix = "give the transform depth='keep', or use its nearest() for a mask"
        raise SampleError("an array has no one right 8-bit RGB form", fix)
    outs = [np.empty((*view.shape, 1 if grey else 3), np.uint8) for view in views]
    renderer = Renderer(views, outs[0].shape[2], limits, field)
    renderer.render(renderer.prepare(data, seeds), outs)
    return [out[..., 0] for out in outs] if grey else outs


def _stored_values(data: bytes, limits: Limits, is_mask: bool) -> tuple[np.ndarray, int]:
    """The values as stored, and the axis of their rows."""
    if data.startswith(array_files.NPY_MAGIC):
        array = array_files.from_npy(data, limits, allow_pickle=False)
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            problem = f"{array.dtype} of shape {array.shape} is not an image"
            raise SampleError(problem, "store numbers of shape (H, W) or (H, W, channels)")
        return array, 0
    array = images.native(data, limits, indexes=is_mask)
    if array.ndim == 2:
        return array, 0
    width, height, channels = images.header(data)
    if channels == 1 and array.ndim == 3 and tiff.is_scientific(data):
        return np.moveaxis(array, 0, -1), 0  # Microscopes store a channel in each page.
    # The header gives a palette image three channels, but its indexes have no axis for them.
    axes = [n for n in range(array.ndim) if array.shape[n : n + 2] == (height, width)]
    return array, next((n for n in axes if np.prod(array.shape[n + 2 :]) == channels), axes[-1])


def _full_depth(
    array: np.ndarray, row_axis: int, views: list[View], seeds: list[int], field: str
) -> list[np.ndarray]:
    before, (height, width), after = np.split(array.shape, [row_axis, row_axis + 2])
    planes = array.reshape(np.prod(before), height, width, np.prod(after))
    outs = []
    for view, seed in zip(views, seeds, strict=True):
        region = view.region(int(width), int(height), seed)
        outs.append(resize_planes(planes, region, view.shape, view.interpolation))
    if array.dtype.kind != "f":
        _check_labels(field, planes, outs[0], views[0])
    return [out.reshape(*before, *out.shape[1:3], *after) for out in outs]


def _check_labels(field: str, pixels: np.ndarray, out: np.ndarray, view: View) -> None:
    """Warn if (..., H, W, channels) look like a mask, and `out` has values that they lack."""
    if view.interpolation == "nearest":
        return
    if not _MASK_NAME.search(field):
        down, across = (-(-side // _GRID) for side in pixels.shape[-3:-1])
        grid = pixels[..., ::down, ::across, :]
        if len(_labels(grid)) > _MOST_LABELS or not _is_flat(pixels):
            return
    if not np.isin(_labels(out), _labels(pixels)).all():
        notice(
            f"{field!r} looks like a mask, and the transform blends its labels into new values. "
            f"To keep them, decode it with nearest(), as in image={{{field!r}: crop.nearest()}}"
        )


def _labels(pixels: np.ndarray) -> np.ndarray:
    """The distinct values of the first channel, which are few in a colour-coded mask too."""
    values = pixels[..., 0].ravel()
    return np.flatnonzero(np.bincount(values)) if values.dtype == np.uint8 else np.unique(values)


def _is_flat(pixels: np.ndarray) -> bool:
    """Whether most pixels equal their neighbours. In a dim or dithered picture they do not."""
    plane = pixels[..., 0]
    return bool(np.count_nonzero(plane[..., 1:] != plane[..., :-1]) <= 0.25 * plane.size)
