"""Decodes one field with one transform, or with a list of them for several views."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.caching import cached_property
from wdsray.common.limits import Limits
from wdsray.common.seeds import for_codecs
from wdsray.media.crops.render import ANY_IMAGE, ImageField, render_views, size_of
from wdsray.media.crops.resize import Region
from wdsray.media.crops.transforms import Crop, Transform


class Views(list[Any]):
    """A sample's value for each view. In a batch, each view is collated by itself."""


class Boxed(NamedTuple):
    """Pixels, and what becomes the field `<field>.box`."""

    pixels: Any
    box: Any


@dataclass(frozen=True, eq=False)
class Cropper:
    """A field's decoder: a function of its bytes and the sample's seed."""

    option: Transform | tuple[Transform, ...]
    limits: Limits
    field: ImageField = ANY_IMAGE

    @cached_property
    def views(self) -> tuple[Transform, ...]:
        return (self.option,) if isinstance(self.option, Transform) else self.option

    @cached_property
    def fuses(self) -> bool:
        """Whether a `Renderer` can make all the views."""
        return not self.is_overridden and all(v.scales and v.depth != "keep" for v in self.views)

    @cached_property
    def centred(self) -> bool:
        """Whether columns place a view."""
        return any(isinstance(view, Crop) and view.center for view in self.views)

    @cached_property
    def is_overridden(self) -> bool:
        """Whether a view is of a user's subclass that has its own `__call__`."""
        return any(type(view).__call__ is not Transform.__call__ for view in self.views)

    @cached_property
    def _has_boxes(self) -> bool:
        return any(view.box for view in self.views)

    def __call__(self, data: bytes, seed: int, joined: Any = None) -> Any:
        return self.value(self.arrays(data, seed), data, seed)

    def arrays(self, data: bytes, seed: int, *, grey: bool = False) -> list[np.ndarray]:
        """An array for each view. With `grey`, 8-bit views have one channel and no axis for it."""
        seeds = view_seeds(seed, len(self.views))
        if not self.is_overridden:
            return render_views(self.views, data, seeds, self.limits, grey, self.field)
        pairs = zip(self.views, seeds, strict=True)
        options: dict[str, Any] = {} if self.field.upright else {"upright": False}
        return [view(data, seed, limits=self.limits, grey=grey, **options) for view, seed in pairs]

    def moves_like(self, other: Cropper) -> bool:
        """Whether both take the same regions, whatever size and filter they give them."""
        pairs = zip(self._edges, other._edges, strict=True)
        return self._edges == other._edges or all(abs(one - two) < 48 for one, two in pairs)

    @cached_property
    def _edges(self) -> list[float]:
        """Those of some regions in an image of 1280 x 960."""
        return [edge for seed in range(4) for edge in self.views[0].region(1280, 960, seed)[:4]]

    def following(self, image_size: tuple[int, int]) -> Cropper:
        """For a field that is a scaled copy of an image: it shows the regions that that shows."""
        if self.is_overridden:
            return self
        views = tuple(_Following.of(view, image_size) for view in self.views)
        return replace(self, option=views[0] if isinstance(self.option, Transform) else views)

    def value(self, pixels: list[np.ndarray], data: bytes, seed: int) -> Any:
        """The field's value, from the arrays of its views."""
        if not self._has_boxes:
            return self._one_or_all(pixels)
        return self.boxed(pixels, size_of(data, self.field.upright), seed)

    def boxed(self, pixels: list[np.ndarray], size: tuple[int, int], seed: int) -> Any:
        """Like `value`, for a source whose width and height are known."""
        if not self._has_boxes:
            return self._one_or_all(pixels)
        pairs = zip(self.views, view_seeds(seed, len(self.views)), strict=True)
        return self.with_boxes(pixels, [view.region(*size, seed) for view, seed in pairs])

    def with_boxes(self, pixels: list[np.ndarray], regions: list[Region]) -> Any:
        """Like `value`, for views whose regions are known."""
        if not self._has_boxes:
            return self._one_or_all(pixels)
        boxes = [np.array(region[:5], np.float32) for region in regions]
        return Boxed(self._one_or_all(pixels), self._one_or_all(boxes))

    def _one_or_all(self, values: list[np.ndarray]) -> Any:
        return values[0] if isinstance(self.option, Transform) else Views(values)


@dataclass(frozen=True, kw_only=True)
class _Following(Transform):
    """The region that `crop` takes from an image of `image_size`, at another scale."""

    crop: Transform
    image_size: tuple[int, int]

    @classmethod
    def of(cls, crop: Transform, image_size: tuple[int, int]) -> _Following:
        options = {field.name: getattr(crop, field.name) for field in fields(Transform)}
        return cls(**options, crop=crop, image_size=image_size)

    def region(self, width: int, height: int, seed: int) -> Region:
        left, top, right, bottom, flip, _ = self.crop.region(*self.image_size, seed)
        across, down = self.image_size
        box = (
            left * width / across,
            top * height / down,
            right * width / across,
            bottom * height / down,
        )
        return Region(*box, flip, blend=True)


def view_seeds(seed: int, count: int) -> list[int]:
    """A seed for each view. The first is the sample's own, which a single transform gets."""
    seeds = [int(seed)]
    for _ in range(count - 1):
        seeds.append(for_codecs(seeds[-1]))
    return seeds
