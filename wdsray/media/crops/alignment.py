"""Keeps the fields that one crop moves aligned: an image, and its masks and arrays."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from wdsray.common.field_names import list_name
from wdsray.errors import SampleError
from wdsray.media.crops.cropper import Cropper
from wdsray.media.imaging import labels
from wdsray.media.values import kind_of

_MAP_NAME = re.compile(
    r"depth|disparity|normals?(?![a-z])|flow(?![a-z])|matte|alpha", re.IGNORECASE
)

Size = tuple[int, int]  # Width and height.


class Cropped(NamedTuple):
    """A field of one sample. `stored_as` is the name that gives its type."""

    cropper: Cropper
    stored_as: str
    size: Size


def align(fields: Mapping[Any, Cropped]) -> dict[Any, Cropper]:
    """Croppers for those of a sample's fields that depend on another.

    A mask or an array must have the proportions of an image that the same crop moves. Pictures need
    not fit each other, since a sample may hold unrelated ones, as the items of one list are.
    """
    croppers = {}
    for name, field in fields.items():
        others = [
            other
            for other_name, other in fields.items()
            if list_name(other_name) != list_name(name) and other.cropper.moves_like(field.cropper)
        ]
        images = [other for other in others if _rank(other) < _rank(field)]
        if images and all(image.size != field.size for image in images):
            best = min(map(_rank, images))
            images = [image for image in images if _rank(image) == best]
            scaled = [one for one in images if _is_scaled(field.size, one.size)]
            if not (scaled and field.cropper.views[0].scales):
                raise _misfit(field, images[0])
            croppers[name] = field.cropper.following(scaled[0].size)
        elif any(other.size == field.size for other in others):
            beside = field.cropper.field._replace(beside_image=True)
            croppers[name] = replace(field.cropper, field=beside)
    return croppers


def describes_image(field: str) -> bool:
    """Whether the name is that of a mask, or of a map such as one of depths."""
    return labels.has_mask_name(field) or bool(_MAP_NAME.search(field))


def _rank(field: Cropped) -> int:
    """Low for a picture, and high for what describes one. The higher follows the lower."""
    view, name = field.cropper.views[0], field.cropper.field.name
    is_mask = view.filter == "nearest" or labels.has_mask_name(name)
    is_map = kind_of(field.stored_as) == "npy" or _MAP_NAME.search(name)
    return 4 * is_mask + 2 * bool(is_map) + (view.depth == "keep")


def _is_scaled(one: Size, other: Size) -> bool:
    """Whether one scale, and rounding, makes both sides of the smaller from the larger."""
    (width, height), (across, down) = sorted([one, other])
    return width < across and height < down and abs(width * down - height * across) < across + down


def _misfit(field: Cropped, image: Cropped) -> SampleError:
    (width, height), (across, down) = field.size, image.size
    if kind_of(field.stored_as) == "npy":
        fix = "store the array with its image's rows and columns first: (H, W) or (H, W, channels)"
    elif not field.cropper.views[0].scales:
        fix = "Crop never scales, so store it at the size of its image"
    else:
        fix = "store it in the proportions of its image"
    if (height, width) == image.size and image.cropper.field.upright:
        fix += ". If the image has an orientation tag that this ignores, pass decode(upright=False)"
    return SampleError(
        f"it is {width} wide and {height} high, but {image.stored_as!r} is {across} wide and "
        f"{down} high, so one crop cannot move both",
        f"{fix}. If the two are unrelated, crop each in a decode() of its own",
        field=field.stored_as,
    )
