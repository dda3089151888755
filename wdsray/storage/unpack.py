"""Recognises compressed streams by content, and unpacks them a bounded piece at a time."""

from __future__ import annotations

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

_PIECE = 1 << 20
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
}
_DECODERS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


class Damaged(Exception):
    """The stream cannot be unpacked any further. The argument is "cut" or "corrupt"."""


def codec(head: bytes) -> str | None:
    """The compression of a file that starts with these bytes."""
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def sniff(chunks: Iterator[bytes]) -> tuple[str | None, Iterator[bytes]]:
    """The compression of a stream, and the stream from its start."""
    head = b""
    while len(head) < 16 and (chunk := next(chunks, b"")):
        head += chunk
    return codec(head), chain([head], chunks)


def unpack(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Everything in one or more joined streams, up to any damage; then raises Damaged."""
    if name == "zstd":
        yield from _unpack_zstd(chunks)
        return
    # The standard library's file classes take a corrupt later stream for the end of the file.
    decoder = None
    pieces = (big[at : at + 65536] for big in chunks for at in range(0, len(big), 65536))
    for data in pieces:
        while decoder or (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
            decoder = decoder or _DECODERS[name]()
            try:
                output = decoder.decompress(data, _PIECE)
            except (zlib.error, lzma.LZMAError, OSError):
                raise Damaged("corrupt") from None
            yield output
            if decoder.eof:
                data, decoder = decoder.unused_data, None
            elif not (data := getattr(decoder, "unconsumed_tail", b"")) and len(output) < _PIECE:
                break
    if decoder:
        raise Damaged("cut")


def _unpack_zstd(chunks: Iterator[bytes]) -> Iterator[bytes]:
    import pyarrow as pa

    source = _ChunkFile(chunks)
    try:
        with pa.CompressedInputStream(source, "zstd") as stream:
            while output := stream.read(16384):  # A read that fails loses what it had so far.
                yield output
    except OSError as error:
        if source.failure is None:
            raise Damaged("cut" if "Truncated" in str(error) else "corrupt") from None
    if source.failure:
        raise source.failure


class _ChunkFile(io.RawIOBase):
    """Chunks as a file. A fault of the source ends it, and is kept apart from damage."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if not (data := self._chunk.read(size)):
            try:
                self._chunk = io.BytesIO(next(self._chunks, b""))
            except Exception as error:
                self.failure = error
        return data or self._chunk.read(size)
