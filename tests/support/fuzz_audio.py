"""Fuzz the audio path under a cap on memory and time.

    python -m tests.support.fuzz_audio SECONDS [SEED]

A sound file must give what soundfile or PyAV gives, whole and by segment. A damaged one must give a
`SampleError`, or samples that agree with its columns and with the library, where that reads it too.
"""

import faulthandler
import io
import random
import resource
import sys
import time
import warnings
from collections import Counter
from functools import cache

import av
import numpy as np
import soundfile

from tests.support.payloads import written
from tests.support.videos import all_samples, track
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media.audio_video import audio
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import Segment

MEMORY, SECONDS = 1 << 30, 30  # The process may grow by this much, and a seed may take this long.
PLAIN = [
    *(("WAV", one) for one in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT", "ULAW", "IMA_ADPCM")),
    *(("WAV", "MS_ADPCM"), ("RF64", "PCM_16"), ("AIFF", "PCM_16"), ("CAF", "ALAC_16")),
    *(("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("MP3", "MPEG_LAYER_III")),
]
OTHERS = [("ipod", "aac"), ("adts", "aac"), ("webm", "libopus"), ("ogg", "flac"), ("asf", "wmav2")]


@cache
def sound_file(kind: tuple[str, str], frames: int, channels: int) -> bytes:
    samples = np.random.default_rng(frames).uniform(-0.3, 0.3, (frames, channels))
    if kind in PLAIN:
        return written(soundfile.write, samples, 16000, kind[1], format=kind[0])
    return track(samples, *kind, rate=16000)


def reference(kind: tuple[str, str], data: bytes, frames: int) -> np.ndarray | None:
    """The library's first `frames` frames, or None if it refuses the file."""
    try:
        if kind in PLAIN:
            return soundfile.read(io.BytesIO(data), frames, dtype="float32")[0]
        return all_samples(data)[:frames]
    except (soundfile.LibsndfileError, av.FFmpegError, ValueError, IndexError, OSError):
        return None


def edited(rng: random.Random, data: bytes) -> bytes:
    """Most damage falls in the headers at either end, and much of it makes a size huge."""
    near = rng.randrange(min(rng.choice([64, 800]), len(data)))
    at = rng.choice([near, near, len(data) - 1 - near, rng.randrange(len(data))])
    some = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\x7f\xff\xff\xf0", bytes(4)])
    head, tail = data[:at], data[at:]
    return head + rng.choice([some + tail[len(some) :]] * 4 + [some + tail, tail[1:], b""])


def outcome(data, segment: Segment) -> audio.Waveform | None:
    try:
        return audio.decode(data, Limits(), segment)
    except SampleError:
        return None


def check(found: np.ndarray, wanted: np.ndarray, label: str) -> None:
    """An MP3 decoder rounds differently after a seek, and damage can make it very loud."""
    peak = np.nan_to_num(np.abs(wanted)).max(initial=1)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-6 * peak, err_msg=label)


def fuzz(seed: int) -> Counter:
    """Try some files, sound and damaged. Returns how often each thing came of it."""
    rng, seen = random.Random(seed), Counter()
    for _ in range(20):
        kind = rng.choice(PLAIN + OTHERS)
        data = sound_file(kind, rng.choice([3000, 20000]), rng.randint(1, 2))
        whole, label = audio.decode(data, Limits(), Segment()), f"seed {seed}, {kind}"
        check(whole.samples, reference(kind, data, 10**6), label)
        first, stop = sorted(rng.choices(range(len(whole.samples) + 1), k=2))
        lazy = LazyBytes(len(data), lambda start, stop, data=data: data[start:stop])
        part = audio.decode(lazy, Limits(), Segment(frames=(first, stop))).samples
        check(part, whole.samples[first:stop], label)

        data = edited(rng, data)
        outcome(data, Segment(frames=(first, stop)))
        if (found := outcome(data, Segment())) is None:
            seen["refused"] += 1
            continue
        assert audio.header(data)[::2] == (len(found.samples), found.rate), label
        wanted = reference(kind, data, len(found.samples))
        # Where libsndfile stops early or guesses at a broken header, there is nothing to compare.
        if compared := wanted is not None and wanted.shape == found.samples.shape:
            check(found.samples, wanted, label)
        seen["agreed" if compared else "read"] += 1
    return seen


def main() -> None:
    seconds, seed, *_ = *map(int, sys.argv[1:]), 0
    warnings.simplefilter("ignore")
    with open("/proc/self/statm") as sizes:
        cap = int(sizes.read().split()[0]) * resource.getpagesize() + MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    end, seen = time.monotonic() + seconds, Counter()
    while time.monotonic() < end:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        seen += fuzz(seed)
        seed += 1
    print(f"audio agreed up to seed {seed}: {dict(seen)}")


if __name__ == "__main__":
    main()
