"""Running the steps once for a batch gives what running them for each sample does."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import wdsray
from tests.support.datasets import write_shards

STEPS = [
    lambda s: s.decode(),
    lambda s: s.select("txt", "cls", "rare.txt;json", "dose"),
    lambda s: s.select("json;cls", "bin"),
    lambda s: s.rename(caption="txt"),
    lambda s: s.rename(cls="txt", txt="cls"),
    lambda s: s.to_tuple("json;cls", "txt"),
    lambda s: s.to_tuple("dose;cls", "__key__"),
]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Most batches of four are even, and the others differ in one way each."""
    stored = [
        {
            "__key__": f"k{n:02d}",
            "txt": b"text %d" % n,
            "cls": b"bad" if n == 9 else b"%d" % n,
            "json": json.dumps(None if n == 13 else {"n": n}).encode(),
            "bin": b"\xff",
            **({"rare.txt": b"rare"} if n == 17 else {}),
        }
        for n in range(28)
    ]
    doses = pd.DataFrame({"key": [s["__key__"] for s in stored], "dose": np.arange(28)})
    folder = write_shards(tmp_path_factory.mktemp("small"), stored, 2)
    read = wdsray.read(folder, on_error="skip", failure_budget=1)
    return read.join(doses.drop(21), on="key", missing="keep")


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(STEPS), max_size=4), st.sampled_from([list, wdsray.collate]))
def test_plain_steps_give_the_same_samples(samples, steps, collate):
    def outcome(chain):
        try:
            for step in steps:
                chain = step(chain)
            return repr(list(chain.batch(4, collate=collate).loader(tail="uneven", local=True)))
        except (ValueError, wdsray.WdsrayError) as error:
            return str(error)

    # A filter makes the steps run on one sample at a time.
    assert outcome(samples) == outcome(samples.filter(lambda _: True))
