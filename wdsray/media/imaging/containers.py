"""What Pillow does not tell of an image file: its depth, whether it is whole, and its metadata."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator

from wdsray.media.notices import notice
from wdsray.media.values import damaged

JPEG, PNG, EXIF = b"\xff\xd8", b"\x89PNG", b"Exif\0\0"
_JP2, _CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
_PNG_CHANNELS = {0: 1, 2: 3, 4: 2, 6: 4}  # by colour type
_PNG_PIXELS = (b"tRNS", b"acTL", b"fcTL", b"fdAT")  # The ancillary chunks that pixels depend on.
# The first column and row of each pass of an interlaced PNG, and its steps across and down.
_ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}  # APP0 and APP14 name the colour space.


def depth(data: bytes) -> tuple[int, int] | None:
    """The bits and channels of a PNG of 16 bits, or of a JPEG 2000 that has other than 8."""
    if data.startswith(PNG):
        return (16, _PNG_CHANNELS.get(data[25], 1)) if data[24:25] == b"\x10" else None
    if data.startswith((_JP2, _CODESTREAM)) and (at := data.find(_CODESTREAM)) >= 0:
        channels, bits = (
            int.from_bytes(data[at + 40 : at + 42]),
            int.from_bytes(data[at + 42 : at + 43]),
        )
        return None if bits == 7 else (bits % 128 + 1, channels)
    return None


def without_metadata(data: bytes) -> bytes:
    """A PNG or JPEG without its profiles, EXIF and text: Pillow refuses large or broken ones."""
    kept, start = [], 0
    if data.startswith(PNG):
        for name, at, end in png_chunks(data):
            if is_png_metadata(name):
                kept.append(data[start:at])
                start = end
    elif data.startswith(JPEG):
        for marker, at, end in _jpeg_segments(data):
            if marker in _JPEG_METADATA:
                kept.append(data[start:at])
                start = end
    return b"".join([*kept, data[start:]]) if kept else data


def exif(data: bytes) -> bytes:
    """The EXIF block of a JPEG, PNG or WebP; empty if there is none."""
    if data.startswith(JPEG):
        for marker, at, end in _jpeg_segments(data):
            if marker == 0xE1 and data.startswith(EXIF, at + 4):
                return data[at + 4 : end]
    elif data.startswith(PNG):
        for name, at, end in png_chunks(data):
            if name == b"eXIf":
                return data[at + 8 : end - 4]
    elif data.startswith(b"WEBPVP8X", 8):
        at = 12
        while at + 8 <= len(data):
            size = int.from_bytes(data[at + 4 : at + 8], "little")
            if data.startswith(b"EXIF", at):
                return data[at + 8 : at + 8 + size]
            at += 8 + size + size % 2
    return b""


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker of each segment before the pixels, and where it begins and claims to end."""
    at = 2
    while 0 <= (at := data.find(b"\xff", at)) <= len(data) - 4 and data[at + 1] != 0xDA:
        if data[at + 1] in (0, 0xFF):  # Decoders pass over stray bytes between segments.
            at += 1
            continue
        start, at = at, at + 2 + int.from_bytes(data[at + 2 : at + 4])
        yield data[start + 1], start, at


def is_png_metadata(name: bytes) -> bool:
    """Whether a chunk of this name has no bearing on the pixels."""
    return name.isalpha() and name[:1].islower() and name not in _PNG_PIXELS


def png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """The name of each chunk before the last, and where it begins and claims to end."""
    at = 8
    while at + 12 <= len(data) and (name := data[at + 4 : at + 8]) != b"IEND":
        start, at = at, at + 12 + int.from_bytes(data[at : at + 4])
        yield name, start, at


def check_png_rows(data: bytes) -> None:
    """Refuse a PNG that is taller than its data, which Pillow would fill up with black."""
    width, height, bits, colour, interlaced = struct.unpack_from(">IIBB2xB", data, 16)
    missing = 0
    for left, top, across, down in _ADAM7 if interlaced else ((0, 0, 1, 1),):
        if row_bits := len(range(left, width, across)) * bits * _PNG_CHANNELS.get(colour, 1):
            missing += len(range(top, height, down)) * (1 + (row_bits + 7) // 8)
    stream = zlib.decompressobj()
    for name, start, end in png_chunks(data):
        packed = data[start + 8 : end - 4] if name == b"IDAT" else b""
        while missing and (rows := stream.decompress(packed, min(missing, 1 << 20))):
            missing, packed = missing - len(rows), stream.unconsumed_tail
    if missing:
        raise damaged("PNG image", f"its data ends before its {height:,} rows do")


def check_gif(data: bytes) -> None:
    """Refuse a GIF that is cut short, of which Pillow would just give fewer frames."""
    if data.rstrip(b"\0\r\n").endswith(b"\0;"):
        return
    try:
        at, last = 13 + _colour_table(data[10]), None
        while (block := data[at : at + 1]) in (b",", b"!"):
            at, last = at + (11 + _colour_table(data[at + 9]) if block == b"," else 2), block
            while size := data[at]:
                at += 1 + size
            at += 1
    except IndexError:
        block, last = b"", None
    if block != b";":
        if block or last != b",":
            raise damaged("GIF image", "it is cut short")
        notice("A GIF lacks its end mark, and is read up to there. It may have had more frames")


def _colour_table(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0
