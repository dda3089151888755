"""Cached files end in a checksum for each block, so a read verifies only the blocks it touches."""

from __future__ import annotations

import io
import os
from contextlib import suppress

from xxhash import xxh3_64_digest, xxh32_intdigest

from wdsray.errors import WdsrayError, warn
from wdsray.storage.local import Draft, pread

_BLOCK = 16384  # The last block is always shorter, and may be empty.
_SUM = 8


class Corrupt(WdsrayError):
    """A cached file was damaged, and has been removed."""


def append_checksums(draft: Draft, name: str) -> None:
    """Finish a file. The sums depend on its `folder/name` and on each block's place in it."""
    draft.file.flush()
    seed, starts = xxh32_intdigest(name.encode()), range(0, draft.file.tell() + 1, _BLOCK)
    sums = [xxh3_64_digest(os.pread(draft.fd, _BLOCK, at), seed + at) for at in starts]
    draft.file.write(b"".join(sums))
    draft.file.flush()


class CheckedFile(io.FileIO):
    """A file that `append_checksums` finished. Opening and `pread` raise Corrupt if it is not."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        super().__init__(path if fd is None else fd)
        self.path = path
        self._seed = xxh32_intdigest("/".join(path.rsplit("/", 2)[1:]).encode())
        stored = max(os.fstat(self.fileno()).st_size - _SUM, 0)
        self.size = stored - stored // (_BLOCK + _SUM) * _SUM
        self.pread(self.size, 0)  # A file of another length has its sums elsewhere.

    def pread(self, offset: int, size: int) -> bytes:
        """These bytes; fewer only at the end."""
        start, stop = min(offset, self.size), min(offset + size, self.size)
        low, high = start - start % _BLOCK, min(stop - stop % _BLOCK + _BLOCK, self.size)
        with suppress(OSError):
            data = memoryview(pread(self.fileno(), low, high - low))
            starts = range(0, stop - low + 1, _BLOCK)
            sums = [xxh3_64_digest(data[at : at + _BLOCK], self._seed + low + at) for at in starts]
            at = self.size + low // _BLOCK * _SUM
            if b"".join(sums) == os.pread(self.fileno(), len(sums) * _SUM, at):
                return bytes(data[start - low : stop - low])
        self.close()
        with suppress(OSError):
            os.unlink(self.path)
        folder = self.path.rsplit("/", 2)[0]
        warn(f"Found a damaged file in the cache at {folder}. Its data is fetched again.")
        raise Corrupt(
            f"Files in {folder} keep being damaged. Set WDSRAY_CACHE_DIR to another disk."
        )
