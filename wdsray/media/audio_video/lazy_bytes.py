"""A long file of which only the parts that a decoder reads are fetched."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LEAST, _MOST = 16 << 10, 4 << 20  # The bounds of reading ahead.


class LazyBytes:
    """Takes the place of `bytes` where only a length and slices are needed.

    Args:
        size: The file's size.
        fetch: Gives the bytes from a start to a stop.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._pieces: list[tuple[int, bytes]] = []

    def keep(self, start: int, data: bytes) -> None:
        """Take bytes that were fetched ahead."""
        self._pieces.append((start, data))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        if stop <= start:
            return b""
        ahead = _LEAST
        for at, data in reversed(self._pieces):
            if at <= start and stop <= at + len(data):
                return data[start - at : stop - at]
            if at <= start <= at + len(data):  # Reading goes on from here, so take longer steps.
                ahead = min(max(2 * len(data), ahead), _MOST)
        data = self._fetch(start, min(max(stop, start + ahead), self._size))
        self.keep(start, data)
        return data[: stop - start]


Data = bytes | LazyBytes


@contextmanager
def as_file(data: Data) -> Iterator[Any]:
    """A file for a C library. The library would hide a failed fetch, so that is raised on exit."""
    if isinstance(data, bytes):
        yield _MemoryFile(data)
        return
    file = _LazyFile(data)
    try:
        yield file
    finally:
        if file.failure:
            raise file.failure from None


class _MemoryFile(io.BytesIO):
    def seek(self, offset: int, whence: int = 0) -> int:
        """A damaged header may point before the start, and soundfile would print the error."""
        return super().seek(offset if whence else max(offset, 0), whence)


class _LazyFile(io.RawIOBase):
    def __init__(self, data: LazyBytes) -> None:
        self._data, self._at = data, 0
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, len(self._data))[whence] + offset, 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        try:
            piece = b"" if self.failure else self._data[self._at : self._at + len(buffer)]
        except BaseException as error:
            piece, self.failure = b"", error
        buffer[: len(piece)] = piece
        self._at += len(piece)
        return len(piece)
