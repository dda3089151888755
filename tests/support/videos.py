"""Small videos and sound tracks, made and read by PyAV alone."""

import io
import tempfile
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np

from tests.support.payloads import picture


@contextmanager
def muxer(form, options=None):
    """A container, and a list that gets the file's bytes when it is closed."""
    result = []
    with tempfile.NamedTemporaryFile() as file:
        with av.open(file.name, "w", form, container_options=options) as container:
            yield container, result
        result.append(file.read())


def film(
    count=90,
    form="mp4",
    codec="libx264",
    options=None,
    rate=25,
    times=None,
    lost=0,
    container_options=None,
    turn=None,
    sound=None,
    sound_at=0,
):
    """A pan over a picture, of 64 x 48.

    Args:
        times: Each frame's, in frames of `rate`.
        lost: How many packets are missing at the start.
        turn: Degrees counter-clockwise, and whether to mirror after that.
        sound: Samples at 16 kHz, which are stored without loss from `sound_at` seconds on.
    """
    times = range(count) if times is None else times
    scene = np.asarray(picture(64 + len(times), 48))
    with muxer(form, container_options) as (container, result):
        if options is None and codec == "libx264":
            options = {"x264-params": "keyint=20:bframes=3:b-adapt=0"}
        stream = container.add_stream(codec, rate, dict(options or {}), width=64, height=48)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.thread_count = 1
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        packets = [] if sound is None else _encoded(container, "pcm_f32le", sound, 16000, sound_at)
        pictures = []
        for left, time in enumerate(times):
            frame = av.VideoFrame.from_ndarray(scene[:, left : left + 64].copy(), "rgb24")
            frame.pts, frame.time_base = int(time), 1 / Fraction(rate)
            pictures += stream.encode(frame)
        container.mux([*pictures, *stream.encode()][lost:] + packets)
    return result[0]


def track(samples, form, codec, rate=48000):
    """A file with only sound, from (frames,) or (frames, channels)."""
    with muxer(form) as (container, result):
        container.mux(_encoded(container, codec, samples, rate, 0))
    return result[0]


def _encoded(container, codec, samples, rate, seconds):
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[samples[0].size]
    stream, packets = container.add_stream(codec, rate, layout=layout, bit_rate=48000), []
    for start in range(0, len(samples), 1000):
        block = samples[start : start + 1000].astype(np.float32).reshape(1, -1)
        frame = av.AudioFrame.from_ndarray(block, "flt", layout)
        frame.rate, frame.time_base = rate, Fraction(1, rate)
        frame.pts = round(seconds * rate) + start
        packets += stream.encode(frame)
    return packets + stream.encode()


def all_frames(data):
    """Every frame as RGB, and its seconds from the first."""
    with av.open(io.BytesIO(data)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frames = list(container.decode(video=0))
        pixels = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
    times = np.sort([frame.time for frame in frames if frame.time is not None])
    return pixels, times - times[0]


def all_samples(data):
    """The sound as float32: (frames,) or (frames, channels)."""
    with av.open(io.BytesIO(data)) as container:
        packer = av.AudioResampler("flt")
        frames = [one for frame in container.decode(audio=0) for one in packer.resample(frame)]
        blocks = [frame.to_ndarray().reshape(frame.samples, -1) for frame in frames]
    samples = np.concatenate(blocks)
    return samples[:, 0] if samples.shape[1] == 1 else samples
