"""Resampling, and segments of long recordings."""

import datetime
import gc
import io
import json
import struct
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr

import wdsray
from tests.support import fuzz_audio
from tests.support.datasets import SHARED, needs_shared, write_shards
from tests.support.payloads import assert_same, decode, noise, tone, written
from tests.support.servers import http_server
from tests.support.videos import all_samples, track
from wdsray.errors import SampleError, ShardError, WdsrayWarning
from wdsray.media.audio_video import ogg
from wdsray.media.audio_video.decode_options import Audio
from wdsray.media.audio_video.lazy_bytes import LazyBytes
from wdsray.media.audio_video.segments import CHUNK_OF, CHUNK_START, CHUNK_STOP
from wdsray.media.decoder import Decoder
from wdsray.media.encoder import encode

SEGMENTS = Audio(start="start", duration="duration")


def teardown_module():
    gc.collect()  # PyAV's resamplers own threads, and a forked child hangs if it collects one.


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
        assert_same(found, whole[part])
        assert_same(segment(lazy, start=start, duration=duration), found)
    for start, duration in [(5.5, 1), (7, None), (-1, 1), ("soon", 1)]:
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
    unflagged = data[: list(ogg.pages(data))[-1].start]
    wanted = soundfile.read(io.BytesIO(unflagged), dtype="float32")[0]
    assert len(wanted) > 16000
    assert_same(decode("ogg", unflagged).samples, wanted)


def test_an_mp3_stream_that_stops_inside_a_frame_is_read_with_a_warning():
    data = sound(tone(), "MP3")
    bare = data[data.index(data[:2], data.index(b"Xing")) :]
    with pytest.warns(WdsrayWarning, match="inside a frame"):
        found = decode("mp3", bare[:-9]).samples
    assert_same(found, decode("mp3", bare).samples[:-576])


def speech(seconds, rate, channels=1):
    hiss = np.random.default_rng(0).normal(0, 0.05, (round(seconds * rate), channels)).squeeze()
    return (hiss.T * np.abs(np.sin(np.arange(len(hiss)) / rate * 3))).T.astype(np.float32)


def one_sample(folder, **fields):
    return wdsray.read(write_shards(folder, [{"__key__": "a", **fields}], 1))


@pytest.mark.parametrize(("field", "seconds"), [("ogg", 150), ("opus", 12), ("mp3", 12)])
def test_segments_far_into_a_lossy_recording(field, seconds):
    data = encode(field, speech(seconds, 8000), rate=8000)
    whole = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    for start in (7.3, 9.01, seconds - 1.25, seconds - 0.25):
        found, wanted = segment(data, start=start, duration=0.25), whole[round(start * 8000) :]
        np.testing.assert_allclose(found, wanted[:2000], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("field", "form", "codec", "channels"),
    [
        ("m4a", "ipod", "aac", 2),
        ("m4a", "ipod", "alac", 1),
        ("aac", "adts", "aac", 1),
        ("mp4", "mp4", "aac", 8),
        ("webm", "webm", "libopus", 2),
        ("ogg", "ogg", "flac", 2),
        ("wma", "asf", "wmav2", 1),
    ],
)
def test_other_formats_equal_pyavs_decode(tmp_path, field, form, codec, channels):
    data = track(speech(0.8, 48000, channels), form, codec)
    samples = one_sample(tmp_path, **{field: data})
    whole = samples.decode(audio=Audio())[0][field]
    assert_same(whole, all_samples(data))
    facts = samples.metadata(*(f"{field}.{fact}" for fact in ("duration", "channels", "rate")))
    assert facts.iloc[0, -3:].tolist() == [len(whole) / 48000, channels, 48000]
    for fact, size in [("duration", 0.5), ("frames", 24000)]:
        pieces = samples.chunk(f"{field}.{fact}", size).decode(audio=Audio(), video=wdsray.Video())
        assert_same([pieces[number][field] for number in range(2)], np.split(whole, [24000]))


def test_an_mp3_may_begin_with_other_bytes():
    data = sound(tone(), "MP3")
    whole, tag = decode("mp3", data).samples, b"ID3\3\0\0\0\0\0\x10" + bytes(16)
    for start in (bytes(400), tag + bytes(300), tag + tag, b"junk"):
        assert_same(decode("mp3", start + data).samples, whole)
    middle = decode("mp3", data[len(data) // 3 :]).samples
    assert len(whole) / 2 < len(middle) < len(whole)


@pytest.mark.parametrize("field", ["ogg", "opus"])
def test_ogg_files_that_were_joined_are_read_to_the_end(tmp_path, field):
    files = [encode(field, speech(seconds, 16000), rate=16000) for seconds in (1, 2, 0.5)]
    whole = np.concatenate([decode(field, one).samples for one in files])
    samples = one_sample(tmp_path, ogg=b"".join(files))
    assert_same(samples.decode()[0]["ogg"], whole)
    assert samples.metadata("ogg.duration")["ogg.duration"].tolist() == [3.5]
    assert_same(segment(b"".join(files), start=0.75, duration=2.5), whole[12000:52000])
    with pytest.raises(SampleError, match="change partway"):
        decode(field, files[0] + encode(field, tone(), rate=8000))


def test_a_duration_may_count_an_encoders_padding():
    data = sound(tone(44100), "MP3", rate=44100)
    assert len(segment(data, start=0, duration=1.06)) == 44100


def test_a_tiny_file_that_states_a_huge_length_takes_no_memory():
    data = bytearray(sound(tone(99), "FLAC"))
    data[22:26] = (2**31).to_bytes(4)
    tracemalloc.start()
    with pytest.raises(SampleError, match="cut short"):
        decode("flac", bytes(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 24


def test_the_fuzzer_finds_nothing():
    assert sum(fuzz_audio.fuzz(0).values()) > 0


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("00:00:00.500", "00:00:01,250"),
        ("0:00.5", "0 days 00:00:01.250000"),
        (pd.Timedelta(seconds=0.5), pd.Timedelta(seconds=1.25)),
        (datetime.time(microsecond=500_000), "1.25"),
    ],
)
def test_times_in_any_spelling(tmp_path, start, end):
    table = pd.DataFrame({"key": ["a"], "from": [start], "to": [end]})
    talks = one_sample(tmp_path, wav=sound(tone())).join(table, on="key")
    found = talks.decode(audio=Audio(start="from", end="to")).select("wav", "wav.duration")[0]
    assert_same(found["wav"], tone()[8000:20000])
    assert found["wav.duration"] == 0.75


def test_times_from_a_samples_own_json(tmp_path):
    times = json.dumps({"start": 0.5, "length": "00:00:00.25"}).encode()
    talks = one_sample(tmp_path, wav=sound(tone()), json=times)
    found = talks.select("wav").decode(audio=Audio(start="json.start", duration="json.length"))[0]
    assert_same(found["wav"], tone()[8000:12000])
    assert "json.start" not in found
    with pytest.raises(SampleError, match=r"'json\.begin' gives this segment no start"):
        talks.decode(audio=Audio(start="json.begin"))[0]


def test_a_cell_that_holds_no_time_is_an_error(tmp_path):
    rows = ["0.5,", "0.5,NA", "#REF!,1", "n/a,1", ",1", "0.5,#REF!", "0.25,1"]
    (table := tmp_path / "table.csv").write_text(
        "key,start,duration\n" + "".join(f"a,{row}\n" for row in rows)
    )
    stored = [{"__key__": key, "wav": sound(tone())} for key in "ab"]
    talks = wdsray.read(write_shards(tmp_path, stored, 1))
    parts = talks.join(table, on="key", duplicates="expand", missing="keep").decode(audio=SEGMENTS)
    assert [len(parts[number]["wav"]) for number in (0, 1, 6, 7)] == [16000, 16000, 16000, 24000]
    for number, problem in enumerate(["'#REF!'", "'n/a'", "no start", "'#REF!'"], 2):
        with pytest.raises(SampleError, match=problem):
            parts[number]


def test_a_segment_that_cuts_nothing_is_an_error(tmp_path):
    table = pd.DataFrame({"key": ["a"], "start": [0.5], "duration": [0.5]})
    talks = one_sample(tmp_path, wav=sound(tone()), xyz=b"?").join(table, on="key")
    assert len(talks.decode(audio=SEGMENTS)[0]["wav"]) == 8000
    assert talks.decode(audio=SEGMENTS).select("xyz")[0]["xyz"] == b"?"
    for samples in (
        talks.select("xyz").decode(audio=SEGMENTS),
        talks.decode(audio=SEGMENTS, codecs={"wav": bytes}),
        talks.decode(video=wdsray.Video(start="start")),
    ):
        with pytest.raises(SampleError, match="cuts no field"):
            samples[0]


def test_after_a_manifest_the_duration_is_the_segments(tmp_path):
    table = pd.DataFrame({"key": "a", "start": [0, 0.25, 1], "duration": [0.25, 1, None]})
    talks = one_sample(tmp_path, wav=sound(tone())).where("wav.duration", lambda s: s > 1.2)
    parts = talks.join(table, on="key", duplicates="expand")
    short = parts.where("wav.duration", lambda s: s < 0.6).decode(audio=SEGMENTS)
    assert short.metadata("wav.duration")["wav.duration"].tolist() == [0.25, 0.5]
    pieces = parts.chunk("wav.duration", 0.5).decode(audio=SEGMENTS)
    assert [len(pieces[n]["wav"]) for n in range(len(pieces))] == [4000, 8000, 8000, 8000]
    with pytest.raises(wdsray.WdsrayError, match=r"'wav\.duration', which is each segment's"):
        parts.decode(audio=SEGMENTS).batch_by_length("wav.frames", 99999)[0]
    single = talks.join(table[:1], on="key").decode(audio=SEGMENTS)
    assert len(single[0]["wav"]) == 4000
    with pytest.raises(wdsray.WdsrayError, match="table's own 'start', 'duration'"):
        single.metadata("wav.duration")
