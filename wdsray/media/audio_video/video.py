"""Video through PyAV. Only the frames that the wanted ones depend on are decoded.

Reading a container's packets is cheap, and tells the time of each frame and where the keyframes
are. So frames are chosen by their number, which holds under a variable frame rate too. Pixels come
as stored: a rotation tag is never applied.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from wdsray.common.limits import Limits
from wdsray.errors import SampleError, require
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.audio_video.lazy_bytes import Data, as_file
from wdsray.media.audio_video.segments import SLACK, Segment, past_the_end
from wdsray.media.crops.cropper import Cropper
from wdsray.media.crops.render import Renderer
from wdsray.media.values import damaged

# FFmpeg's other formats include playlists, which would open the files and URLs that they name.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf"
_EARLY = 1e-4  # Seconds. A frame that a time names exactly is not lost to rounding.


class Header(NamedTuple):
    duration: float
    frames: int
    width: int
    height: int


class _Timeline(NamedTuple):
    """Packets in decoding order, and when each frame is shown if they say so."""

    packets: list[Any]
    times: list[int] | None


def header(data: bytes) -> Header:
    """The video's facts, from its packets."""
    with _open(data) as stream:
        packets, times = _timeline(stream)
        times = _decoded_times(stream, packets) if times is None else times
        last = next((packet.duration for packet in packets if packet.pts == times[-1]), None)
        ticks = times[-1] - times[0] + (last or _step(stream, times))
        return Header(float(ticks * stream.time_base), len(times), stream.width, stream.height)


def clip(data: Data, option: Video, seed: int, limits: Limits, segment: Segment | None) -> Any:
    """uint8 (T, H, W, 3). Each frame is cropped as it comes, so only one is at full size."""
    crop, out = option.image, None
    renderer = Renderer([crop] if crop else [], 3, limits)
    for pixels, places in decode(data, option, seed, limits, segment):
        height, width, _ = pixels.shape
        if out is None:
            out = np.empty((len(places), *(crop.shape if crop else (height, width)), 3), np.uint8)
        first, *repeats = np.flatnonzero(places)
        if crop:
            renderer.render_pixels(pixels, [seed], [out[first]])
        else:
            out[first] = pixels
        out[repeats] = out[first]
    assert out is not None
    return Cropper(crop, limits).boxed([out], (width, height), seed) if crop else out


def decode(
    data: Data, option: Video, seed: int, limits: Limits, segment: Segment | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each distinct frame that `option` asks for as RGB, with a mask of its places in the clip."""
    with _open(data) as stream:
        limits.check("pixels", stream.width * stream.height, "a frame's pixel count")
        # The decoder refuses a larger frame, should the size change partway.
        stream.codec_context.options = {
            "max_pixels": str(min(limits.pixels + (1 << 20), 2**31 - 1))
        }
        start, stop = _interval(segment)
        packets, times = _timeline(stream, start, stop)
        shown = _decoded_times(stream, packets) if times is None else times
        inside = _within(stream, shown, segment) if segment else range(len(shown))
        numbers = inside.start + choose(len(inside), option, seed)
        height, width = option.image.shape if option.image else (stream.height, stream.width)
        limits.check("pixels", len(numbers) * width * height, "the frames' pixel count")
        limits.check("unpacked_bytes", len(numbers) * width * height * 3, "the frames' size")
        wanted = np.unique(numbers).tolist()
        found: Iterator[tuple[int, Any]]
        if times is None:
            found = ((n, f) for n, f in enumerate(_frames(stream, packets)) if n in wanted)
        else:
            found = _sought(stream, packets, {times[number]: number for number in wanted})
        size, scaler = {"width": stream.width, "height": stream.height}, _reformatter()
        for number, frame in found:
            if frame.is_corrupt:
                raise damaged("video", f"frame {number:,} is corrupt")
            wanted.remove(number)
            rgb = scaler.reformat(frame, format="rgb24", threads=1, **size)
            yield rgb.to_ndarray(), numbers == number
            if not wanted:
                return
        raise damaged("video", f"frame {wanted[0]:,} does not decode")


def choose(count: int, option: Video, seed: int) -> np.ndarray:
    """The numbers of the frames to take out of `count`, in order."""
    frames, stride = option.frames, option.stride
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


@contextmanager
def _open(data: Data) -> Iterator[Any]:
    """The video stream."""
    av = require("av", "video", "Video")
    safe = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    with as_file(data) as file:
        try:
            with av.open(file, "r", container_options=safe, metadata_errors="ignore") as container:
                cover = av.stream.Disposition.attached_pic
                streams = [one for one in container.streams.video if not one.disposition & cover]
                if not streams or streams[0].codec_context is None:
                    raise damaged("video", "it has no video stream of a known codec")
                streams[0].codec_context.thread_count = 1
                yield streams[0]
        except (av.FFmpegError, OSError) as error:
            raise damaged("video", error.strerror or error) from error


def _reformatter() -> Any:
    from av.video.reformatter import VideoReformatter

    return VideoReformatter()


def _interval(segment: Segment | None) -> tuple[float, float]:
    """In seconds from the first frame."""
    if segment is None:
        return 0, math.inf
    length = math.inf if segment.duration is None else segment.duration
    low, high = segment.seconds or (0, length)
    return segment.start + low, segment.start + high


def _timeline(stream: Any, start: float = 0, stop: float = math.inf) -> _Timeline:
    """From the keyframe before `start`, if the container has an index, to a little past `stop`."""
    container, origin = stream.container, stream.start_time or 0
    is_matroska = container.format.name.startswith("matroska")
    indexed = is_matroska or container.format.name.startswith("mov")
    if indexed and start > 1:  # A second early, for frames that are shown before their keyframe.
        container.seek(origin + int((start - 1) / stream.time_base), stream=stream)
    late = origin + (stop + 1) / stream.time_base if indexed else math.inf
    packets, count, end = list[Any](), 0, 0.0
    for packet in container.demux():
        if is_matroska and packet.pts is not None:
            end = max(end, (packet.pts + (packet.duration or 0)) * float(packet.time_base))
        if not packet.size or packet.stream_index != stream.index:
            continue
        if packet.is_corrupt:
            raise damaged("video", "it is cut short, or a packet is corrupt")
        count += 1
        if packets or packet.is_keyframe:
            packets.append(packet)
        if packet.dts is not None and packet.dts > late:
            break
    else:
        if not (indexed and start > 1):
            _check_whole(stream, count, end)
    times = [packet.pts for packet in packets if not packet.is_discard]
    if not times:
        raise damaged("video", "it has no frames")
    if container.format.name in ("avi", "asf", "mpeg") or None in times:
        return _Timeline(packets, None)
    times = sorted(time for time in times if time >= packets[0].pts)
    return _Timeline(packets, times if 0 < len(set(times)) == len(times) else None)


def _check_whole(stream: Any, packets: int, end: float) -> None:
    """FFmpeg takes a file that is cut short for a shorter video."""
    container = stream.container
    if container.format.name.startswith("mov") and packets < len(stream.index_entries):
        raise damaged("video", f"it is cut short at {packets:,} of {stream.frames:,} frames")
    stated = (container.duration or 0) / 1e6
    if 0 < end < stated - 0.5:
        raise damaged("video", f"it is cut short at {end:,.1f} of {stated:,.1f} s")


def _step(stream: Any, times: list[int]) -> float:
    """The usual time from one frame to the next."""
    if len(times) > 1:
        return (times[-1] - times[0]) / (len(times) - 1)
    return 1 / (stream.guessed_rate or 25) / stream.time_base


def _decoded_times(stream: Any, packets: list[Any]) -> list[int]:
    """For containers that do not say when frames are shown: count them, at a constant rate."""
    count = sum(1 for _ in _frames(stream, packets))
    if not count:
        raise damaged("video", "no frame decodes")
    step, origin = _step(stream, []), stream.start_time or 0
    return [origin + round(number * step) for number in range(count)]


def _within(stream: Any, times: list[int], segment: Segment) -> range:
    """The numbers of the frames in a segment. One that holds none gets the frame on show."""
    start, stop = _interval(segment)
    seconds = (np.array(times) - (stream.start_time or 0)) * float(stream.time_base)
    end = seconds[-1] + float(_step(stream, times) * stream.time_base)
    if stream.duration:
        end = max(end, float(stream.duration * stream.time_base))
    if start >= end or end + max(SLACK, 0.25) < stop < math.inf:  # Sound often runs a little on.
        raise past_the_end(start, stop, end)
    first, last = np.searchsorted(seconds, [start - _EARLY, stop - _EARLY]).tolist()
    inside = range(first, last) or range(max(first - 1, 0), max(first, 1))
    if segment.frames and not (inside := inside[slice(*segment.frames)]):
        problem = f"it has no frames from {segment.frames[0]:,} to {segment.frames[1]:,}"
        raise SampleError(problem, "chunk by the video's own column, such as 'mp4.frames'")
    return inside


def _frames(stream: Any, packets: list[Any], wanted: Any = None) -> Iterator[Any]:
    """Decode from a keyframe on. Frames that are neither `wanted` nor referred to are skipped."""
    codec = stream.codec_context
    if codec.is_open:
        codec.flush_buffers()
    for packet in packets:
        codec.skip_frame = "DEFAULT" if wanted is None or packet.pts in wanted else "NONREF"
        yield from codec.decode(packet)
    yield from codec.decode(None)


def _sought(stream: Any, packets: list[Any], wanted: dict[int, int]) -> Iterator[tuple[int, Any]]:
    """The frames at these times, with their numbers."""
    keys = [place for place, packet in enumerate(packets) if packet.is_keyframe]
    key_times = [packets[place].pts for place in keys]
    runs: list[list[int]] = []
    for first, last in sorted(
        (keys[max(bisect_right(key_times, packet.pts) - 1, 0)], place)
        for place, packet in enumerate(packets)
        if packet.pts in wanted
    ):
        if runs and first <= runs[-1][1] + 1:
            runs[-1][1] = max(runs[-1][1], last)
        else:
            runs.append([first, last])
    for first, last in runs:
        for frame in _frames(stream, packets[first : last + 1], wanted):
            if frame.pts in wanted:
                yield wanted.pop(frame.pts), frame
