"""Makes stored images smaller, and keeps their format, bit depth and channels.

What describes an image stays true to it: masks and arrays shrink along without blending, and a
sample with coordinates in pixels is refused.
"""

from __future__ import annotations

import io
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from wdsray.common.field_names import own_fields
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, wrap_error
from wdsray.media.crops.resize import Region, resize_planes
from wdsray.media.decoder import Decoder
from wdsray.media.encoder import encode
from wdsray.media.imaging import containers, images, labels, orientation, tiff
from wdsray.media.imaging.image_encoding import encode_image
from wdsray.media.imaging.pixels import is_animated
from wdsray.media.values import gunzip, kind_of
from wdsray.reader.context import Channels

_FILTER = Image.Resampling.BILINEAR  # Antialiased, and it never leaves the range of the values.
_KEPT = ("icc_profile", "exif", "transparency")
_ARRAYS = ("npy", "npz", "ten", "safetensors", "pth")
_COORDINATES = re.compile(
    r"(?<![a-z])(b?box(es)?|bndbox|rects?|(key_?)?points|kps|kpts|joints|landmarks|polygons?"
    r"|segmentation|vertices|centroids?|[xy]_?m(in|ax))(?![a-z])|bounding_?box",
    re.IGNORECASE,
)
_CORNER = re.compile(r"/[xy]_?m(in|ax)$", re.IGNORECASE)
_DISTANCES = re.compile(r"flow(?![a-z])|disp(arity)?(?![a-z])|density", re.IGNORECASE)
_MOST_FRACTION = 2  # Coordinates up to this are fractions of the image, which stay true.

Size = tuple[int, int]  # Width and height.


def shrink_images(
    sample: dict[str, Any], side: int, quality: int, limits: Limits, keep: Collection[str] = ()
) -> dict[str, Any]:
    """The sample, with no image whose shorter side is over `side`. Fields in `keep` stay."""
    shrunk, field = dict(sample), ""
    names = [name for name in own_fields(sample) if name not in keep]
    try:
        files, sizes = dict[str, list[bytes]](), dict[str, Size]()
        for field in names:
            if kind_of(field) == "image" and isinstance(sample[field], bytes | Channels):
                files[field] = [_unpacked(field, part, limits) for part in _parts(sample[field])]
                sizes[field] = images.header(files[field][0])[:2]
        large = {size: _smaller(size, side) for size in sizes.values() if min(size) > side}
        for field in names:
            if field in files:
                is_beside = list(sizes.values()).count(sizes[field]) > 1
                made = [_shrink(field, d, side, quality, limits, is_beside) for d in files[field]]
            elif large:
                made = [_follow(field, part, large, limits) for part in _parts(sample[field])]
            else:
                continue
            pairs = zip(_parts(sample[field]), made, strict=True)
            parts = [old if new is None else encode(field, new) for old, new in pairs]
            shrunk[field] = Channels(parts) if isinstance(sample[field], Channels) else parts[0]
    except Exception as error:
        raise wrap_error(error, "resizing", field) from None
    return shrunk


def _parts(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Channels) else [value]


def _unpacked(field: str, data: bytes, limits: Limits) -> bytes:
    return gunzip(data, limits) if field.lower().endswith(".gz") else data


def _smaller(size: Size, side: int) -> Size:
    return round(size[0] * side / min(size)), round(size[1] * side / min(size))


def _shrink(
    field: str, data: bytes, side: int, quality: int, limits: Limits, beside_image: bool
) -> bytes | None:
    """The smaller file, or None if this one is small enough."""
    width, height, channels = images.header(data)
    if min(width, height) <= side:
        return None
    if _DISTANCES.search(field) and not data.startswith(containers.JPEG):
        raise _untrue(field, "values that depend on the image's size")
    size, is_mask = _smaller((width, height), side), False
    image = (
        None
        if tiff.is_scientific(data)
        else images.pil(data, limits, any_depth=True, upright=False)
    )
    name = "TIFF" if image is None else "JPEG" if image.format == "MPO" else str(image.format)
    if name != "JPEG":
        pixels = images.native(data, limits)
        planes = pixels.reshape(-1, height, width, channels)
        is_mask = labels.is_named_mask(field, planes) or labels.look_like_labels(
            planes, beside_image=beside_image
        )
        # The rest is too much for a Pillow image.
        if image is None or is_animated(image) or pixels.dtype != np.uint8:
            small = _nearest(planes, size) if is_mask else _blended(planes, size)
            rows = pixels.ndim - 2 - (channels > 1)
            shape = *pixels.shape[:rows], *size[::-1], *pixels.shape[rows + 2 :]
            return encode_image("jp2" if name == "JPEG2000" else name.lower(), small.reshape(shape))
    assert image is not None
    options = {key: image.info[key] for key in _KEPT if key in image.info}
    # The file keeps its stored pixels and its tag, so it suits `upright=False` as it did before.
    turned = images.orientation_of(data, image)
    if orientation.of_exif(options.get("exif", b"")) != turned:
        options["exif"] = Image.Exif()
        options["exif"][orientation.TAG] = turned
    if name == "WEBP":
        options["exact"] = True  # Keeps the colours of transparent pixels.
    if name == "WEBP" and (is_mask or b"VP8L" in data[:4096]):
        options["lossless"] = True
    elif name in ("JPEG", "WEBP", "AVIF"):
        options["quality"] = quality
    size = orientation.size(*size, turned)
    resampling = Image.Resampling.NEAREST if is_mask else _FILTER  # A palette is never blended.
    if image.mode in ("LA", "RGBA"):  # Pillow would weight by the last band, which may be data.
        resized = Image.merge(image.mode, [band.resize(size, resampling) for band in image.split()])
    else:
        resized = image.resize(size, resampling)
    out = io.BytesIO()
    resized.save(out, name, **options)
    return out.getvalue()


def _blended(planes: np.ndarray, size: Size) -> np.ndarray:
    """(frames, H, W, channels), plane by plane in float32."""
    small = np.empty((len(planes), *size[::-1], planes.shape[3]), planes.dtype)
    for frame, channel in np.ndindex(len(planes), planes.shape[3]):
        plane = Image.fromarray(planes[frame, ..., channel].astype(np.float32))
        values = np.asarray(plane.resize(size, _FILTER))
        small[frame, ..., channel] = values if planes.dtype.kind == "f" else np.rint(values)
    return small


def _nearest(planes: np.ndarray, size: Size) -> np.ndarray:
    whole = Region(0, 0, planes.shape[2], planes.shape[1])
    return resize_planes(planes, whole, size[::-1], "nearest")


def _follow(field: str, value: Any, sizes: Mapping[Size, Size], limits: Limits) -> Any:
    """An npy array at its image's new size, or None for a field that stays true as it is."""
    kind = kind_of(field)
    if isinstance(value, bytes):
        if kind in (*_ARRAYS, "json", "msgpack"):
            decode = Decoder(limits=limits).for_field(field)
            assert decode
            with suppress(SampleError):  # What cannot be read is copied, as it is without resizing.
                value = decode(value, 0)
        elif _COORDINATES.search(field) or b"<bndbox>" in value:
            # Fractions may stand beside a whole number, which is then the class.
            numbers = re.findall(rb"\d+\.\d*(?:[eE]-\d+)?", value) or re.findall(rb"\d+", value)
            if b"<bndbox>" in value or any(float(one) > _MOST_FRACTION for one in numbers):
                raise _untrue(field, "coordinates in pixels")
    for path, leaf in _leaves(value, field):
        if (found := _image_axes(leaf, sizes)) is None:
            _check_coordinates(field, path, leaf)
            continue
        rows, (width, height) = found
        if kind != "npy" or _DISTANCES.search(field):
            raise _untrue(field, "an array that fits the image only at its old size")
        before, after = leaf.shape[:rows], leaf.shape[rows + 2 :]
        planes = leaf.reshape(int(np.prod(before)), height, width, -1)
        small = _nearest(planes, sizes[width, height])
        return small.reshape(*before, *small.shape[1:3], *after)
    return None


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each number or array in a value, with the keys that lead to it. A list adds a slash."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, f"{path.removesuffix('/')}/{key}")
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, path.removesuffix("/") + "/")
    elif isinstance(value, int | float) or hasattr(value, "shape"):
        yield path, value


def _image_axes(leaf: Any, sizes: Collection[Size]) -> tuple[int, Size] | None:
    """The axis of an array's rows and its size, if it has the size of one of the images."""
    shape = tuple(getattr(leaf, "shape", ()))
    found = ((n, (shape[n + 1], shape[n])) for n in range(len(shape) - 1))
    return next((one for one in found if one[1] in sizes), None)


def _check_coordinates(field: str, path: str, leaf: Any) -> None:
    shape = tuple(getattr(leaf, "shape", ()))
    is_boxes = len(shape) == 2 and shape[1] == 4
    # A lone number under such a name is a count or a score.
    named = path if shape or _CORNER.search(path) else path.rpartition("/")[0]
    if (is_boxes or _COORDINATES.search(named)) and np.any(np.asarray(leaf > _MOST_FRACTION)):
        raise _untrue(field, f"coordinates in pixels, in {path!r}")


def _untrue(field: str, what: str) -> SampleError:
    return SampleError(
        f"resizing the image would make this field untrue: it holds {what}",
        f"scale it in map() and write() the samples yourself, or pass --keep {field} to leave it",
    )
