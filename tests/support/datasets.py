"""Small data sets for tests of whole pipelines."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data is not at ../shared")

EXPERIMENT_SIZES = [3, 17, 5, 1, 9, 12, 7, 2, 14, 6, 8, 4, 11]


def write_tar(path, files):
    """Write (name, bytes) pairs, in order."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return str(path)


def write_shards(folder, samples, shards):
    """Write dicts of bytes with a `__key__`, in order, into equal shards."""
    for number, rows in enumerate(np.array_split(np.arange(len(samples)), shards)):
        files = [
            (f"{samples[row]['__key__']}.{field}", data)
            for row in rows
            for field, data in samples[row].items()
            if field != "__key__"
        ]
        write_tar(Path(folder) / f"part-{number:03d}.tar", files)
    return str(folder)


def image_bytes(array, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(array).save(file, format)
    return file.getvalue()


def numbered(count, prefix="s"):
    """Samples whose `cls` is their number."""
    return [
        {"__key__": f"{prefix}{n:05d}", "cls": b"%d" % n, "txt": b"text %d" % n}
        for n in range(count)
    ]


def screen():
    """The wells of 13 uneven experiments, scattered."""
    rng = np.random.default_rng(0)
    samples = [
        {
            "__key__": f"e{experiment:02d}w{well:02d}",
            "png": image_bytes(rng.integers(0, 256, (8, 8, 3), np.uint8)),
            "cls": b"%d" % (well % 3),
            "json": json.dumps({"experiment": f"e{experiment:02d}", "well": well}).encode(),
        }
        for experiment, size in enumerate(EXPERIMENT_SIZES)
        for well in range(size)
    ]
    return [samples[row] for row in rng.permutation(len(samples))]
