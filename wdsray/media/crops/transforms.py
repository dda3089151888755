"""Transforms that are fused with decoding. Each is a pure function of the bytes and a seed."""

from __future__ import annotations

import hashlib
import math
import random
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, Self

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, WdsrayError
from wdsray.media.crops.render import ImageField, render_views
from wdsray.media.crops.resize import Interpolation, Region

_DEFAULT_LIMITS = Limits()
_DRAWS = struct.Struct("<23I")  # two for each of ten tries, the position and the flip


@dataclass(frozen=True)
class Transform(ABC):
    """Decodes a region of an image and resizes it with an antialiased filter."""

    size: int | tuple[int, int] | None = None
    _: KW_ONLY
    draft: bool = False
    interpolation: Interpolation | None = None
    depth: Literal[8, "keep"] | None = None
    box: bool = False
    draws: ClassVar[bool] = True  # Whether `region` depends on the seed.
    scales: ClassVar[bool] = True  # If not, `region` has the output's size and may pass the edge.

    def __post_init__(self) -> None:
        sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        fits = len(sides) == 2 and all(isinstance(n, Integral) and n > 0 for n in sides)
        if self.size is not None and not fits:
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

    def sized(self, shape: tuple[int, int]) -> Self:
        """The transform for a batch of this height and width. One that has a size keeps it."""
        return self if self.size else replace(self, size=shape)

    @property
    def shape(self) -> tuple[int, int]:
        """The output's height and width."""
        if self.size is None:
            raise WdsrayError(
                f"{type(self).__name__}() has no size, and only the batches of batch_by_shape() "
                f"give it one.\nFix: give a size, as in {type(self).__name__}(224). With buckets, "
                "put with_column() and stats() before this decode(), and look at batches[i]"
            )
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
        size: The output's side, or its (height, width). By default, that of `batch_by_shape`.
        scale: The least and the most of the image's area that a crop covers.
        ratio: The range of the crop's width over its height. Without a `size`, it is a multiple
            of the batch's own ratio.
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

    def sized(self, shape: tuple[int, int]) -> Self:
        narrow, wide = (ratio * shape[1] / shape[0] for ratio in self.ratio)
        return self if self.size else replace(self, size=shape, ratio=(narrow, wide))

    def region(self, width: int, height: int, seed: int) -> Region:
        across, down, coin, *tries = _draws(seed)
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
        size: The output's side, or its (height, width). By default, that of `batch_by_shape`.
        resize: The length that the shorter side is scaled to. By default the image is scaled to
            just cover `size`. `CenterCrop(224, resize=256)` is the usual ImageNet evaluation.
        interpolation, depth, box, draft: As in `RandomResizedCrop`.
    """

    resize: int | None = None
    draws: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resize is None:
            return
        if self.size is None:
            raise self._refuse("resize", "a size too, or None")
        side = max(self.shape)
        if not (isinstance(self.resize, int) and self.resize >= side):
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


@dataclass(frozen=True, kw_only=True)
class Crop(Transform):
    """Cut out `size` pixels as they are, without scaling. Beyond the image's edge they are 0.

    Example:
        >>> around = wdsray.image.Crop(32, center=("x", "y"), depth="keep")
        >>> patches = samples.decode(image=wdsray.image.Crop(4, random=True))

    Args:
        size: The output's side, or its (height, width).
        center: Two columns with each sample's x and y in pixels, such as a cell's centroid. The
            nearest pixel lands at `[height // 2, width // 2]`. By default, the image's centre.
        random: Take a random place within the image.
        depth, box: As in `RandomResizedCrop`.
    """

    center: tuple[str, str] | None = None
    random: bool = False
    scales: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.center is not None:
            names = tuple(self.center) if isinstance(self.center, tuple | list) else ()
            if len(names) != 2 or not all(isinstance(name, str) and name for name in names):
                raise self._refuse("center", "the names of two columns, such as ('x', 'y')")
            object.__setattr__(self, "center", names)
        if self.random not in (True, False) or (self.random and self.center):
            raise self._refuse("random", "False with a center, and otherwise True or False")

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self.random

    def region(self, width: int, height: int, seed: int) -> Region:
        if self.center:
            raise WdsrayError("Crop(center=...) reads columns, so it works only in decode(image=)")
        h, w = self.shape
        if not self.random:
            left, top = (width - w) // 2, (height - h) // 2
        else:  # An image that is too small lies anywhere within the crop.
            across, down, *_ = _draws(seed)
            left = min(width - w, 0) + (across * (abs(width - w) + 1) >> 32)
            top = min(height - h, 0) + (down * (abs(height - h) + 1) >> 32)
        return Region(left, top, left + w, top + h)

    def around(self, columns: Mapping[str, Any], width: int, height: int) -> Region:
        """The region around a sample's centre, in a `width` x `height` image."""
        assert self.center
        x, y = map(columns.get, self.center)
        if not (isinstance(x, int | float) and isinstance(y, int | float)) or x != x or y != y:
            raise SampleError(
                f"its centre {self.center} is ({x!r}, {y!r}), which is not two numbers",
                "mend the table, or leave such rows out with where()",
            )
        if not (-0.5 <= x < width and -0.5 <= y < height):
            raise SampleError(
                f"its centre {self.center} is ({x}, {y}), outside the image, which is {width} "
                f"wide and {height} high",
                "give x across and then y down, in this image's pixels, counted from 0",
            )
        h, w = self.shape
        left, top = math.floor(x + 0.5) - w // 2, math.floor(y + 0.5) - h // 2
        return Region(left, top, left + w, top + h)


def _draws(seed: int) -> tuple[int, ...]:
    """Hashing gives independent draws for neighbouring seeds, and needs no generator set up."""
    digest = hashlib.shake_128((int(seed) % 2**64).to_bytes(8, "little")).digest(_DRAWS.size)
    return _DRAWS.unpack(digest)


def _is_range(pair: Any) -> bool:
    numbers = isinstance(pair, tuple | list) and all(isinstance(n, Real) for n in pair)
    return numbers and len(pair) == 2 and 0 < pair[0] <= pair[1] < math.inf
