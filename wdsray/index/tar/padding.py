"""Tell the zeros that end a tar from zeros that have overwritten part of one.

A tar ends with two zero blocks. Go and Rust writers stop there; GNU tar, bsdtar and Python add
zeros up to a whole record. A run of zeros that no writer would have left is a hole.
"""

from __future__ import annotations

from typing import NamedTuple

END_MARKER = 1024
_RECORD = 10240
_LONGEST = END_MARKER + 2 * _RECORD  # an ending, and an empty tar joined to it
_LARGE_RECORDS = [512 * n for n in (64, 126, 128, 256, 512, 1024, 2048, 4096, 8192)]  # tar -b n


class Gap(NamedTuple):
    """A run of zeros where a header could be, and the number of members before it."""

    start: int
    end: int
    members: int


def first_hole(gaps: list[Gap], size: int) -> int | None:
    """The position in `gaps` of the first that neither ends the file nor joins two tars."""
    padded = bool(gaps) and gaps[-1].end == size and size - gaps[-1].start > END_MARKER
    if len(gaps) > 1 and (size - gaps[-2].end) % _RECORD == 0:
        padded = False  # The last tar is whole records by itself, which says nothing of the others.
    origin = 0
    for position, (start, end, _) in enumerate(gaps):
        zeros, length = end - start, end - origin
        if end == size:
            sound = zeros < _LONGEST or (
                start > origin
                and any(length % n == 0 and zeros < END_MARKER + n for n in _LARGE_RECORDS)
            )
        elif length % _RECORD == 0:
            sound = END_MARKER <= zeros < _LONGEST
        else:
            # Padding that counts whole records from before this gap shows one writer, not two.
            sound = zeros == END_MARKER and not (padded and (size - origin) % _RECORD == 0)
        if not sound:
            return position
        origin = end
    return None
