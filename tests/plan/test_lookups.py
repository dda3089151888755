"""`len` and indexes list the shards and plan only once for each object."""

import wdsray
from tests.support.datasets import numbered, write_shards
from tests.support.servers import http_server


def test_len_and_indexes_ask_storage_for_nothing_the_second_time(tmp_path):
    write_shards(tmp_path / "data", numbered(20), 2)
    with http_server(tmp_path / "data") as server:
        samples = wdsray.read(server.s3_url("*.tar"), cache_dir=tmp_path / "cache").shuffle()
        for chain, length in (samples, 20), (samples.batch(8), 3):
            first = len(chain), chain[-1]["__key__"]
            server.reset()
            assert (len(chain), chain[-1]["__key__"]) == first
            assert (first[0], server.requests) == (length, 0)
