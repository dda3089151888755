"""A video's facts, and its clips: the chosen frames upright and cropped, and their sound."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media.audio_video import audio, sound_track, video_frames
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.audio_video.lazy_bytes import Data
from wdsray.media.audio_video.segments import Segment
from wdsray.media.audio_video.timeline import steps_in
from wdsray.media.audio_video.video_frames import Frames
from wdsray.media.crops.cropper import Boxed, Cropper
from wdsray.media.crops.render import Pixels, Renderer
from wdsray.media.crops.resize import resize_planes
from wdsray.media.crops.transforms import Transform


class Header(NamedTuple):
    """`last_start` is the latest time at which a segment can start and still hold a frame."""

    duration: float
    frames: int
    width: int
    height: int
    last_start: float


class Clip(NamedTuple):
    """Frames on the first axis of `pixels`, and each one's seconds from the video's first."""

    pixels: np.ndarray | Boxed
    times: np.ndarray
    sound: audio.Waveform | None


class _Orientation(NamedTuple):
    """What a player does to the stored pixels: it transposes them, and then reverses axes."""

    transposed: bool = False
    row_step: int = 1
    column_step: int = 1

    @classmethod
    def of(cls, frame: Any) -> _Orientation:
        from av.sidedata.sidedata import SideDataContainer

        # `frame.side_data` would make a cycle that keeps the frame's pixels.
        if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
            return cls()
        (a, b), (c, d) = np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2].tolist()
        down, across = (b, c) if abs(b) > abs(a) else (d, a)
        return cls(abs(b) > abs(a), -1 if down < 0 else 1, -1 if across < 0 else 1)

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        if self == _Orientation():
            return pixels
        turned = pixels.swapaxes(0, 1) if self.transposed else pixels
        return np.ascontiguousarray(turned[:: self.row_step, :: self.column_step])


def header(data: Data, limits: Limits) -> Header:
    """The facts of the upright video."""

    def facts(video: Frames) -> Header:
        [(_, frame)], timeline = video.frames({0}), video.timeline
        width, height = video.size[::-1] if _Orientation.of(frame).transposed else video.size
        return Header(timeline.end, len(timeline.times), width, height, timeline.last_start)

    return video_frames.read(data, limits, Segment().interval, facts)


def seconds_of(data: Data, limits: Limits, segment: Segment) -> tuple[float, float]:
    """Where a segment's chunk of frames begins and ends, in seconds from the segment's start."""
    part = video_frames.read(data, limits, segment.interval, lambda v: v.timeline.part(segment))
    assert part.stretch.seconds
    return part.stretch.seconds


def clip(
    data: Data, option: Video, seed: int, limits: Limits, segment: Segment, upright: bool
) -> Clip:
    """The frames that `option` takes from a segment."""

    def take(video: Frames) -> Clip:
        timeline = video.timeline
        part, area = timeline.part(segment), math.prod(_shape(option.image, video))
        if option.fps and not option.frames:  # A small file can last for years.
            limits.check("pixels", steps_in(part, option.fps) * area, "the frames' pixel count")
        numbers, stretch = timeline.clip(part, option, seed)
        limits.check("pixels", len(numbers) * area, "the frames' pixel count")
        pixels, sound = _pixels(video, numbers, option.image, seed, limits, upright), None
        if option.sound:
            stored = audio.Waveform(*sound_track.during(data, timeline.origin, stretch, limits))
            sound = audio.converted(stored, option.sound, limits)
        return Clip(pixels, timeline.times[numbers], sound)

    return video_frames.read(data, limits, segment.interval, take)


def _shape(crop: Transform | None, video: Frames) -> tuple[int, int]:
    return crop.shape if crop else video.size[::-1]


def _pixels(
    video: Frames,
    numbers: np.ndarray,
    crop: Transform | None,
    seed: int,
    limits: Limits,
    upright: bool,
) -> np.ndarray | Boxed:
    """Each frame is cropped as it comes, so only one is at full size."""
    from av.video.reformatter import VideoReformatter

    width, height = video.size
    reformat = partial(VideoReformatter().reformat, width=width, height=height, threads=1)
    renderer = Renderer([crop] if crop else [], 3, limits)
    out = None
    for number, frame in video.frames(set(numbers.tolist())):
        if out is None:
            form = _pixel_format(frame.format, crop)
            orientation = _Orientation.of(frame) if upright else _Orientation()
        pixels = orientation.apply(reformat(frame, format=form).to_ndarray())
        if out is None:
            shape = len(numbers), *(crop.shape if crop else pixels.shape[:2]), *pixels.shape[2:]
            limits.check("unpacked_bytes", math.prod(shape) * pixels.itemsize, "the frames' size")
            out, size = np.empty(shape, pixels.dtype), (pixels.shape[1], pixels.shape[0])
        first, stop = np.searchsorted(numbers, [number, number + 1])
        if crop is None:
            out[first] = pixels
        elif not crop.scales:
            out[first] = Pixels(pixels).cut(crop.region(*size, seed))
        elif form == "rgb24":
            renderer.render_pixels(pixels, [seed], [out[first]])
        else:
            planes, region = np.atleast_3d(pixels)[None], crop.region(*size, seed)
            resized = resize_planes(planes, region, crop.shape, crop.filter)
            out[first] = resized.reshape(out.shape[1:])
        out[first + 1 : stop] = out[first]
    assert out is not None
    return Cropper(crop, limits).boxed([out], size, seed) if crop else out


def _pixel_format(stored: Any, crop: Transform | None) -> str:
    """What FFmpeg converts frames to. Grey of 16 bits is a measurement, such as a distance."""
    bits = max((component.bits for component in stored.components), default=8)
    is_grey = stored.name.startswith("gray") and bits <= 16
    if crop.depth == "keep" if crop else is_grey and bits == 16:
        if is_grey:
            return f"gray{bits}le" if bits > 8 else "gray"
        return "rgb48le" if bits > 8 else "rgb24"
    if is_grey and bits == 16:
        raise SampleError(
            "the transform would cut grey values of 16 bits to 8", "give it depth='keep'"
        )
    return "rgb24"
