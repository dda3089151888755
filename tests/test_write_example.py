"""The preprocessing example, on a Ray of two CPUs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import webdataset

EXAMPLE = Path(__file__).parents[1] / "examples" / "preprocess_embeddings.py"


def test_the_example_writes_an_embedding_for_each_image(cluster, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLE, "--out", tmp_path],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    assert "300 embeddings of shape (64,) into 3 shards" in done.stdout
    assert "Writing" in done.stderr and "execution" not in done.stderr.lower()
    urls = sorted(map(str, tmp_path.glob("*.tar")))
    samples = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert [sample["__key__"] for sample in samples] == [f"{n:04d}" for n in range(300)]
    assert len(np.unique([sample["embedding.npy"] for sample in samples], axis=0)) == 300
