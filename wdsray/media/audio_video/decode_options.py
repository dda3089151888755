"""What `decode` takes as `audio=` and `video=`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real

from wdsray.common import checks
from wdsray.media.crops.transforms import Transform


@dataclass(frozen=True, kw_only=True)
class Audio:
    """How to decode recordings: at one rate, in one channel, or only a segment.

    Example:
        >>> segments = samples.join("manifest.csv", on="key", duplicates="expand")
        >>> speech = segments.decode(
        ...     audio=wdsray.Audio(rate=16000, mono=True, start="start", duration="duration")
        ... )

    Args:
        rate: Resample to this many Hz, with soxr. By default each keeps its own.
        mono: Average the channels, which gives shape (frames,).
        start: The column that holds where each segment begins, in seconds.
        duration: The one that holds its length. Without it, a segment runs to the end.
        end: The one that holds where it ends, in place of `duration`.
    """

    rate: int | None = None
    mono: bool = False
    start: str | None = None
    duration: str | None = None
    end: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checks.whole_or_none("rate", self.rate))
        checks.one_of("mono", self.mono, (True, False))
        _check_columns(self)

    @property
    def columns(self) -> list[str]:
        """Those that give its segments."""
        return [name for name in (self.start, self.duration, self.end) if name]


@dataclass(frozen=True, kw_only=True)
class Video:
    """Which frames of a video to decode. They come as uint8 RGB (T, H, W, 3).

    `<field>.times` gives each frame's time, in seconds from the video's first frame.

    Example:
        >>> crop = wdsray.image.RandomResizedCrop(112, flip=True)
        >>> clips = samples.decode(video=wdsray.Video(frames=16, stride=2, random=True, image=crop))

    Args:
        frames: How many, or None for all. A video that has too few repeats some.
        stride: Take a clip, with this step between its frames. Without it or `fps`, the frames are
            spread evenly in time from the first to the last.
        fps: Take a clip at this many frames a second, in place of `stride`.
        random: Place the clip at random and not in the middle; or, without `stride` or `fps`,
            draw one frame from each of `frames` equal stretches.
        image: A transform from `wdsray.image`. All frames get the same crop and flip.
        sound: A `wdsray.Audio`, to get the same stretch of the sound track in `<field>.sound`.
        start: The column that holds where each segment begins, in seconds.
        duration: The one that holds its length. Without it, a segment runs to the end.
        end: The one that holds where it ends, in place of `duration`.
    """

    frames: int | None = 8
    stride: int | None = None
    fps: float | None = None
    random: bool = False
    image: Transform | None = None
    sound: Audio | None = None
    start: str | None = None
    duration: str | None = None
    end: str | None = None

    def __post_init__(self) -> None:
        checks.whole_or_none("frames", self.frames)
        checks.whole_or_none("stride", self.stride)
        checks.one_of("random", self.random, (True, False))
        if not isinstance(self.image, Transform | None):
            raise TypeError(
                f"Video(image={self.image!r}): give a transform such as wdsray.image.CenterCrop(64)"
            )
        if self.fps is not None:
            if not isinstance(self.fps, Real) or not 0 < self.fps < math.inf:
                raise ValueError(f"Video(fps={self.fps!r}): give a number above 0")
            if self.stride:
                raise ValueError("Video() takes stride or fps, but not both")
            object.__setattr__(self, "fps", float(self.fps))
        if not isinstance(self.sound, Audio | None):
            raise TypeError(f"Video(sound={self.sound!r}): give a wdsray.Audio(...)")
        if self.sound and self.sound.columns:
            raise ValueError("Video(sound=...) follows the frames: give the segment to Video()")
        _check_columns(self)

    @property
    def columns(self) -> list[str]:
        """Those that give its segments."""
        return [name for name in (self.start, self.duration, self.end) if name]


def _check_columns(option: Audio | Video) -> None:
    for name in ("start", "duration", "end"):
        if not isinstance(column := getattr(option, name), str | None):
            raise TypeError(
                f"{type(option).__name__}({name}={column!r}): give the name of a column. "
                "For pieces of one length, use chunk()"
            )
    if option.duration and option.end:
        raise ValueError(f"{type(option).__name__}() takes duration or end, but not both")
