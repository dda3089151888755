"""Recognises compressed streams by content, and decompresses them a bounded piece at a time."""

from __future__ import annotations

import bz2
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PIECE = 1 << 20
# A stream declares how much it must remember. zstd's own ceiling is 128 MiB, and `xz -9` needs 65.
_XZ_MEMORY = 257 << 20
Codec = Callable[[], Any]  # Makes a decompressor.
_CODECS: dict[bytes, Codec] = {  # By the pattern of a stream's first bytes.
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(wbits=31),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=_XZ_MEMORY),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.ZstdDecompressor,
}


class DamagedStream(Exception):
    """The stream cannot be decompressed any further.

    The argument is "cut", "corrupt", or "wide" if its window would take too much memory.
    """


def codec(head: bytes) -> Codec | None:
    """The compression of a file that starts with these bytes."""
    return next((found for magic, found in _CODECS.items() if re.match(magic, head)), None)


def sniff(chunks: Iterator[bytes]) -> tuple[Codec | None, Iterator[bytes]]:
    """The compression of a stream, and the stream from its start."""
    head = b""
    while len(head) < 16 and (chunk := next(chunks, b"")):
        head += chunk
    return codec(head), chain([head], chunks)


def decompress(new_decoder: Codec, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Everything in one or more joined streams, up to any damage; then raises DamagedStream."""
    # Not bz2.open and its like, which take a corrupt later stream for the end of the file.
    decoder = None
    pieces = (big[at : at + 65536] for big in chunks for at in range(0, len(big), 65536))
    for data in pieces:
        while decoder or (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
            decoder = decoder or new_decoder()
            try:
                output = decoder.decompress(data, _PIECE)
            except (zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
                raise DamagedStream(
                    "wide" if "memory" in str(error).lower() else "corrupt"
                ) from None
            yield output
            if decoder.eof:
                data, decoder = decoder.unused_data, None
            elif not (data := getattr(decoder, "unconsumed_tail", b"")) and len(output) < _PIECE:
                break
    if decoder:
        raise DamagedStream("cut")
