"""The workloads. Every sample's `cls` is its number, so that a side's deliveries can be checked."""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(tempfile.gettempdir()) / "wdsray-benchmarks"
IMAGES, TEXTS, EXPERIMENTS = 8192, 100_000, 128

# The colour photographs that scikit-image ships.
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")
_SIZE, _JPEG_BYTES = (500, 375), 82_000


def _jpeg(image: Image.Image) -> bytes:
    """At the quality that comes nearest to the size of an ImageNet file."""

    def saved(quality: int) -> bytes:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=quality)
        return file.getvalue()

    return min(map(saved, range(88, 101)), key=lambda data: abs(len(data) - _JPEG_BYTES))


def _images() -> Iterator[dict[str, bytes]]:
    import skimage.data

    rng, jpegs = np.random.default_rng(0), []
    photographs = [Image.fromarray(getattr(skimage.data, name)()) for name in _PHOTOGRAPHS]
    for number in range(256):
        photograph = photographs[number % len(photographs)]
        left, top, right, bottom = rng.integers(0, 20, 4).tolist()
        box = (left, top, photograph.width - right, photograph.height - bottom)
        jpegs.append(_jpeg(photograph.resize(_SIZE, Image.Resampling.LANCZOS, box)))
    for experiment in rng.permutation(IMAGES) % EXPERIMENTS:
        about = json.dumps({"experiment": f"e{experiment:03d}"}).encode()
        yield {"jpg": jpegs[rng.integers(len(jpegs))], "json": about}


def _texts(count: int = TEXTS) -> Iterator[dict[str, bytes]]:
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, size, np.uint8)) for size in rng.integers(2, 10, 5000)]
    for chosen in rng.integers(len(words), size=(count, 24)).tolist():
        yield {"txt": b" ".join(words[word] for word in chosen)}


def _grouped(count: int) -> Iterator[dict[str, bytes]]:
    groups = np.random.default_rng(0).integers(1000, size=count)
    return ({"group.txt": b"experiment-%d" % group} for group in groups)


def _made(name: str, samples: Callable[[], Iterator[dict[str, bytes]]], per_shard: int) -> Path:
    import webdataset

    folder = ROOT / name
    if not folder.exists():
        ROOT.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=ROOT))
        with webdataset.ShardWriter(f"{draft}/%03d.tar", maxcount=per_shard, verbose=0) as writer:
            for number, sample in enumerate(samples()):
                writer.write({"__key__": f"{number:07d}", "cls": b"%d" % number, **sample})
        draft.rename(folder)
    return folder


def images() -> Path:
    """JPEGs of 500 x 375 and about 82 kB, from 128 scattered experiments, in 16 shards."""
    return _made("images", _images, IMAGES // 16)


def texts() -> Path:
    """Sentences of about 150 bytes, in 20 shards."""
    return _made("texts", _texts, TEXTS // 20)


def template(samples: int) -> Path:
    """One shard of tiny samples from 1,000 groups, for synthetic data sets to link to."""
    return _made(f"template-{samples}", lambda: _grouped(samples), samples) / "000.tar"


def linked(name: str, targets: list[Path]) -> Path:
    """A folder with a shard of its own name for each target."""
    folder = ROOT / name
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=ROOT))
        for number, target in enumerate(targets):
            (draft / f"{number:06d}.tar").symlink_to(target)
        draft.rename(folder)
    return folder


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.tar")))
