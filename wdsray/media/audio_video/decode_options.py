"""What `decode` takes as `audio=` and `video=`."""

from __future__ import annotations

from dataclasses import dataclass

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
        start: The joined column that holds where each segment begins, in seconds.
        duration: The one that holds its length in seconds. Without it, a segment runs to the end.
    """

    rate: int | None = None
    mono: bool = False
    start: str | None = None
    duration: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "rate", checks.whole_or_none("rate", self.rate))
        checks.one_of("mono", self.mono, (True, False))
        _check_columns(self)


@dataclass(frozen=True, kw_only=True)
class Video:
    """Which frames of a video to decode. They come as uint8 RGB (T, H, W, 3).

    Example:
        >>> crop = wdsray.image.RandomResizedCrop(112, flip=True)
        >>> clips = samples.decode(video=wdsray.Video(frames=16, stride=2, random=True, image=crop))

    Args:
        frames: How many, or None for all. A video that has too few repeats some.
        stride: Take a clip, with this step between its frames. Without it, the frames are spread
            evenly from the first to the last.
        random: Place the clip at random and not in the middle; or, without `stride`, draw one
            frame from each of `frames` equal stretches.
        image: A transform from `wdsray.image`. All frames get the same crop and flip.
        start: The joined column that holds where each segment begins, in seconds.
        duration: The one that holds its length in seconds. Without it, a segment runs to the end.
    """

    frames: int | None = 8
    stride: int | None = None
    random: bool = False
    image: Transform | None = None
    start: str | None = None
    duration: str | None = None

    def __post_init__(self) -> None:
        checks.whole_or_none("frames", self.frames)
        checks.whole_or_none("stride", self.stride)
        checks.one_of("random", self.random, (True, False))
        if not isinstance(self.image, Transform | None):
            raise TypeError(
                f"Video(image={self.image!r}): give a transform such as wdsray.image.CenterCrop(64)"
            )
        _check_columns(self)


def _check_columns(option: Audio | Video) -> None:
    for name in ("start", "duration"):
        if not isinstance(column := getattr(option, name), str | None):
            raise TypeError(
                f"{type(option).__name__}({name}={column!r}): give the name of a joined column. "
                "For pieces of one length, use chunk()"
            )
