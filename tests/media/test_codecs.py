import contextlib
import gzip
import io
import math
import pickle
import struct
import subprocess
import sys
import tarfile
import zipfile
from fractions import Fraction

import msgpack
import numpy as np
import pytest
import soundfile
import torch
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.datasets import SHARED
from tests.support.payloads import assert_same, decode, noise, picture, saved, tone, written
from wdsray.common.limits import Limits
from wdsray.errors import SampleError, WdsrayError
from wdsray.media.audio_video.audio import Waveform
from wdsray.media.decoder import Decoder
from wdsray.media.metadata import extract


def sound(samples, form, subtype=None):
    return written(soundfile.write, samples, 16000, subtype, format=form)


def fact(column, data, field=None):
    first, *path = column.split(".")
    return extract(field or first, data, tuple(path), Limits())


@pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is absent")
@pytest.mark.parametrize("name", ["sample.tgz", "compressed.tar", "mpdata.tar", "tendata.tar"])
def test_values_equal_webdatasets(name):
    theirs = webdataset.autodecode.Decoder([webdataset.imagehandler("l8")])
    with tarfile.open(SHARED / "webdataset" / name) as tar:
        files = [(m.name.split(".", 1)[1], tar.extractfile(m).read()) for m in tar if m.isfile()]
    assert files
    for field, data in files:
        assert_same(decode(field, data), theirs({field: data})[field])


@pytest.mark.parametrize(
    ("field", "data", "value"),
    [
        ("txt", " é\r\n".encode(), " é\r\n"),
        ("cls", b" 7 \r\n", 7),
        ("CLS", b"\xef\xbb\xbf-007", -7),
        ("json", b"[7]", [7]),
        ("json", b"null", None),
        ("json", b"NaN", math.nan),
        ("json", b'"007"', "007"),
        ("meta.Json", b'\xef\xbb\xbf{"a": 1}', {"a": 1}),
        ("json", '{"a": "é"}'.encode("utf-16"), {"a": "é"}),
        ("mp", msgpack.packb({1: b"x"}), {1: b"x"}),
        ("txt.GZ", gzip.compress(b"a", mtime=0) + gzip.compress(b"b", mtime=0), "ab"),
        ("bin.gz", gzip.compress(b"raw", mtime=0), b"raw"),
    ],
)
def test_small_values_come_as_written(field, data, value):
    assert_same(decode(field, data), value)


@pytest.mark.parametrize(
    ("field", "data"),
    [
        *[("cls", data) for data in (b"", b"1.5", b"1_2", b"1 2", b"cat")],
        ("txt", b"caf\xe9"),
        ("json", b'{"a": 1}\n{"a": 2}'),
        ("json", b"[" * 100_000),
        ("mp", b"\x01\x02"),
        ("mp", b"\xdd\xff\xff\xff\xff"),
        ("txt.gz", b""),
        ("npy", written(np.save, np.arange(3)) * 2),
        ("wav", b"<html>Not found</html>"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_is_refused_with_a_fix(field, data):
    with pytest.raises(SampleError, match="Fix: "):
        decode(field, data)


def test_unknown_types_stay_bytes():
    assert [Decoder().for_field(field) for field in ("xyz", "json.bak", "")] == [None] * 3


def test_the_longest_matching_codec_wins_and_survives_pickling():
    decoder = Decoder(codecs={".TXT": len, "raw.txt": bytes.upper, "nii.gz": bytes.hex})
    decoder.for_field("json")
    copy = pickle.loads(pickle.dumps(decoder))
    assert copy.for_field("a.txt")(b"abc", 0) == 3
    assert copy.for_field("a.Raw.txt")(b"abc", 0) == b"ABC"
    assert copy.for_field("txt.gz")(gzip.compress(b"abc"), 0) == 3
    assert copy.for_field("t1.nii.gz")(b"\x1f\x8b", 0) == "1f8b"


@pytest.mark.parametrize(
    ("options", "quoted"),
    [
        ({"image": "rgb8"}, "'rgb8'"),
        ({"image": len}, "len"),
        ({"codecs": [len]}, "len"),
        ({"codecs": {"txt": "utf-8"}}, "'utf-8'"),
        ({"allow_pickle": "no"}, "'no'"),
        ({"limits": 5}, "5"),
    ],
)
def test_bad_arguments_are_quoted(options, quoted):
    with pytest.raises((TypeError, ValueError), match=f"{quoted}.*give"):
        Decoder(**options)


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.zeros((0, 3), "f2"),
        np.asfortranarray(noise(3, 4)),
        np.arange(4, dtype=">i4"),
        np.array(["a", "é"]),
        np.ones(2, [("x", "i2"), ("y", "f4", 2)]),
    ],
)
def test_arrays_are_writable_and_in_native_order(array):
    wanted = array.astype(array.dtype.newbyteorder("="))
    found = decode("npy", written(np.save, array))
    assert_same(found, wanted)
    assert found.flags.writeable
    assert_same(decode("npz", written(np.savez_compressed, a=array)), {"a": wanted})


@pytest.mark.parametrize(
    ("field", "data"),
    [
        ("pkl", pickle.dumps([Fraction(1, 3)])),
        ("npy", written(np.save, np.array([Fraction(1, 3)]))),
        ("pth", written(lambda out: torch.save([Fraction(1, 3)], out))),
    ],
    ids=["pkl", "npy", "pth"],
)
def test_pickles_are_opt_in(field, data):
    with pytest.raises(SampleError, match="allow_pickle"):
        decode(field, data)
    assert decode(field, data, allow_pickle=True)[0] == Fraction(1, 3)


def test_weights_saved_from_a_gpu_load_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    data = written(lambda out: torch.save({"w": torch.arange(3)}, out))
    assert b"cuda:0" in data
    assert_same(decode("pth", data)["w"].numpy(), np.arange(3))


def test_limits_refuse_and_can_be_raised():
    cases = [
        ("txt.gz", gzip.compress(bytes(5000)), "unpacked_bytes"),
        ("npy", written(np.save, np.zeros(5000, "u1")), "unpacked_bytes"),
        ("npz", written(np.savez_compressed, np.zeros(5000, "u1")), "unpacked_bytes"),
        ("pth", written(lambda out: torch.save(torch.zeros(1250), out)), "unpacked_bytes"),
        ("wav", sound(tone(1250), "WAV"), "unpacked_bytes"),
        ("flac", sound(tone(1250), "FLAC"), "unpacked_bytes"),
        ("json", b"[" * 101 + b"]" * 101, "json_depth"),
        ("mp", b"\x91" * 100 + b"\x90", "json_depth"),
    ]
    for field, data, name in cases:
        with pytest.raises(SampleError, match=name):
            decode(field, data, limits=Limits(**{name: 100}))
        assert len(decode(field, data, limits=Limits(**{name: 10_000})))
    assert len(decode("json", b"[" + b'["["],' * 999 + b"[]]")) == 1000


def test_an_absurd_array_header_is_refused_before_allocating():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**9)}
    data = written(np.lib.format.write_array_header_1_0, header)
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("a.npy", data)
    for field, payload in (("npy", data), ("npz", out.getvalue())):
        with pytest.raises(SampleError, match="unpacked_bytes"):
            decode(field, payload)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", ["WAV", "WAVEX", "RF64"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
def test_wav_equals_libsndfile_without_needing_it(monkeypatch, form, subtype, channels):
    data = sound(tone(101, channels) * 1.2345, form, subtype)
    wanted = Waveform(*soundfile.read(io.BytesIO(data), dtype="float32"))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert_same(decode("wav", data), wanted)


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF, 0x7FFFF000])
def test_wav_written_to_a_pipe_is_read_to_its_end(size):
    data, mark = bytearray(sound(tone(50), "WAV")), struct.pack("<I", size)
    data[4:8] = data[40:44] = mark
    assert_same(decode("wav", bytes(data)).samples, tone(50))


@pytest.mark.parametrize("kind", [("FLAC",), ("MP3",), ("OGG",), ("OGG", "OPUS"), ("WAV", "ULAW")])
def test_compressed_audio_is_found_by_content(monkeypatch, kind):
    data = sound(tone(channels=2), *kind)
    samples, rate = decode("wav", data)
    assert (samples.dtype, samples.shape, rate) == (np.float32, (24000, 2), 16000)
    assert np.abs(samples - tone(channels=2)).mean() < 0.03
    assert [fact(f"wav.{name}", data) for name in ("duration", "channels")] == [1.5, 2]
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(WdsrayError, match=r"\[audio\]"):
        decode("wav", data)


def test_audio_that_states_no_length_is_read_to_its_end():
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, 16000)
    mp3 = sound(np.concatenate([loud, np.zeros(64000)]), "MP3")
    bare = mp3[mp3.index(mp3[:2], mp3.index(b"Xing")) :]  # Its bit rate falls after a second.
    flac = bytearray(sound(tone(), "FLAC"))
    flac[22:26] = bytes(4)
    for data, seconds in ((bare, 5), (mp3 + mp3, 10), (bytes(flac), 1.5)):
        found = len(decode("wav", data).samples) / 16000
        assert seconds <= found == fact("wav.duration", data) < seconds + 0.3


WHOLE = {
    "wav": sound(tone(), "WAV"),
    "ulaw.wav": sound(tone(), "WAV", "ULAW"),
    "flac": sound(tone(), "FLAC"),
    "mp3": sound(tone(), "MP3"),
    "ogg": sound(tone(), "OGG"),
    "npy": written(np.save, noise(40, 9)),
    "npz": written(np.savez, noise(40, 9)),
    "ten": bytes(webdataset.tenbin.encode_buffer([noise(64, 9)])),
    "pth": written(lambda out: torch.save(torch.zeros(99), out)),
    "mp": msgpack.packb(list(range(300))),
    "txt.gz": gzip.compress(b"words " * 99),
}


@pytest.mark.parametrize("field", WHOLE)
def test_a_payload_cut_short_is_an_error(field):
    data = WHOLE[field]
    for end in [*range(0, len(data), len(data) // 37 + 1), len(data) - 1]:
        with pytest.raises(SampleError):
            decode(field, data[:end])


@settings(max_examples=400)
@given(st.sampled_from(sorted(WHOLE.keys() - {"pth"})), st.integers(0, 200), st.binary(max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_damage_raises_nothing_but_sample_errors(field, at, patch):
    data = WHOLE[field][:at] + patch + WHOLE[field][at + len(patch) :]
    with contextlib.suppress(SampleError):
        assert decode(field, data, limits=Limits(unpacked_bytes=1 << 24)) is not None


def test_channels_stack_in_order_or_are_refused():
    planes = [noise(4, 5, dtype="uint16", seed=seed) for seed in range(6)]
    parts = [gzip.compress(saved(plane, "PNG")) for plane in planes]
    assert_same(Decoder().stack("png.gz", parts, 0), np.stack(planes, -1))
    assert_same(Decoder("rgb").stack("png.gz", parts, 0), (np.stack(planes, -1) >> 8).astype("u1"))
    sides = [sound(side, "WAV") for side in tone(9, 2).T]
    assert_same(Decoder().stack("wav", sides, 0), Waveform(tone(9, 2), 16000))
    with pytest.raises(SampleError, match=r"uint16.*uint8"):
        Decoder().stack("png", [saved(planes[0], "PNG"), saved(noise(4, 5), "PNG")], 0)
    with pytest.raises(SampleError, match="codecs"):
        Decoder().stack("xyz", [b"a", b"b"], 0)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("json.plate.id", "007"),
        ("json.wells.1.x", 2),
        ("json.wells.-1.x", 2),
        ("json.dose.mg.max", 5),
        ("json.plate.lot", "B"),
        ("json.wells.2", None),
        ("json.wells.x", None),
        ("json.plate.id.0", None),
    ],
)
def test_paths_into_json(column, value):
    data = b"""{"plate": {"id": "007"}, "plate.lot": "B", "wells": [{"x": 1}, {"x": 2}],
                "dose.mg": {"max": 5}}"""
    assert_same(fact(column, data), value)


def test_small_values_and_header_facts():
    assert fact("cls", b"3\n") == 3
    assert fact("txt", gzip.compress(b"hi"), "TXT.gz") == "hi"
    assert fact("mp.4", msgpack.packb({4: "x"})) == "x"
    assert fact("npy.length", WHOLE["npy"][:128]) == 40
    names = ("duration", "rate", "frames", "channels")
    assert [fact(f"wav.{name}", WHOLE["wav"]) for name in names] == [1.5, 16000, 24000, 1]
    assert fact("jpg.width", saved(picture(), "JPEG")[:700]) == 96


def test_a_wrong_column_lists_the_right_ones():
    with pytest.raises(WdsrayError, match=r"'wav\.length'.*'wav\.duration'") as caught:
        fact("wav.length", WHOLE["wav"])
    assert not isinstance(caught.value, SampleError)
    with pytest.raises(SampleError, match=r"jpg\.width"):
        fact("jpg", b"")


@pytest.mark.parametrize("column, data", [("cls", b"cat"), ("txt", b"caf\xe9")])
def test_a_columns_error_does_not_advise_a_codec(column, data):
    with pytest.raises(SampleError, match="join") as caught:
        fact(column, data)
    assert "codecs" not in str(caught.value)


def test_importing_loads_no_heavy_package():
    code = (
        "import sys, wdsray.image\n"
        "from wdsray.media import decoder, encoder, metadata\n"
        "from wdsray.reader import collate\n"
        "collate.collate([{'cls': decoder.Decoder().for_field('cls')(b'1', 0)}])\n"
        "print(*{'torch', 'PIL', 'soundfile', 'tifffile', 'imagecodecs'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []
