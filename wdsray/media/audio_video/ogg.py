"""Ogg's pages, of which libsndfile sees too little."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from itertools import islice, pairwise

from wdsray.media.values import damaged

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_BEGINS_STREAM = 2  # A flag of a page.


def pages(data: bytes) -> Iterator[slice]:
    """Where each page lies, according to its header. Bytes between pages are passed over."""
    at = 0
    while (at := data.find(b"OggS\0", at)) >= 0 and at + 27 <= len(data):
        body = at + 27 + data[at + 26]
        page = slice(at, body + sum(data[at + 27 : body]))
        yield page
        at = page.stop


def links(data: bytes) -> list[bytes]:
    """The files that were joined end to end to make this one. libsndfile reads only the first."""
    found = list(pages(data))
    # libsndfile takes a cut stream for a shorter recording. Recorders often leave out the flag
    # that marks the last page, so only a page that is cut can tell.
    end = found[-1].stop if found else 0
    if end > len(data) or (end < len(data) and b"OggS".startswith(data[end : end + 4])):
        raise damaged("Ogg audio", "it is cut short inside a page")
    starts = [
        page.start
        for before, page in pairwise(found)
        if data[page.start + 5] & _BEGINS_STREAM and not data[before.start + 5] & _BEGINS_STREAM
    ]
    return [data[start:stop] for start, stop in pairwise([0, *starts, len(data)])]


def is_vorbis_or_opus(link: bytes) -> bool:
    """Whether it holds one stream, in a codec that libsndfile reads."""
    found = list(islice(pages(link), 2))
    if len(found) < 2 or link[found[1].start + 5] & _BEGINS_STREAM:
        return False
    return link.startswith((b"\x01vorbis", b"OpusHead"), 27 + link[26])


def with_fixed_serial(data: bytes) -> bytes:
    """Replace the stream's serial number, which libsndfile draws at random."""
    copies = [bytearray(data[where]) for where in pages(data)]
    for page in copies:
        page[14:18] = page[22:26] = bytes(4)
        # Ogg's checksum is zlib's with the bits in the other order and no inversions.
        checksum = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
        page[22:26] = checksum.to_bytes(4, "big").translate(_MIRRORED)
    return b"".join(copies)
