"""A window of a JPEG has the pixels and the errors of the whole, with the extension or without."""

import importlib.util
import io
import os
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, features

from tests.support import jpegs
from tests.support.fuzz_jpeg import fuzz
from tests.support.payloads import picture, saved
from wdsray import SampleError
from wdsray.image import CenterCrop, RandomResizedCrop
from wdsray.media.imaging import jpeg

ROOT = Path(__file__).parents[2]
MODULE = "wdsray.media._jpeg_window"
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def native():
    if not importlib.util.find_spec(MODULE):
        pytest.skip("the JPEG extension is not built")
    assert jpeg.extension(), f"built, but refused with {features.version('libjpeg_turbo')}"
    return jpeg.extension()


@pytest.mark.parametrize("kind", jpegs.KINDS)
@settings(max_examples=25)
@given(seed=seeds)
def test_a_window_has_the_pixels_of_the_whole_image(kind, seed):
    rng = random.Random(seed)
    data = jpegs.any_jpeg(rng, kind)
    for _ in range(8):
        request = jpegs.any_request(rng, jpeg.frame(data))
        if request.shrink == 1:
            whole = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        else:
            whole = jpeg.decode(data, "RGB", request.shrink)
        for extension in {None, jpeg.extension()}:
            assert jpegs.outcome(extension, data, request) == jpegs.cut(whole, request).tobytes()


@pytest.mark.parametrize("kind", jpegs.ORDINARY)
@settings(max_examples=25)
@given(seed=seeds)
def test_the_extension_takes_every_ordinary_file(native, kind, seed):
    rng = random.Random(seed)
    data = jpegs.any_jpeg(rng, kind)
    frame = jpeg.frame(data)
    window, _, shrink = jpegs.any_request(rng, frame)
    assert native.decode(bytearray(data), window, shrink, frame.height, 3, False)


@pytest.mark.parametrize(
    "crop",
    [
        RandomResizedCrop((20, 24), flip=True),
        RandomResizedCrop(9, flip=True, interpolation="bicubic", draft=True),
        CenterCrop(16, resize=24),
        CenterCrop(16, interpolation="nearest"),
    ],
)
@settings(max_examples=40)
@given(kind=st.sampled_from(jpegs.KINDS), seed=seeds, grey=st.booleans())
def test_the_extension_changes_no_crop(native, crop, kind, seed, grey):
    data = jpegs.any_jpeg(random.Random(seed), kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jpeg, "extension", lambda: None)
        expected = crop(data, seed, grey=grey)
    np.testing.assert_array_equal(crop(data, seed, grey=grey), expected)


@pytest.mark.filterwarnings("ignore")
def test_the_extension_changes_nothing_for_a_damaged_file(native):
    seen = sum((fuzz(native, seed) for seed in range(60)), Counter())
    assert min(seen["refused"], seen["decoded"], seen["passed on"]) > 50


def test_threads_do_not_disturb_each_other(native):
    data, window = saved(picture(600, 400), "JPEG"), (50, 60, 550, 390)
    expected = simplejpeg.decode_jpeg(data)[60:390, 50:550].tobytes()
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda _: native.decode(data, window, 1, 400, 3, False), range(12))
    assert set(found) == {expected}


@pytest.mark.parametrize(
    "fault", ["not built", "stale", "other version", "not loaded", "other pixels"]
)
def test_an_extension_that_does_not_fit_is_left_unused(native, monkeypatch, fault):
    decode, bind = simplejpeg.decode_jpeg, native.bind
    if fault == "not built":
        monkeypatch.setitem(sys.modules, MODULE, None)
    elif fault == "stale":
        monkeypatch.setattr(native, "decode", lambda data, window: None)
    elif fault == "other version":
        monkeypatch.setattr(features, "version", lambda _: "3.10.0")
    elif fault == "not loaded":
        monkeypatch.setattr(native, "bind", lambda path: bind(path + b".other"))
    else:
        monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda data: decode(data, fastdct=True))
    assert jpeg.extension.__wrapped__() is None


def test_the_package_builds_without_a_compiler(tmp_path):
    places = ["--build-lib", tmp_path, "--build-temp", tmp_path]
    command = [sys.executable, "setup.py", "build_ext", *places]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "CC": "no-such-compiler"}, check=True)
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.parametrize("restarts", [0, 2])
@pytest.mark.parametrize(
    "crop", [CenterCrop(40), CenterCrop(8, resize=40), CenterCrop(8, draft=True)]
)
def test_a_jpeg_may_lack_its_end_marker_but_nothing_more(crop, restarts):
    data = saved(picture(), "JPEG", restart_marker_blocks=restarts)
    np.testing.assert_array_equal(crop(data[:-2]), crop(data))
    for short in (data[:-4], data[: len(data) // 2].ljust(len(data), b"\0")):
        with pytest.raises(SampleError, match=r"(?i)premature end"):
            crop(short)


def test_a_progressive_jpeg_that_ends_between_scans_is_an_error():
    data = saved(picture(), "JPEG", progressive=True)
    with pytest.raises(SampleError, match="Premature end"):
        CenterCrop(8)(data[: data.rindex(b"\xff\xc4")])
