"""Resampling, and segments of long recordings."""

import io
import struct

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr

import wdsray
from tests.support.datasets import SHARED, needs_shared, write_shards
from tests.support.payloads import assert_same, decode, noise, tone, written
from tests.support.servers import http_server
from wdsray.errors import SampleError, ShardError, WdsrayWarning
from wdsray.media.audio_video.audio import ogg_pages
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import CHUNK_OF, CHUNK_START, CHUNK_STOP
from wdsray.media.decoder import Decoder

SEGMENTS = Audio(start="start", duration="duration")


def sound(samples, form="WAV", subtype=None, rate=16000):
    return written(soundfile.write, samples, rate, subtype, format=form)


def segment(data, option=SEGMENTS, **joined):
    return Decoder(audio=option).for_field("wav")(data, 0, joined).samples


def test_audio_is_mixed_down_and_resampled():
    stereo, option = tone(4410, 2), Audio(rate=16000, mono=True)
    found = decode("wav", sound(stereo, rate=44100), audio=option)
    assert_same(found.samples, soxr.resample(stereo.mean(1), 44100, 16000))
    assert (found.rate, found.samples.shape) == (16000, (1600,))
    assert decode("wav", sound(stereo), audio=Audio(rate=8000)).samples.shape == (2205, 2)
    sides = [sound(side) for side in stereo.T]
    assert_same(Decoder(audio=option).stack("wav", sides, 0).samples, stereo.mean(1))


@pytest.mark.parametrize(
    "kind", [("WAV", "PCM_24"), ("WAV", "ULAW"), ("FLAC",), ("OGG",), ("OGG", "OPUS"), ("MP3",)]
)
def test_a_segment_is_that_part_of_the_whole(kind):
    data = sound(tone(96000, 2) * np.linspace(0.2, 1, 96000)[:, None], *kind)
    whole, lazy = segment(data), LazyBytes(len(data), lambda start, stop: data[start:stop])
    for start, duration, part in [
        (3.25, 1.5, slice(52000, 76000)),
        (0, 0.01, slice(160)),
        (5, None, slice(80000, None)),
        (5.5, 0.51, slice(88000, None)),
    ]:
        found = segment(data, start=start, duration=duration)
        exact = kind[0] in ("WAV", "FLAC")
        np.testing.assert_allclose(found, whole[part], atol=0 if exact else 2e-3, rtol=0)
        assert_same(segment(lazy, start=start, duration=duration), found)
    for start, duration in [(5.5, 1), (7, None), (-1, 1), ("0:01", 1)]:
        with pytest.raises(SampleError, match="seconds"):
            segment(data, start=start, duration=duration)


@pytest.mark.parametrize(("column", "size"), [("duration", 0.33333), ("wav.frames", 5000)])
def test_chunks_tile_a_segment(column, size):
    data, length = sound(tone()), 16000 if size > 1 else 1
    edges = [*np.arange(0, length, size), length]
    chunks = [{CHUNK_OF: column, CHUNK_START: a, CHUNK_STOP: b} for a, b in zip(edges, edges[1:])]  # noqa: B905, RUF007
    pieces = [segment(data, start=0.25, duration=1, **chunk) for chunk in chunks]
    assert_same(np.concatenate(pieces), tone()[4000:20000])


@pytest.mark.parametrize(("column", "size"), [("wav.duration", 4), ("wav.frames", 64_000)])
def test_chunks_of_a_long_recording_make_it_up(tmp_path, column, size):
    whole = tone(150_000)
    talk = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "wav": sound(whole)}], 1))
    for chunks in (talk.chunk(column, size).decode(), talk.decode().chunk(column, size)):
        pieces = [chunks[number]["wav"] for number in range(3)]
        assert_same(pieces, np.split(whole, [64_000, 128_000]))


def test_a_failed_fetch_is_not_taken_for_a_bad_file():
    data = sound(noise(200_000, dtype="int16"), "FLAC")

    def fetch(start, stop):
        if start:
            raise ShardError("has changed")
        return data[:stop]

    with pytest.raises(ShardError, match="has changed"):
        segment(LazyBytes(len(data), fetch), start=9, duration=1)


@pytest.mark.parametrize(("form", "seconds", "share"), [("WAV", 3600, 0.001), ("FLAC", 600, 0.02)])
def test_a_segment_fetches_little_of_a_long_recording(tmp_path, form, seconds, share):
    samples = np.resize(noise(100_003, dtype="int16") >> 4, seconds * 8000)
    data = sound(samples, form, rate=8000)
    write_shards(tmp_path, [{"__key__": "talk", "wav": data}], 1)
    table = pd.DataFrame({"key": ["talk"], "start": [500.0], "duration": [1.0]})
    with http_server(tmp_path) as server:
        talks = wdsray.read(server.url("part-000.tar")).join(table, on="key")
        batches = talks.decode(audio=SEGMENTS).batch(1)
        with batches.loader(local=True, format="numpy") as loader:
            server.reset()
            [batch] = loader
        assert 0 < server.bytes < share * len(data)
    assert_same(batch["wav"][0], samples[4_000_000:4_008_000] / np.float32(2**15))


@needs_shared
@pytest.mark.parametrize("form", ["WAV", "FLAC"])
def test_segments_of_joined_recordings_equal_the_clips(tmp_path, form):
    clips = wdsray.read(SHARED / "fsdd" / "digits-00{0,1}.tar").select("wav").decode()
    [stored] = clips.batch(1000, collate=list).loader(local=True, format="numpy")
    recordings, rows = [], []
    for number in range(3):
        own, key, at = stored[number::3], f"long{number}", 0
        joined = np.concatenate([clip["wav"] for clip in own])
        recordings.append(
            {"__key__": key, "wav": sound((joined * 2**15).astype("i2"), form, rate=8000)}
        )
        for clip in own:
            rows.append((key, clip["__key__"], at / 8000, len(clip["wav"]) / 8000))
            at += len(clip["wav"])
    manifest = pd.DataFrame(rows, columns=["key", "clip", "start", "duration"])
    long = wdsray.read(write_shards(tmp_path, recordings, 2))
    segments = long.join(manifest, on="key", duplicates="expand").shuffle().decode(audio=SEGMENTS)
    batches = segments.batch(64, collate=list).loader(local=True, format="numpy")
    found = {one["clip"]: (one["wav"], one["wav.rate"]) for batch in batches for one in batch}
    assert len(found) == len(stored) > 100
    for clip in stored:
        assert_same(found[clip["__key__"]], (clip["wav"], clip["wav.rate"]))


@pytest.mark.filterwarnings("error::wdsray.errors.WdsrayWarning")
def test_a_batch_of_different_rates_warns_once(tmp_path):
    files = [sound(tone(99), rate=8000 * (1 + number % 2)) for number in range(8)]
    clips = [{"__key__": f"c{number}", "wav": data} for number, data in enumerate(files)]
    stored = wdsray.read(write_shards(tmp_path, clips, 1))
    for samples in (stored.decode().select("wav"), stored.to_tuple("wav").decode()):
        with pytest.warns(WdsrayWarning, match=r"different rates in 'wav'.*Audio") as caught:
            list(samples.batch(2).loader(local=True))
        assert len(caught) == 1
    assert stored.decode().select("wav")[1]["wav.rate"] == 16000
    for samples in (stored.decode(audio=Audio(rate=8000)), stored.decode().map(lambda s: s["wav"])):
        assert len(list(samples.batch(2).loader(local=True))) == 4


def test_segments_need_their_columns(tmp_path):
    talks = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "wav": sound(tone())}], 1))
    with pytest.raises(wdsray.WdsrayError, match=r"(?s)'start', 'duration'.*join\(\)"):
        talks.decode(audio=SEGMENTS)[0]


def test_a_whole_file_with_a_sloppy_length_or_ending_is_read():
    data = sound(tone(1600))
    for file_size, size in [(3236, 3244), (3244, 3244), (3236, 3208), (0x7FFF0024, 0x7FFF0000)]:
        sloppy = bytearray(data)
        sloppy[4:8], sloppy[40:44] = struct.pack("<I", file_size), struct.pack("<I", size)
        assert_same(decode("wav", bytes(sloppy)).samples, tone(1600))
    for form in ("WAV", "FLAC", "OGG", "MP3"):
        data = sound(tone(), form)
        assert_same(decode("wav", data + b"TAG" + bytes(125)), decode("wav", data))


def test_an_ogg_stream_needs_no_end_flag():
    data = sound(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), "OGG")
    unflagged = data[: list(ogg_pages(data))[-1].start]
    wanted = soundfile.read(io.BytesIO(unflagged), dtype="float32")[0]
    assert len(wanted) > 16000
    assert_same(decode("ogg", unflagged).samples, wanted)


def test_an_mp3_stream_that_stops_inside_a_frame_is_read_with_a_warning():
    data = sound(tone(), "MP3")
    bare = data[data.index(data[:2], data.index(b"Xing")) :]
    with pytest.warns(WdsrayWarning, match="inside a frame"):
        found = decode("mp3", bare[:-9]).samples
    assert_same(found, decode("mp3", bare).samples[:-576])
