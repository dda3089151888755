"""An open recording in any format, and how a segment is taken from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media.audio_video.segments import Segment
from wdsray.media.values import damaged

Blocks = Iterator[tuple[int, np.ndarray]]  # Consecutive samples, each after its first's number.


class Recording(NamedTuple):
    """A recording's facts, and its samples.

    Attributes:
        frames: Its length, if the file states one.
        lossy: Whether its codec pads it.
        blocks: Takes the first wanted frame, and the one after the last if that is known. It
            decodes from there or earlier, and gives at least one block.
    """

    rate: int
    channels: int
    frames: int | None
    lossy: bool
    blocks: Callable[[int, int | None], Blocks]

    def length(self) -> int:
        if self.frames is not None:
            return self.frames
        return max(at + len(block) for at, block in self.blocks(0, None))

    def take(self, segment: Segment, limits: Limits) -> np.ndarray:
        """Memory is taken as samples arrive, and never for the length that a file states."""
        first, stop = segment.wanted(self.rate)
        if self.frames is not None:
            first, stop = segment.bounds(self.rate, self.frames, self.lossy)
            size = 4 * (stop - first) * self.channels
            limits.check("unpacked_bytes", size, "the audio's size in bytes")
        kept, size, end = [], 0, 0
        for at, block in self.blocks(first, stop):
            end = at + len(block)
            part = block[max(first - at, 0) : None if stop is None else max(stop - at, 0)]
            if len(part):
                kept.append(part if 2 * len(part) > len(block) else part.copy())
                size += part.nbytes
                limits.check("unpacked_bytes", size, "the size decoded so far")
            if stop is not None and end >= stop:
                break
        else:
            if self.frames is not None:
                raise damaged("audio", f"it is cut short at {end:,} of {self.frames:,} frames")
            segment.bounds(self.rate, end, self.lossy)
        return kept[0] if len(kept) == 1 else np.concatenate([shaped(0, self.channels), *kept])


def shaped(frames: int, channels: int) -> np.ndarray:
    """Silence, in the shape that recordings have."""
    return np.zeros((frames,) if channels == 1 else (frames, channels), np.float32)
