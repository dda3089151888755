"""The fast path for ordinary JPEG files, on libjpeg-turbo. Its pixels equal Pillow's."""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from wdsray.codecs.values import damaged

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTART_INTERVAL = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD
# libjpeg's warnings that mean lost pixels. Its others are about harmless oddities.
_LOSSES = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class Frame(NamedTuple):
    """A JPEG's size. `height_at` is where the height is stored, or 0 if it must not be lowered."""

    width: int
    height: int
    channels: int
    height_at: int


def frame(data: bytes) -> Frame | None:
    """The header of an 8-bit grey or colour JPEG; None for any other bytes."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, found, can_stop = 2, 0, True
    try:
        while True:
            start, marker, size = struct.unpack_from(">BBH", data, at)
            if start != 0xFF:
                return None
            if marker == _SCAN:
                break
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                found = at + 4
            if marker in (_PROGRESSIVE, _RESTART_INTERVAL):
                can_stop = False
            at += 2 + size
        bits, height, width, channels = struct.unpack_from(">BHHB", data, found)
    except struct.error:
        return None
    if not (found and width and height) or bits != 8 or channels not in (1, 3):
        return None
    return Frame(width, height, channels, found + 1 if can_stop else 0)


def decode(
    data: bytes, colorspace: str, shrink: int = 1, buffer: np.ndarray | None = None
) -> np.ndarray | None:
    """Pixels as HWC, 1, 2, 4 or 8 times smaller; None if the file is odd enough to need Pillow."""
    try:
        height = width = 0
        if shrink > 1:
            sides = simplejpeg.decode_jpeg_header(data)[:2]
            height, width = (-(-int(side) // shrink) for side in sides)
        return simplejpeg.decode_jpeg(
            data, colorspace, min_height=height, min_width=width, buffer=buffer
        )
    except ValueError as error:
        if any(loss in str(error).lower() for loss in _LOSSES):
            raise damaged("JPEG image", error) from error
        return None


def decode_top(
    data: bytes, header: Frame, rows: int, colorspace: str, buffer: np.ndarray
) -> np.ndarray | None:
    """Like `decode` into `buffer`, but only the first `rows` rows are sure to be there.

    Most of the time goes into entropy decoding, which runs from top to bottom. Given a header
    with a lower height, libjpeg stops there and merely looks for the end marker, so a file that
    is cut short is still noticed.
    """
    # Chroma is interpolated from the rows on both sides, so the last one must not be an edge.
    height, at = rows + 2, header.height_at
    if at and height < header.height:
        view = memoryview(data)
        shorter = b"".join((view[:at], height.to_bytes(2, "big"), view[at + 2 :]))
        try:
            return simplejpeg.decode_jpeg(shorter, colorspace, buffer=buffer)
        except ValueError as error:
            # Only the first warning is reported, and this one comes after the last row is written.
            if str(error).endswith("extraneous bytes before marker 0xd9"):
                channels = 1 if colorspace == "GRAY" else 3
                return np.ndarray((height, header.width, channels), np.uint8, buffer)
    return decode(data, colorspace, buffer=buffer)
