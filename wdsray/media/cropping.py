"""Decodes one field with one transform, or with a list of them for several views."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media import arrays, images, losses, tiff
from wdsray.media.crops import Transform
from wdsray.media.views import Views, view_seeds


class Boxed(NamedTuple):
    """Pixels, and what becomes the field `<field>.box`."""

    pixels: Any
    box: Any


@dataclass(frozen=True, eq=False)
class Cropper:
    """A field's decoder: a function of its bytes and the sample's seed."""

    option: Transform | tuple[Transform, ...]
    limits: Limits
    field: str = "image"

    @cached_property
    def views(self) -> tuple[Transform, ...]:
        return (self.option,) if isinstance(self.option, Transform) else self.option

    @cached_property
    def fuses(self) -> bool:
        """Whether a `Renderer` makes all the views."""
        return all(map(_is_ours, self.views)) and not any(v.depth == "keep" for v in self.views)

    @cached_property
    def _boxes(self) -> bool:
        return any(view.box for view in self.views)

    def __call__(self, data: bytes, seed: int, joined: Any = None) -> Any:
        return self.value(self.arrays(data, seed), data, seed)

    def arrays(self, data: bytes, seed: int, *, grey: bool = False) -> list[np.ndarray]:
        """An array for each view. With `grey`, 8-bit views have one channel and no axis for it."""
        seeds = view_seeds(seed, len(self.views))
        if all(map(_is_ours, self.views)):
            return cropped(self.views, data, seeds, self.limits, grey, self.field)
        pairs = zip(self.views, seeds, strict=True)
        return [view(data, seed, limits=self.limits, grey=grey) for view, seed in pairs]

    def value(self, pixels: list[np.ndarray], data: bytes, seed: int) -> Any:
        """The field's value, from the arrays of its views."""
        if not self._boxes:
            return self._shaped(pixels)
        return self.boxed(pixels, size_of(data), seed)

    def boxed(self, pixels: list[np.ndarray], size: tuple[int, int], seed: int) -> Any:
        """The same, given the source's width and height."""
        if not self._boxes:
            return self._shaped(pixels)
        pairs = zip(self.views, view_seeds(seed, len(self.views)), strict=True)
        boxes = [np.array(view.region(*size, seed)[:5], np.float32) for view, seed in pairs]
        return Boxed(self._shaped(pixels), self._shaped(boxes))

    def _shaped(self, values: list[np.ndarray]) -> Any:
        return values[0] if isinstance(self.option, Transform) else Views(values)


def cropped(
    views: Sequence[Transform],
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
        some = [views[n] for n in numbers], [seeds[n] for n in numbers]
        if keeps:
            made = _kept(*_stored(data, limits, is_mask), *some, field)
        else:
            made = _eight_bit(data, *some, limits, grey, field)
        found.update(zip(numbers, made, strict=True))
    return [found[number] for number in range(len(views))]


def size_of(data: bytes) -> tuple[int, int]:
    """The width and height of an image, or of an array that stands for one."""
    if not data.startswith(arrays.NPY_MAGIC):
        return images.header(data)[:2]
    height, width = arrays.npy_header(data)[0][:2]
    return width, height


def _is_ours(view: Transform) -> bool:
    return type(view).__call__ is Transform.__call__


def _eight_bit(
    data: bytes, views: list[Transform], seeds: list[int], limits: Limits, grey: bool, field: str
) -> list[np.ndarray]:
    from wdsray.media.render import Renderer  # The resizer imports Pillow.

    if data.startswith(arrays.NPY_MAGIC):
        fix = "give the transform depth='keep', or use its nearest() for a mask"
        raise SampleError("an array has no one right 8-bit RGB form", fix)
    outs = [np.empty((*view.shape, 1 if grey else 3), np.uint8) for view in views]
    renderer = Renderer(views, outs[0].shape[2], limits, field)
    renderer.render(renderer.prepare(data, seeds), outs)
    return [out[..., 0] for out in outs] if grey else outs


def _stored(data: bytes, limits: Limits, is_mask: bool) -> tuple[np.ndarray, int]:
    """The values as stored, and the axis of their rows."""
    if data.startswith(arrays.NPY_MAGIC):
        array = arrays.from_npy(data, limits, allow_pickle=False)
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
    # The header counts a palette's colours, so a mask's indexes have no axis where it has one.
    axes = [n for n in range(array.ndim) if array.shape[n : n + 2] == (height, width)]
    return array, next((n for n in axes if np.prod(array.shape[n + 2 :]) == channels), axes[-1])


def _kept(
    array: np.ndarray, rows: int, views: list[Transform], seeds: list[int], field: str
) -> list[np.ndarray]:
    from wdsray.media.resize import resize_exactly

    before, (height, width), after = np.split(array.shape, [rows, rows + 2])
    planes = array.reshape(np.prod(before), height, width, np.prod(after))
    outs = [
        resize_exactly(planes, view, view.region(int(width), int(height), seed))
        for view, seed in zip(views, seeds, strict=True)
    ]
    if array.dtype.kind != "f":
        losses.check_labels(field, planes, outs[0], views[0])
    return [out.reshape(*before, *out.shape[1:3], *after) for out in outs]
