"""The fast path for 16-bit PNG changes no pixel and no error."""

import contextlib
from collections import Counter

import imagecodecs
import numpy as np
import pytest

from tests.support.fuzz_png import fuzz
from tests.support.payloads import assert_same, decode, noise, saved
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media.imaging import png

pytestmark = pytest.mark.skipif(not png.extension(), reason="the extension is not built")


@pytest.mark.parametrize("name", ["NONE", "SUB", "UP", "AVG", "PAETH", "ALL"])
def test_every_filter_is_undone(name):
    for shape, mask in [((1, 1), 0xFFFF), ((9, 1), 0xFFFF), ((70, 91), 0xFFFF), ((60, 60), 0x0303)]:
        values = noise(*shape, dtype="uint16") & mask
        data = imagecodecs.png_encode(values, filter=imagecodecs.PNG.FILTER[name])
        assert_same(png.decode(bytes(data), Limits()), values)


@pytest.mark.filterwarnings("ignore:Invalid APNG")
def test_odd_chunks_give_what_pillow_gives():
    seen = sum((fuzz(png.extension(), seed) for seed in range(12)), Counter())
    assert seen.keys() == {"decoded", "refused", "passed on"}


def test_damage_gives_what_pillow_gives(monkeypatch):
    def outcome(data):
        with contextlib.suppress(SampleError):
            return decode("png", data)

    whole, rng = saved(noise(9, 11, dtype="uint16"), "PNG"), np.random.default_rng(0)
    files = [whole[:end] for end in range(len(whole))]
    files += [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in range(len(whole))]
    found = list(map(outcome, files))
    monkeypatch.setattr(png, "extension", lambda: None)
    assert_same(found, list(map(outcome, files)))
