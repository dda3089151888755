"""Turns a batch's images into the floats that models take."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from functools import cache, lru_cache
from numbers import Real
from typing import Any, Literal

import numpy as np

from wdsray.common import checks
from wdsray.errors import WdsrayError, examples, warn
from wdsray.media.imaging.labels import has_mask_name
from wdsray.media.values import kind_of

# A picture with its channels last or first, something else, or what the user's code has made.
Layout = Literal["HWC", "CHW", "other", "unknown"]
_MOST_TELLING: tuple[Layout, ...] = ("CHW", "HWC", "other", "unknown")


def layout_by_name(name: Any) -> Layout:
    """What a field is, going by its extension."""
    if has_mask_name(str(name)):
        return "other"
    kind = kind_of(str(name))
    return "HWC" if kind in ("image", "video") else "other" if kind else "unknown"


def telling(layouts: Iterable[Layout]) -> Layout:
    """The layout of a field that has several possible origins."""
    return min(layouts, key=_MOST_TELLING.index)


class Normalize:
    """Makes images float (B, C, H, W) with `(x - mean) / std`, after the move to the device.

    Images cross to the device as integers, which is a quarter of the bytes for uint8. Video
    becomes (B, T, C, H, W), and each of a list of views is normalised.

    Example:
        >>> imagenet = wdsray.image.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        >>> loader = batches.loader(image_format=imagenet)

    Args:
        mean: A number for each channel, or one for all.
        std: The same.
        scale: First divide uint8 by 255 and uint16 by 65,535, as torchvision does. Without it,
            `mean` and `std` are in the stored units.
        fields: The names, or the places in a tuple, of the images. By default they are the fields
            that were decoded as images or video, and whose channels fit `mean`. Masks and arrays
            are left alone. If a `map` has left none of those fields, its uint8 and uint16 images
            are taken.
        dtype: The result's torch dtype, by default float32.
    """

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        *,
        scale: bool = True,
        fields: str | int | Sequence[str | int] | None = None,
        dtype: Any = None,
    ) -> None:
        self.mean, self.std = _numbers("mean", mean), _numbers("std", std)
        if min(self.std) <= 0:
            raise ValueError(f"Normalize(std={std!r}): give numbers above 0")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ValueError("Normalize(): give as many numbers in mean as in std")
        self.scale, self.dtype = checks.one_of("scale", scale, (True, False)), dtype
        self.fields = (fields,) if isinstance(fields, str | int) else fields
        self._channels = max(len(self.mean), len(self.std))
        self._warned = False
        self._layout: Callable[[Any], Layout] = layout_by_name

    def with_layouts(self, layout: Callable[[Any], Layout]) -> Normalize:
        """A copy for a loader, which can tell what each field of its batches is."""
        informed = copy.copy(self)
        informed._layout = cache(layout)
        return informed

    def __call__(self, batch: Any) -> Any:
        """A copy of a batch of tensors, with its images normalised."""
        if isinstance(batch, MutableMapping):
            changed = copy.copy(batch)
            changed.update(self._images(batch))
            return changed
        if not isinstance(batch, tuple | list):
            return self._images({0: batch}).get(0, batch)
        columns = dict(enumerate(batch))
        items = (columns | self._images(columns)).values()
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)

    def _images(self, columns: Mapping[Any, Any]) -> dict[Any, Any]:
        names = self._find(columns) if self.fields is None else self.fields
        found = {n: self._normalized(n, columns[n]) for n in names if columns.get(n) is not None}
        if not found and not self._warned and not any(map(_is_lists, columns.values())):
            self._warned = True
            warn(
                f"Normalize found no images among {examples(columns, 12)}. It takes decoded images "
                "of one size, with a channel for each number in mean. Name others with fields="
            )
        return found

    def _find(self, columns: Mapping[Any, Any]) -> list[Any]:
        names = [name for name in columns if self._layout(name) in ("HWC", "CHW")]
        if not any(_image_shape(_one_as_batch(columns[name])) for name in names):
            unknown = (name for name in columns if self._layout(name) == "unknown")
            names = [name for name in unknown if not _is_float(columns[name])]
        firsts = {name: _one_as_batch(columns[name]) for name in names}
        shapes = {name: _image_shape(self._channels_last(name, firsts[name])) for name in names}
        fitting = (self._channels,) if self._channels > 1 else range(1, 65)
        found = [n for n, shape in shapes.items() if len(shape) in (4, 5) and shape[-1] in fitting]
        grey = [name for name, shape in shapes.items() if len(shape) == 3]
        return found or (grey if len(grey) == self._channels == 1 else [])

    def _channels_last(self, name: Any, images: Any) -> Any:
        is_first = self._layout(name) == "CHW" and getattr(images, "ndim", 0) > 3
        return images.movedim(-3, -1) if is_first else images

    def _normalized(self, name: Any, images: Any) -> Any:
        import torch

        if isinstance(images, list) and _image_shape(images):
            return [self._normalized(name, view) for view in images]
        if _is_lists(images):
            return [[self._normalized(name, one[None])[0] for one in own] for own in images]
        images = self._channels_last(name, images)
        if isinstance(images, torch.Tensor) and images.ndim == 3:
            images = images[..., None]
        shape = tuple(getattr(images, "shape", ()))
        if len(shape) < 4 or self._channels not in (1, shape[-1]):
            raise WdsrayError(
                f"Normalize needs {name!r} to have shape (B, H, W, {self._channels}), but it is "
                f"{shape or 'no tensor'}. Give all images one size, as with wdsray.image.CenterCrop"
            )
        full = {torch.uint8: 255, torch.uint16: 65535}.get(images.dtype, 1) if self.scale else 1
        if full > 1 and max(self.mean) > 1:
            raise WdsrayError(
                f"Normalize scales {name!r} to between 0 and 1, but mean={self.mean} lies above "
                "that. If mean and std are in the stored units, pass scale=False"
            )
        mean, std = (
            _per_channel(images.device, numbers, full) for numbers in (self.mean, self.std)
        )
        layout = torch.contiguous_format
        floats = images.movedim(-1, -3).to(torch.float32, copy=True, memory_format=layout)
        return floats.sub_(mean).div_(std).to(self.dtype or torch.float32)


@lru_cache(64)
def _per_channel(device: Any, numbers: tuple[float, ...], factor: int) -> Any:
    """A (C, 1, 1) tensor. It is cached, since a copy to a GPU waits for all queued work."""
    import torch

    return torch.tensor([number * factor for number in numbers], device=device).view(-1, 1, 1)


def _numbers(name: str, value: Any) -> tuple[float, ...]:
    found = np.atleast_1d(np.asarray(value)).tolist()
    if not found or not all(isinstance(n, Real) and math.isfinite(n) for n in found):
        raise ValueError(f"Normalize({name}={value!r:.80}): give a number, or one for each channel")
    return tuple(map(float, found))


def _is_lists(column: Any) -> bool:
    """Whether each sample has a list of tensors, as `select(images="*.jpg")` gives."""
    if not isinstance(column, list) or not all(isinstance(own, list) for own in column):
        return False
    return all(hasattr(item, "movedim") for own in column for item in own)


def _one_as_batch(column: Any) -> Any:
    """A column as it is, or the first image of its lists as a batch of one."""
    if not _is_lists(column):
        return column
    return next((item[None] for own in column for item in own), None)


def _is_float(column: Any) -> bool:
    first = column[0] if isinstance(column, list) and column else column
    return hasattr(first, "is_floating_point") and first.is_floating_point()


def _image_shape(column: Any) -> tuple[int, ...]:
    """The shape of a tensor of an image's dtype, or of the first of several views; else ()."""
    import torch

    if isinstance(column, list):
        shapes = list(map(_image_shape, column))
        return shapes[0] if shapes and all(len(shape) > 3 for shape in shapes) else ()
    if not isinstance(column, torch.Tensor):
        return ()
    is_image = column.is_floating_point() or column.dtype in (torch.uint8, torch.uint16)
    return tuple(column.shape) if is_image else ()
