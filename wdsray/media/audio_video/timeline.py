"""When a video's frames are shown, and which of them make a segment or a clip.

A time goes to the nearest frame, so a time that was rounded still names its frame. Beside a pause,
a frame is near only within half of its shorter interval, and otherwise the frame on show counts.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wdsray.common.caching import cached_property
from wdsray.errors import SampleError
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.audio_video.segments import TRACK_SLACK, Segment, past_the_end

CONTEXT = 1.0  # Seconds. Frames that lie further outside a segment have no say in what it holds.
_TIE = 1e-4  # Seconds. A time halfway between two frames goes to the later, however it is rounded.


class Part(NamedTuple):
    """Some frames by their numbers, and the stretch of time that they stand for."""

    numbers: np.ndarray
    stretch: Segment


@dataclass(frozen=True)
class Timeline:
    """Consecutive frames of a video: all, or those of a segment and its `CONTEXT`.

    Attributes:
        times: When each appears, in seconds from the video's first frame.
        end: When the video ends, or infinity if that is after these frames.
        origin: The first frame's time on the container's clock, which the sound shares.
    """

    times: np.ndarray
    end: float
    origin: float

    @cached_property
    def _margins(self) -> np.ndarray:
        """How far from each frame a time still names it."""
        gaps = np.minimum(np.diff(self.times, prepend=-math.inf, append=self.end), CONTEXT)
        return np.maximum(np.minimum(gaps[:-1], gaps[1:]) / 2, 2 * _TIE)

    @property
    def last_start(self) -> float:
        """The latest time at which a segment can start and still hold a frame."""
        return float(self.times[-1] + self._margins[-1] - _TIE)

    def at(self, seconds: np.ndarray | float) -> np.ndarray:
        """The numbers of the frames at these times."""
        after = np.searchsorted(self.times - self._margins - _TIE, seconds, "right")
        return np.maximum(after - 1, 0)

    def part(self, segment: Segment) -> Part:
        """A segment's frames. One in which no frame appears gets the frame on show."""
        start, stop = segment.interval
        late = self.end + TRACK_SLACK
        if start >= (late if segment.seconds else self.end) or late < stop < math.inf:
            raise past_the_end(start, stop, self.end)
        bounds = np.searchsorted(self.times + self._margins - _TIE, [start, stop], "right")
        numbers, stop = np.arange(*bounds), max(min(stop, self.end), start)
        if not len(numbers):
            numbers = self.at(np.array([(start + stop) / 2]))
        if segment.frames:
            first, last = segment.frames
            edges = np.concatenate([[start], self.times[numbers[1:]], [stop]])
            if not len(numbers := numbers[first:last]):
                problem = f"it has no frames from {first:,} to {last:,}"
                raise SampleError(problem, "chunk by the video's own column, such as 'mp4.frames'")
            start, stop = edges[[first, first + len(numbers)]].tolist()
        seconds = start - segment.start, stop - segment.start
        return Part(numbers, Segment(segment.start, seconds=seconds))

    def clip(self, part: Part, option: Video, seed: int) -> Part:
        """The frames that `option` takes from a part, in order."""
        inside, (start, stop) = part.numbers, part.stretch.interval
        if option.fps:
            steps = choose(steps_in(part, option.fps), option, seed)
            numbers = self.at(start + steps / option.fps).clip(inside[0], inside[-1])
        elif option.stride or not option.frames or _is_even(self.times[inside]):
            numbers = inside[choose(len(inside), option, seed)]
        else:
            times = _spread(self.times[inside], stop, option.frames, option.random, seed)
            numbers = self.at(times).clip(inside[0], inside[-1])
        if not option.frames or not (option.stride or option.fps):
            return Part(numbers, part.stretch)
        start = float(self.times[numbers[0]])
        if option.fps:
            stop = min(stop, start + option.frames / option.fps)
        elif (following := numbers[-1] + option.stride) <= inside[-1]:
            stop = float(self.times[following])
        return Part(numbers, Segment(start, max(stop - start, 0)))


def steps_in(part: Part, fps: float) -> int:
    """How many frames a part has at this rate. A sliver at its end adds none."""
    start, stop = part.stretch.interval
    return max(math.ceil((stop - start) * fps - 0.1), 1)


def choose(count: int, option: Video, seed: int) -> np.ndarray:
    """The numbers of the frames to take, out of `count` that are evenly spaced."""
    frames, stride = option.frames, 1 if option.fps else option.stride
    if frames is None:
        return np.arange(0, count, stride or 1)
    rng = np.random.default_rng(seed) if option.random else None
    if stride:
        spare = max(count - 1 - (frames - 1) * stride, 0)
        first = rng.integers(spare + 1) if rng else spare // 2
        return np.minimum(first + stride * np.arange(frames), count - 1)
    if rng:
        return ((np.arange(frames) + rng.random(frames)) * count / frames).astype(np.int64)
    if frames == 1:
        return np.array([count // 2])
    return np.linspace(0, count - 1, frames).round().astype(np.int64)


def _is_even(times: np.ndarray) -> bool:
    """Whether the frame rate is constant, but for the rounding of the container's clock."""
    step = np.ptp(times) / max(len(times) - 1, 1)
    return bool(np.abs(times - times[0] - step * np.arange(len(times))).max() <= step / 4)


def _spread(times: np.ndarray, stop: float, frames: int, random: bool, seed: int) -> np.ndarray:
    """What `choose` does without a stride, in seconds and not in frames."""
    if random:
        shares = (np.arange(frames) + np.random.default_rng(seed).random(frames)) / frames
        return times[0] + shares * (stop - times[0])
    return np.linspace(times[0], times[-1], frames) if frames > 1 else times[[0, -1]].mean()[None]
