"""Small videos, made and read by PyAV alone."""

import io
import tempfile
from fractions import Fraction

import av
import numpy as np

from tests.support.payloads import picture


def film(
    count=90,
    form="mp4",
    codec="libx264",
    options=None,
    variable=False,
    first=0,
    faststart=False,
    container_options=None,
):
    """A pan over a picture, of 64 x 48 at 25 frames a second. `first` is the first frame's time."""
    scene, gaps = (
        np.asarray(picture(64 + count, 48)),
        np.random.default_rng(0).integers(1, 4, count),
    )
    times = first + (np.cumsum(gaps) - gaps[0] if variable else np.arange(count))
    flags = {"movflags": "faststart"} if faststart else container_options
    with tempfile.NamedTemporaryFile() as file:
        with av.open(file.name, "w", form, container_options=flags) as container:
            options = options or {"x264-params": "keyint=20:bframes=3:b-adapt=0"}
            stream = container.add_stream(codec, 25, options, width=64, height=48)
            for left, time in enumerate(times.tolist()):
                frame = av.VideoFrame.from_ndarray(scene[:, left : left + 64].copy(), "rgb24")
                frame.pts, frame.time_base = time, Fraction(1, 25)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return file.read()


def all_frames(data):
    """Every frame as RGB, and its time."""
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(video=0))
        return np.stack([f.to_ndarray(format="rgb24") for f in frames]), [f.time for f in frames]
