"""The facts of a long recording are found without fetching it."""

import io
import wave

import numpy as np

from tests.support.catalogs import catalog_of
from tests.support.datasets import write_tar
from tests.support.servers import http_server


def test_a_duration_needs_only_the_head_of_each_recording(tmp_path):
    file = io.BytesIO()
    with wave.open(file, "wb") as recording:
        recording.setparams((1, 2, 16000, 0, "NONE", ""))
        recording.writeframes(bytes([1]) * (2 * 16000 * 600))
    write_tar(tmp_path / "a.tar", [(f"{key}.wav", file.getvalue()) for key in "ab"])
    with http_server(tmp_path) as server:
        catalog, _ = catalog_of(server.url("a.tar"), ["wav.duration"], cache_dir=tmp_path / "cache")
        assert catalog.values("wav.duration", np.arange(2)).to_pylist() == [600, 600]
        assert 0 < server.bytes < 1_000_000
