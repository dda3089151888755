"""Transforms that are fused with decoding. Each is a pure function of the bytes and a seed."""

from __future__ import annotations

import hashlib
import math
import random
import struct
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media.crops.render import ImageField, render_views
from wdsray.media.crops.resize import Interpolation, Region

_DEFAULT_LIMITS = Limits()
_DRAWS = struct.Struct("<23I")  # two for each of ten tries, the position and the flip


@dataclass(frozen=True)
class Transform(ABC):
    """Decodes a region of an image and resizes it with an antialiased filter."""

    size: int | tuple[int, int]
    _: KW_ONLY
    draft: bool = False
    interpolation: Interpolation | None = None
    depth: Literal[8, "keep"] | None = None
    box: bool = False
    draws: ClassVar[bool] = True  # Whether `region` depends on the seed.

    def __post_init__(self) -> None:
        sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        if len(sides) != 2 or not all(isinstance(n, Integral) and n > 0 for n in sides):
            raise self._refuse("size", "a whole number above 0, or (height, width)")
        if isinstance(self.size, list):
            object.__setattr__(self, "size", tuple(self.size))
        if self.interpolation not in (None, "bilinear", "bicubic", "nearest"):
            raise self._refuse("interpolation", "'bilinear', 'bicubic' or 'nearest'")
        if self.depth not in (None, 8, "keep"):
            raise self._refuse("depth", "8 or 'keep'")
        if self.box not in (True, False):
            raise self._refuse("box", "True or False")

    def nearest(self) -> Self:
        """The same crop for a mask. It keeps the mask's values, dtype and shape (H, W).

        A palette image gives its indexes. A mask must have the proportions of its image.

        Example:
            >>> crop = wdsray.image.RandomResizedCrop(64, flip=True)
            >>> pairs = samples.decode(image={"jpg": crop, "mask.png": crop.nearest()})

        Returns:
            A transform that takes the nearest pixel and blends none.
        """
        return replace(self, interpolation="nearest", depth="keep")

    @property
    def shape(self) -> tuple[int, int]:
        """The output's height and width."""
        return self.size if isinstance(self.size, tuple) else (self.size, self.size)

    @property
    def filter(self) -> Interpolation:
        """The interpolation for a picture."""
        return self.interpolation or "bilinear"

    @abstractmethod
    def region(self, width: int, height: int, seed: int) -> Region:
        """The part of a `width` x `height` image that the output shows."""

    def __call__(
        self,
        data: bytes,
        seed: int | None = None,
        *,
        limits: Limits = _DEFAULT_LIMITS,
        grey: bool = False,
        upright: bool = True,
    ) -> np.ndarray:
        """Transform one encoded image.

        Example:
            >>> pixels = wdsray.image.CenterCrop(224)(jpeg_bytes)

        Args:
            data: The file's bytes.
            seed: By default one is drawn from Python's global generator, which `map` seeds.
            limits: Sizes above which the image is refused.
            grey: Give (H, W) in place of RGB.
            upright: Turn the image as its file says, before it is cropped.

        Returns:
            uint8 RGB (H, W, 3), or with `depth="keep"` the stored dtype and channels.
        """
        if seed is None:
            seed = random.getrandbits(64) if self.draws else 0
        field = ImageField(upright=upright, is_named=True)
        return render_views([self], data, [seed], limits, grey, field)[0]

    def _refuse(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{type(self).__name__}({name}={getattr(self, name)!r}): give {wanted}")


@dataclass(frozen=True, kw_only=True)
class RandomResizedCrop(Transform):
    """A random crop, resized to `size`. Crops are distributed as torchvision's are.

    Example:
        >>> train = samples.decode(image=wdsray.image.RandomResizedCrop(224, flip=True))

    Args:
        size: The output's side, or its (height, width).
        scale: The least and the most of the image's area that a crop covers.
        ratio: The range of the crop's width over its height.
        flip: Mirror half of the images from left to right.
        interpolation: "bilinear" (the default), "bicubic" or "nearest".
        depth: "keep" gives the stored dtype, in any number of channels. The default is uint8 RGB,
            and refuses a deep image of which that would leave little. 8 refuses none.
        box: Add the field `<field>.box`: the crop's left, top, right and bottom in the
            upright image, and 1 if it is flipped.
        draft: Let the JPEG decoder scale down by 2, 4 or 8 first. That is faster on large
            photographs, but no longer within 2 grey levels of Pillow.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_range(self.scale) or self.scale[1] > 1:
            raise self._refuse("scale", "(low, high) with 0 < low <= high <= 1")
        if not _is_range(self.ratio):
            raise self._refuse("ratio", "(low, high) with 0 < low <= high")
        if self.flip not in (True, False):
            raise self._refuse("flip", "True or False")
        object.__setattr__(self, "scale", tuple(self.scale))
        object.__setattr__(self, "ratio", tuple(self.ratio))

    def region(self, width: int, height: int, seed: int) -> Region:
        # Hashing gives independent draws for neighbouring seeds, and needs no generator set up.
        digest = hashlib.shake_128((int(seed) % 2**64).to_bytes(8, "little")).digest(_DRAWS.size)
        across, down, coin, *tries = _DRAWS.unpack(digest)
        (least, most), (narrow, wide) = self.scale, self.ratio
        for first, second in zip(tries[::2], tries[1::2], strict=True):
            area = width * height * (least + (most - least) * first / 2**32)
            ratio = narrow * (wide / narrow) ** (second / 2**32)
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                left, top = across * (width - w + 1) >> 32, down * (height - h + 1) >> 32
                break
        else:  # the largest central crop of an allowed ratio
            w = max(min(width, round(height * wide)), 1)
            h = max(min(height, round(width / narrow)), 1)
            left, top = (width - w) // 2, (height - h) // 2
        return Region(left, top, left + w, top + h, flip=self.flip and coin < 2**31)


@dataclass(frozen=True, kw_only=True)
class CenterCrop(Transform):
    """Scale the image, keeping its proportions, and take the central `size`.

    Example:
        >>> val = samples.decode(image=wdsray.image.CenterCrop(224, resize=256))

    Args:
        size: The output's side, or its (height, width).
        resize: The length that the shorter side is scaled to. By default the image is scaled to
            just cover `size`. `CenterCrop(224, resize=256)` is the usual ImageNet evaluation.
        interpolation, depth, box, draft: As in `RandomResizedCrop`.
    """

    resize: int | None = None
    draws: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        side = max(self.shape)
        if self.resize is not None and not (isinstance(self.resize, int) and self.resize >= side):
            raise self._refuse("resize", f"a whole number of at least {side}, or None")

    def region(self, width: int, height: int, seed: int) -> Region:
        h, w = self.shape
        if self.resize:
            new, old = self.resize, min(width, height)
        else:
            new, old = (w, width) if w * height >= h * width else (h, height)
        full_w, full_h = width * new // old, height * new // old
        left, top = round((full_w - w) / 2), round((full_h - h) / 2)
        return Region(
            left * width / full_w,
            top * height / full_h,
            (left + w) * width / full_w,
            (top + h) * height / full_h,
            blend=True,
        )


def _is_range(pair: Any) -> bool:
    numbers = isinstance(pair, tuple | list) and all(isinstance(n, Real) for n in pair)
    return numbers and len(pair) == 2 and 0 < pair[0] <= pair[1] < math.inf
