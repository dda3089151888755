"""Decodes one field with one transform, or with a list of them for several views."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.common.seeds import for_codecs
from wdsray.media.crops.render import render_views, size_of
from wdsray.media.crops.transforms import Transform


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
    field: str = "image"

    @cached_property
    def views(self) -> tuple[Transform, ...]:
        return (self.option,) if isinstance(self.option, Transform) else self.option

    @cached_property
    def fuses(self) -> bool:
        """Whether a `Renderer` can make all the views."""
        return not self._overridden and not any(view.depth == "keep" for view in self.views)

    @cached_property
    def _overridden(self) -> bool:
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
        if not self._overridden:
            return render_views(self.views, data, seeds, self.limits, grey, self.field)
        pairs = zip(self.views, seeds, strict=True)
        return [view(data, seed, limits=self.limits, grey=grey) for view, seed in pairs]

    def value(self, pixels: list[np.ndarray], data: bytes, seed: int) -> Any:
        """The field's value, from the arrays of its views."""
        if not self._has_boxes:
            return self._one_or_all(pixels)
        return self.boxed(pixels, size_of(data), seed)

    def boxed(self, pixels: list[np.ndarray], size: tuple[int, int], seed: int) -> Any:
        """Like `value`, for a source whose width and height are known."""
        if not self._has_boxes:
            return self._one_or_all(pixels)
        pairs = zip(self.views, view_seeds(seed, len(self.views)), strict=True)
        boxes = [np.array(view.region(*size, seed)[:5], np.float32) for view, seed in pairs]
        return Boxed(self._one_or_all(pixels), self._one_or_all(boxes))

    def _one_or_all(self, values: list[np.ndarray]) -> Any:
        return values[0] if isinstance(self.option, Transform) else Views(values)


def view_seeds(seed: int, count: int) -> list[int]:
    """A seed for each view. The first is the sample's own, which a single transform gets."""
    seeds = [int(seed)]
    for _ in range(count - 1):
        seeds.append(for_codecs(seeds[-1]))
    return seeds
