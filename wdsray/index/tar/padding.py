"""Tell the zeros that end a tar from zeros that have overwritten part of one.

A tar ends with two zero blocks. Go and Rust writers stop there; GNU tar, bsdtar and Python add
zeros up to a whole record. A run of zeros that no writer would have left is a hole.
"""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

from wdsray.index.tar.headers import BLOCK

END_MARKER = 1024
_RECORD = 10240
_LONGEST = END_MARKER + 2 * _RECORD  # an ending, and an empty tar joined to it
_COMMON_FACTORS = (64, 126, 128, 256, 512, 1024, 2048, 4096, 8192)  # tar -b n
_NO_DOUBT = END_MARKER + 128 * BLOCK
_MOST_BLOCKS = 8192  # Larger records count only at round sizes, or any length would be one.


class Gap(NamedTuple):
    """A run of zeros where a header could be, and the number of members before it."""

    start: int
    end: int
    members: int


def first_hole(gaps: list[Gap], size: int, after_zeros: Callable[[Gap], bool]) -> int | None:
    """The position in `gaps` of the first that neither ends the file nor joins two tars.

    Args:
        after_zeros: Whether the member before a gap ends in zeros too. Some blocking factor fits
            almost any gap, so this is what tells an unusual one from an unfinished download.
    """
    padded = bool(gaps) and gaps[-1].end == size and size - gaps[-1].start > END_MARKER
    # Joins at unusual record sizes are believed only if the file's own ending needs such a size.
    unusual = padded and (size % _RECORD or size - gaps[-1].start >= END_MARKER + _RECORD)
    if len(gaps) > 1 and (size - gaps[-2].end) % _RECORD == 0:
        padded = False  # The last tar fills whole records, which says nothing of the others.
    origin = 0
    for position, gap in enumerate(gaps):
        start, end, _ = gap
        zeros, length = end - start, end - origin
        if end == size:
            fits = _factors(length, zeros) if zeros >= _LONGEST and start > origin else []
            sound = zeros < _LONGEST or any(n in _COMMON_FACTORS for n in fits)
        else:
            longest = max(zeros, size - gaps[-1].start)
            can_join = unusual and zeros >= END_MARKER and start > origin
            fits = _factors(gcd(length, size - end), longest) if can_join else []
            if length % _RECORD == 0:
                sound = END_MARKER <= zeros < _LONGEST
            else:
                # If the final padding counts records from before this gap, one writer made both.
                sound = zeros == END_MARKER and not (padded and (size - origin) % _RECORD == 0)
        if not sound and (not fits or after_zeros(gap)):
            return position
        origin = end
    return None


def doubtful_zeros(gaps: list[Gap], size: int) -> int:
    """The length of a long ending that may as well be the lost end of a tar of usual records."""
    zeros = size - gaps[-1].start if gaps and gaps[-1].end == size else 0
    if zeros <= _NO_DOUBT or size % _RECORD:
        return 0
    return 0 if any(n in _COMMON_FACTORS for n in _factors(size, zeros)) else zeros


def _factors(length: int, zeros: int) -> list[int]:
    """The blocking factors that would pad a tar to this length with this many zeros."""
    blocks = length // BLOCK
    round_sizes = (n for step in (1000, 1024) for n in range(8 * step, 129 * step, step))
    return [
        n
        for n in (*range(1, min(blocks, _MOST_BLOCKS) + 1), *round_sizes)
        if length % (n * BLOCK) == 0 and zeros < END_MARKER + n * BLOCK
    ]
