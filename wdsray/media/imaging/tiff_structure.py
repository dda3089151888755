"""Checks that a TIFF holds the pixels that it declares, before a library reads it.

Pillow and tifffile only log a broken directory or a missing strip. They then go on with default
values, or fill the image with zeros.
"""

from __future__ import annotations

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator

from wdsray.media.imaging import containers, jpeg
from wdsray.media.values import damaged

MAGICS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC = 256, 257, 258, 259, 262
_STRIP_OFFSETS, _SAMPLES, _ROWS_PER_STRIP, _STRIP_SIZES, _PLANAR = 273, 277, 278, 279, 284
_TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS, _TILE_SIZES = 322, 323, 324, 325
_DEPTH, _TILE_DEPTH, _ZEISS = 32997, 32998, 34412
# With these come fill order, predictor, palette, extra samples and sample format.
_NUMBERS = {
    *(_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _SAMPLES, _PLANAR, _DEPTH, _TILE_DEPTH),
    *(_STRIP_OFFSETS, _ROWS_PER_STRIP, _STRIP_SIZES, _TILE_WIDTH, _TILE_HEIGHT, _TILE_OFFSETS),
    *(_TILE_SIZES, 266, 317, 320, 338, 339),
}
_TEXTS = (270, 347)  # The description may give the shape, and JPEG strips need their tables.
_INTEGERS = {1: "B", 3: "H", 4: "I", 6: "B", 8: "H", 9: "I", 13: "I", 16: "Q", 17: "Q", 18: "Q"}
_OTHER_SIZES = {2: 1, 5: 8, 7: 1, 10: 8, 11: 4, 12: 8}
_NONE, FAXES, _OLD_JPEG, _JPEG, _YCBCR = 1, (2, 3, 4), 6, 7, 6
# How far each can compress: none, LZW, Deflate (twice), PackBits, LZMA and Zstandard.
_BEST_RATIOS = {_NONE: 1, 5: 2731, 8: 1032, 32946: 1032, 32773: 64, 34925: 8192, 50000: 32768}
_MOST_PADDING = 1 << 24  # In pixels, by which a tile may be larger than the whole image.

Tags = dict[int, tuple[int, ...]]


def check(data: bytes) -> bool:
    """Raise `SampleError` if pixels are missing. Returns whether all other tags are whole too."""
    try:
        pages, whole = dict[int, Tags](), True
        for at, tags, is_whole in _directories(data):
            if at in pages:
                raise ValueError("its pages form a loop")
            pages[at], whole = tags, whole and is_whole
        firsts = (tags[_STRIP_OFFSETS][0] for tags in pages.values() if _STRIP_OFFSETS in tags)
        starts = sorted({*pages, *firsts, len(data)})
        is_zeiss = any(_ZEISS in tags for tags in pages.values())
        for tags in pages.values():
            _check_page(data, tags, starts, is_zeiss)
    except (struct.error, OverflowError):
        raise damaged("TIFF image", "it is cut short") from None
    except ValueError as error:
        raise damaged("TIFF image", error) from None
    return whole


def _directories(data: bytes) -> Iterator[tuple[int, Tags, bool]]:
    """Each page's offset, the tags that its pixels depend on, and whether the others are whole."""
    order, is_big = "<" if data[:2] == b"II" else ">", b"+" in data[2:4]
    forms = ("Q", "Q", "HHQQ") if is_big else ("I", "H", "HHII")
    link, count, entry = (struct.Struct(order + form) for form in forms)
    (page,) = link.unpack_from(data, link.size)
    while page:
        first = page + count.size
        end = first + entry.size * count.unpack_from(data, page)[0]
        (following,) = link.unpack_from(data, end)
        tags, whole = Tags(), True
        for at in range(first, end, entry.size):
            tag, kind, length, offset = entry.unpack_from(data, at)
            code = _INTEGERS.get(kind)
            size = length * (struct.calcsize("=" + code) if code else _OTHER_SIZES.get(kind, 0))
            offset = offset if size > link.size else at + entry.size - link.size
            if offset + size > len(data):
                if tag in _NUMBERS or tag in _TEXTS:
                    raise ValueError("it is cut short")
                whole = False
            elif tag in _NUMBERS and length:
                if not code:
                    raise ValueError(f"its tag {tag} holds no whole numbers")
                values = struct.unpack_from(f"{order}{length}{code}", data, offset)
                if tags.setdefault(tag, values) != values:
                    raise ValueError(f"it has two values for tag {tag}")
            elif tag == _ZEISS:
                tags[tag] = ()
        yield page, tags, whole
        page = following


def _check_page(data: bytes, tags: Tags, starts: list[int], is_zeiss: bool) -> None:
    """`starts` are the sorted offsets of all directories and first strips, and the file's end."""

    def one(tag: int, default: int = 0) -> int:
        return tags.get(tag, (0,))[0] or default

    width, height, compression = one(_WIDTH), one(_HEIGHT), one(_COMPRESSION, _NONE)
    if not (width and height):
        raise ValueError("it has no pixels")
    if compression == _OLD_JPEG and containers.JPEG in data:  # Its strips follow no rule.
        return
    is_tiled, samples = _TILE_WIDTH in tags, one(_SAMPLES, 1)
    across = one(_TILE_WIDTH, width)
    down = one(_TILE_HEIGHT, height) if is_tiled else min(one(_ROWS_PER_STRIP, height), height)
    if across * down > width * height + _MOST_PADDING:
        raise ValueError(f"its tiles of {across:,} x {down:,} pixels are far larger than itself")
    planes = samples if one(_PLANAR) == 2 else 1
    per_plane = math.ceil(width / across) * math.ceil(height / down)
    count = per_plane * planes * math.ceil(one(_DEPTH, 1) / one(_TILE_DEPTH, 1))
    offsets = tags.get(_TILE_OFFSETS) or tags.get(_STRIP_OFFSETS, ())
    sizes = tags.get(_TILE_SIZES) or tags.get(_STRIP_SIZES, (0,))
    if (found := min(len(offsets), len(sizes))) < count or any(sizes[count:]):
        parts = "tiles" if is_tiled else "strips"
        raise ValueError(
            f"{width:,} x {height:,} pixels need {count:,} {parts}, and it has {found}"
        )

    bits = min(tags.get(_BITS, (1,))[:samples])
    row_bytes = math.ceil(
        across * bits * (1 if one(_PHOTOMETRIC) == _YCBCR else samples // planes) / 8
    )
    for number, (offset, size) in enumerate(zip(offsets[:count], sizes, strict=False)):
        rows = down if is_tiled else min(down, height - number % per_plane * down)
        if count > 1 and not (offset or size) and any(sizes):  # A sparse file omits empty parts.
            continue
        # Writers get a size wrong where it follows from the shape. Zeiss gives the unpacked one.
        if (count == 1 and compression == _NONE and not is_tiled) or is_zeiss:
            following = starts[min(bisect_right(starts, offset), len(starts) - 1)]
            size = max(min(size, len(data) - offset), following - offset)
        if not offset or size <= 0 or offset + size > len(data):
            raise ValueError("it is cut short")
        if compression == _JPEG and (frame := jpeg.frame(data[offset : offset + size])):
            is_short = frame.height < rows or frame.width < across
        elif compression in FAXES:
            is_short = 8 * size < rows or bits != 1
        else:
            is_short = size * _BEST_RATIOS.get(compression, math.inf) < rows * row_bytes
        if is_short:
            raise ValueError(f"{size:,} bytes of it do not hold {across:,} x {rows:,} pixels")
