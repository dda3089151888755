"""Decodes an image once for all its views, doing as little outside their regions as possible."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media import array_files, sharing
from wdsray.media.crops.resize import Cut, Interpolation, Region, Resizer, resize_planes
from wdsray.media.imaging import containers, images, jpeg, labels, orientation, tiff
from wdsray.media.notices import notice


class View(Protocol):
    """What rendering needs of a `Transform`."""

    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def interpolation(self) -> Interpolation | None: ...
    @property
    def filter(self) -> Interpolation: ...
    @property
    def depth(self) -> Literal[8, "keep"] | None: ...
    @property
    def draft(self) -> bool: ...
    @property
    def scales(self) -> bool: ...
    def region(self, width: int, height: int, seed: int) -> Region: ...


class ImageField(NamedTuple):
    """What rendering knows of an image besides its bytes.

    Attributes:
        name: The field's name, which may say that the image is a mask.
        upright: Whether to turn the image as its file says.
        is_named: Whether the user chose the transform for this very field.
        beside_image: Whether its sample has another image of the same size.
    """

    name: str = "image"
    upright: bool = True
    is_named: bool = False
    beside_image: bool = False


ANY_IMAGE = ImageField()


class Pixels(NamedTuple):
    """A decoded image of any layout. Its columns are the axis after `row_axis`."""

    array: np.ndarray
    row_axis: int = 0

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.array.shape[self.row_axis + 1], self.array.shape[self.row_axis]

    def cut(self, region: Region) -> np.ndarray:
        """A copy of a region of whole pixels, with 0 where that lies beyond the edge."""
        left, top, right, bottom = map(int, region[:4])
        before = (slice(None),) * self.row_axis
        inside = self.array[*before, max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        shape = list(inside.shape)
        height, width = shape[self.row_axis : self.row_axis + 2]
        if (height, width) == (bottom - top, right - left):
            return inside.copy()
        shape[self.row_axis : self.row_axis + 2] = bottom - top, right - left
        out, y, x = np.zeros(shape, inside.dtype), max(-top, 0), max(-left, 0)
        out[*before, y : y + height, x : x + width] = inside
        return out


def render_views(
    views: Sequence[View],
    data: bytes,
    seeds: Sequence[int],
    limits: Limits,
    grey: bool = False,
    field: ImageField = ANY_IMAGE,
) -> list[np.ndarray]:
    """An array for each view. Those that need the same pixels share one decode."""
    found: dict[int, np.ndarray] = {}
    if fused := [n for n, view in enumerate(views) if view.scales and view.depth != "keep"]:
        group = [views[n] for n in fused], [seeds[n] for n in fused]
        found.update(zip(fused, _eight_bit(data, *group, limits, grey, field), strict=True))
    wholes: dict[tuple[object, bool], Pixels] = {}
    for number, (view, seed) in enumerate(zip(views, seeds, strict=True)):
        if number not in found:
            if (form := (view.depth, view.interpolation == "nearest")) not in wholes:
                wholes[form] = whole_image(view, data, limits, grey, field)
            region = view.region(*wholes[form].size, seed)
            found[number] = render_whole(view, wholes[form], region, field)
    return [found[number] for number in range(len(views))]


def whole_image(view: View, data: bytes, limits: Limits, grey: bool, field: ImageField) -> Pixels:
    """All of an image, in the depth and the channels that a view asks for. Do not change it."""
    if view.depth != "keep":
        return Pixels(_eight_bit_pixels(data, limits, grey, view.depth == 8, field.upright))
    options = view.interpolation == "nearest", field.upright
    return sharing.once(data, ("keep", *options), lambda: stored_values(data, limits, *options))


def render_whole(view: View, pixels: Pixels, region: Region, field: ImageField) -> np.ndarray:
    """A view's region of an image that is decoded already."""
    if not view.scales:
        return pixels.cut(region)
    array, axis = pixels
    before, size, after = array.shape[:axis], array.shape[axis : axis + 2], array.shape[axis + 2 :]
    planes = array.reshape(math.prod(before), *size, math.prod(after))
    [chosen] = _filters([view], field, planes)
    if view.depth == "keep" or after != (3,):
        out = resize_planes(planes, region, view.shape, chosen)
        return out.reshape(*before, *view.shape, *after)
    resizer, out = Resizer(view.shape, chosen, 3), np.empty((*view.shape, 3), np.uint8)
    _fill([resizer], array, [resizer.cut(region, *pixels.size)], False, [out])
    return out


def size_of(data: bytes, upright: bool) -> tuple[int, int]:
    """The width and height of an image, or of an npy array that holds one."""
    if not data.startswith(array_files.NPY_MAGIC):
        return sharing.once(data, ("size", upright), lambda: images.header(data, upright)[:2])
    height, width, *_ = (*array_files.npy_header(data)[0], 1, 1)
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
    cuts: Sequence[Cut] = ()  # In stored pixels. Their windows are relative to `window`.
    window: jpeg.Window = (0, 0, 0, 0)
    shrink: int = 1  # How many times smaller the image is decoded.
    turned: int = 1  # The orientation by which each view is turned once it is small.
    flips: Sequence[bool] = ()  # Whether each view is mirrored after that.


class Renderer:
    """Makes 8-bit views on one thread: `prepare` reads a header, and `render` the pixels.

    Args:
        views: Transforms with 8-bit output.
        channels: 3 for RGB, or 1 for grey.
        limits: Sizes above which an image is refused.
        field: The images' field.
    """

    def __init__(
        self, views: Sequence[View], channels: int, limits: Limits, field: ImageField = ANY_IMAGE
    ) -> None:
        self._views, self._channels, self._limits, self._field = views, channels, limits, field
        self._resizers = [Resizer(view.shape, view.filter, channels) for view in views]
        self._sideways = [Resizer(view.shape[::-1], view.filter, channels) for view in views]
        self._grey, self._draft = channels == 1, all(view.draft for view in views)

    def prepare(self, data: bytes, seeds: Sequence[int]) -> Prepared:
        frame = jpeg.frame(data)
        if not frame or (self._grey and frame.channels != 1):
            return Prepared(data, seeds)
        jpeg.check(data, frame, 3, self._limits)
        turned = frame.orientation if self._field.upright else 1
        regions = self._regions(*orientation.size(frame.width, frame.height, turned), seeds)
        size, flips = (frame.width, frame.height), list[bool]()
        shrink = min(map(_shrink, regions, self._views)) if self._draft else 1
        if turned > 1:
            if any(view.filter == "nearest" for view in self._views):
                return Prepared(data, seeds)  # Mirrored, a tie would go to the other neighbour.
            flips = [region.flip for region in regions]
            regions = [
                Region(*orientation.stored_box(region[:4], *size, turned), blend=region.blend)
                for region in regions
            ]
        if shrink > 1:
            size = math.ceil(frame.width / shrink), math.ceil(frame.height / shrink)
            regions = [_scaled(region, shrink) for region in regions]
        cuts = _cuts(self._sideways if turned > 4 else self._resizers, regions, *size)
        return Prepared(data, seeds, frame, *_within_one_window(cuts), shrink, turned, flips)

    def render(self, image: Prepared, outs: Sequence[np.ndarray]) -> None:
        """Fill each view's array, which is contiguous uint8 (H, W, channels)."""
        if image.frame and self._from_jpeg(image, image.frame, outs):
            return
        options = self._grey, all(view.depth == 8 for view in self._views), self._field.upright
        pixels = np.atleast_3d(_eight_bit_pixels(image.data, self._limits, *options))
        resizers = self._resizers
        if not image.data.startswith(containers.JPEG):  # A JPEG holds no exact labels.
            pairs = zip(self._views, _filters(self._views, self._field, pixels), strict=True)
            resizers = [Resizer(view.shape, one, self._channels) for view, one in pairs]
        self._resize(pixels, resizers, image.seeds, outs)

    def render_pixels(
        self, pixels: np.ndarray, seeds: Sequence[int], outs: Sequence[np.ndarray]
    ) -> None:
        """Like `render`, from uint8 (H, W, channels)."""
        self._resize(pixels, self._resizers, seeds, outs)

    def _regions(self, width: int, height: int, seeds: Sequence[int]) -> list[Region]:
        pairs = zip(self._views, seeds, strict=True)
        return [view.region(width, height, seed) for view, seed in pairs]

    def _resize(
        self,
        pixels: np.ndarray,
        resizers: Sequence[Resizer],
        seeds: Sequence[int],
        outs: Sequence[np.ndarray],
    ) -> None:
        size = pixels.shape[1], pixels.shape[0]
        _fill(resizers, pixels, _cuts(resizers, self._regions(*size, seeds), *size), False, outs)

    def _from_jpeg(self, image: Prepared, frame: jpeg.Frame, outs: Sequence[np.ndarray]) -> bool:
        """False if the file is too odd for the fast path."""
        data, _, _, cuts, window, shrink, turned, flips = image
        resizers = self._sideways if turned > 4 else self._resizers
        bgr = len(cuts) == 1 and resizers[0].prefers_bgr(cuts[0])
        colorspace = "GRAY" if self._grey else "BGR" if bgr else "RGB"
        buffer = _scratch.buffer(frame.width * frame.height * 3)
        if (pixels := jpeg.decode_window(data, frame, window, colorspace, buffer, shrink)) is None:
            return False
        if turned == 1:
            _fill(resizers, pixels, cuts, bgr, outs)
            return True
        smalls = [np.empty((*one.shape, self._channels), np.uint8) for one in resizers]
        _fill(resizers, pixels, cuts, bgr, smalls)
        for small, flip, out in zip(smalls, flips, outs, strict=True):
            orientation.copy_turned(small, turned, out[:, ::-1] if flip else out)
        return True


def _cuts(
    resizers: Sequence[Resizer], regions: Sequence[Region], width: int, height: int
) -> list[Cut]:
    return [one.cut(region, width, height) for one, region in zip(resizers, regions, strict=True)]


def _fill(
    resizers: Sequence[Resizer],
    pixels: np.ndarray,
    cuts: Sequence[Cut],
    bgr: bool,
    outs: Sequence[np.ndarray],
) -> None:
    for resizer, cut, out in zip(resizers, cuts, outs, strict=True):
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


def _shrink(region: Region, view: View) -> int:
    """The most that libjpeg can scale down while the region still covers the output."""
    (left, top, right, bottom, *_), (height, width) = region, view.shape
    spare = min((bottom - top) / height, (right - left) / width)
    return next(factor for factor in (8, 4, 2, 1) if factor <= spare or factor == 1)


def _scaled(region: Region, shrink: int) -> Region:
    left, top, right, bottom = (edge / shrink for edge in region[:4])
    return Region(left, top, right, bottom, region.flip, blend=True)


def _eight_bit(
    data: bytes, views: list[View], seeds: list[int], limits: Limits, grey: bool, field: ImageField
) -> list[np.ndarray]:
    outs = [np.empty((*view.shape, 1 if grey else 3), np.uint8) for view in views]
    renderer = Renderer(views, outs[0].shape[2], limits, field)
    renderer.render(renderer.prepare(data, seeds), outs)
    return [out[..., 0] for out in outs] if grey else outs


def _eight_bit_pixels(
    data: bytes, limits: Limits, grey: bool, any_depth: bool, upright: bool
) -> np.ndarray:
    if data.startswith(array_files.NPY_MAGIC):
        fix = "give the transform depth='keep', or use its nearest() for a mask"
        raise SampleError("an array has no one right 8-bit RGB form", fix)
    mode = "L" if grey else "RGB"
    decode = partial(images.eight_bit, data, mode, limits, any_depth=any_depth, upright=upright)
    return sharing.once(data, (mode, any_depth, upright), decode)


def stored_values(data: bytes, limits: Limits, is_mask: bool, upright: bool) -> Pixels:
    """The values in their own dtype and channels."""
    if data.startswith(array_files.NPY_MAGIC):
        array = array_files.from_npy(data, limits, allow_pickle=False)
        if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "biuf":
            problem = f"{array.dtype} of shape {array.shape} is not an image"
            raise SampleError(problem, "store numbers of shape (H, W) or (H, W, channels)")
        array_files.image_shape(array.shape)
        return Pixels(array)
    array = images.native(data, limits, indexes=is_mask, upright=upright)
    if array.ndim == 2:
        return Pixels(array)
    width, height, channels = images.header(data, upright)
    if channels == 1 and array.ndim == 3 and tiff.is_scientific(data):
        return Pixels(np.moveaxis(array, 0, -1))  # Microscopes store a channel in each page.
    # The header gives a palette image three channels, but its indexes have no axis for them.
    axes = [n for n in range(array.ndim) if array.shape[n : n + 2] == (height, width)]
    fitting = (axis for axis in axes if np.prod(array.shape[axis + 2 :]) == channels)
    return Pixels(array, next(fitting, axes[-1]))


def _filters(views: Sequence[View], field: ImageField, pixels: np.ndarray) -> list[Interpolation]:
    """Each view's filter for (..., H, W, channels). None blends a mask's labels unasked."""
    chosen = [view.filter for view in views]
    if all(one.filter == "nearest" or (field.is_named and one.interpolation) for one in views):
        return chosen
    choice = (
        f"decode(image={{{field.name!r}: crop.nearest(), ...}}) keeps a mask's values. To blend "
        "them, name the field there with a transform that is given interpolation='bilinear'"
    )
    if labels.is_named_mask(field.name, pixels):
        raise SampleError("the transform would blend this mask's labels into new values", choice)
    if labels.look_like_labels(pixels, beside_image=field.beside_image):
        notice(f"{field.name!r} looks like a mask, so it takes the nearest pixel. {choice}")
        return ["nearest"] * len(views)
    return chosen
