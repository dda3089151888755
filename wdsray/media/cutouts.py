"""Decodes the pieces of large images, cells and tiles, by cutting them out of the whole."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.field_names import FieldName
from wdsray.errors import SampleError, WdsrayError, wrap_error
from wdsray.media import sharing, values
from wdsray.media.crops.alignment import describes_image
from wdsray.media.crops.cropper import Cropper, view_seeds
from wdsray.media.crops.render import Pixels, render_whole, whole_image
from wdsray.media.crops.resize import Region
from wdsray.media.crops.transforms import Crop, Transform
from wdsray.media.decoder import Decoder, stack_channels

Size = tuple[int, int]  # Width and height.


class Tile(NamedTuple):
    """A `region` of the image in the stored `field`, whose whole is of that `size`.

    The fields in `own` may have the tile's size already, as predictions that were attached do.
    """

    field: FieldName
    region: Region
    size: Size
    own: frozenset[str]

    def is_cut(self, field: str, size: tuple[int, ...]) -> bool:
        """Whether an image of this width and height is the tile itself."""
        left, top, right, bottom = self.region[:4]
        return field in self.own and size == (right - left, bottom - top) != self.size


def cut_out(
    decoder: Decoder,
    fields: Mapping[Any, tuple[str, sharing.Files]],
    seed: int,
    joined: Mapping[str, Any],
    tile: Tile | None,
) -> dict[Any, Any]:
    """The values of those of a sample's fields that are tiled, cut around a centre, or shared.

    Args:
        decoder: How to decode them.
        fields: By each field's name now, its name in the shard and its files.
        seed: The sample's.
        joined: Its values from tables, among them the centres.
        tile: The part of its images that it stands for.
    """
    made: dict[Any, Any] = {}
    first: tuple[str, Size] | None = tile and (tile.field.text, tile.size)
    for name, (field, files) in fields.items():
        try:
            if cropper := decoder.cropper_for(field, name):
                if tile or cropper.centred:
                    wholes = [_whole(cropper, view, field, files) for view in cropper.views]
                    first = first or (field, wholes[0].size)
                    is_cut = tile and tile.is_cut(field, wholes[0].size)
                    if wholes[0].size != first[1] and not is_cut:
                        raise _misfit(field, wholes[0].size, *first)
                    made[name] = _views(cropper, wholes, seed, joined, None if is_cut else tile)
            elif tile and decoder.gives_array(field, name, custom=True):
                made[name] = _tiled(_decoded(decoder, field, name, files, seed), field, tile)
            elif sharing.is_shared(files) and decoder.gives_array(field, name):
                made[name] = copy.deepcopy(_decoded(decoder, field, name, files, seed))
        except Exception as error:
            raise wrap_error(error, "decoding", field) from None
    return made


def _decoded(decoder: Decoder, field: str, name: Any, files: sharing.Files, seed: int) -> Any:
    """The whole value. The user's own codecs may draw at random, so they run for each sample."""

    def decode() -> Any:
        if isinstance(files, list):
            return decoder.stack(field, files, seed, name)
        return decoder.for_field(field, name)(files, seed)  # type: ignore[misc]

    if decoder.has_codec(field):
        return decode()
    return sharing.once(files, (decoder, field, name), decode)


def _whole(cropper: Cropper, view: Transform, field: str, files: sharing.Files) -> Pixels:
    def decode() -> Pixels:
        if cropper.is_overridden:
            raise WdsrayError(
                f"{type(view).__name__} has a __call__ of its own, which takes a whole file. Use "
                "it in map(), or use one of the transforms in wdsray.image"
            )
        is_stack = isinstance(files, list)
        parts = files if isinstance(files, list) else [files]
        if field.lower().endswith(".gz"):
            parts = [values.gunzip(part, cropper.limits) for part in parts]
        each = [whole_image(view, part, cropper.limits, is_stack, cropper.field) for part in parts]
        if not is_stack:
            return each[0]
        return Pixels(stack_channels([one.array for one in each]), each[0].row_axis)

    return sharing.once(files, (cropper.field.upright, view.depth, view.interpolation), decode)


def _views(
    cropper: Cropper, wholes: list[Pixels], seed: int, joined: Mapping[str, Any], tile: Tile | None
) -> Any:
    arrays, regions = [], []
    seeds = view_seeds(seed, len(wholes))
    for view, whole, own in zip(cropper.views, wholes, seeds, strict=True):
        pixels = Pixels(whole.cut(tile.region), whole.row_axis) if tile else whole
        if isinstance(view, Crop) and view.center:
            region = view.around(joined, *pixels.size)
        else:
            region = view.region(*pixels.size, own)
        regions.append(region)
        arrays.append(render_whole(view, pixels, region, cropper.field))
    return cropper.with_boxes(arrays, regions)


def _tiled(value: Any, field: str, tile: Tile) -> Any:
    """The tile of an image or an array. An array that is neither image nor mask stays whole."""
    if hasattr(value, "crop"):  # A Pillow image.
        if tile.is_cut(field, value.size):
            return value.copy()
        if value.size != tile.size:
            raise _misfit(field, value.size, tile.field.text, tile.size)
        return value.crop(tile.region[:4])
    shape, is_tensor = tuple(getattr(value, "shape", ())), hasattr(value, "numpy")
    axes = [axis for axis in range(len(shape)) if shape[axis : axis + 2] == tile.size[::-1]]
    if not axes:
        is_image = len(shape) > 1 and (values.kind_of(field) == "image" or describes_image(field))
        found = shape[:-3:-1] if is_tensor else shape[1::-1]
        if is_image and not tile.is_cut(field, found):
            raise _misfit(field, found, tile.field.text, tile.size)
        return copy.deepcopy(value)
    if is_tensor:
        return value.new_tensor(Pixels(value.numpy(), axes[-1]).cut(tile.region))
    return Pixels(np.asarray(value), axes[0]).cut(tile.region)


def _misfit(field: str, size: tuple[int, ...], image: str, wanted: Size) -> SampleError:
    fix = "store it at the size of that image, or leave it out with select()"
    if field in FieldName(image).spellings:
        fix = "tiles are laid over the upright image, so leave out decode(upright=False)"
    return SampleError(
        f"it is {size[0]} wide and {size[1]} high, but {image!r} is {wanted[0]} wide and "
        f"{wanted[1]} high, so the same pixels cannot be cut from both",
        fix,
    )
