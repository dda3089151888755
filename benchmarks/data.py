"""The workloads. Every sample holds its number, so that a side's deliveries can be checked."""

from __future__ import annotations

import io
import json
import tempfile
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(tempfile.gettempdir()) / "wdsray-benchmarks"
IMAGES, TEXTS, EXPERIMENTS = 4096, 100_000, 64
COPIES, PHOTOGRAPHS, DOCUMENTS = 6, 256, 40_000
SITES, PER_EXPERIMENT, SITE_SHAPE = 256, 16, (512, 512, 5)
LONGEST_DOCUMENT = 2048

# The colour photographs that scikit-image ships.
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry")
_SIZE, _JPEG_BYTES = (500, 375), 82_000


def _saved(image: Image.Image, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _jpeg(image: Image.Image) -> bytes:
    """At the quality that comes nearest to the size of an ImageNet file."""

    files = (_saved(image, "JPEG", quality=quality) for quality in range(88, 101))
    return min(files, key=lambda data: abs(len(data) - _JPEG_BYTES))


def _originals() -> list[Image.Image]:
    import skimage.data

    return [Image.fromarray(getattr(skimage.data, name)()) for name in _PHOTOGRAPHS]


def _images() -> Iterator[dict[str, bytes]]:
    rng, jpegs, photographs = np.random.default_rng(0), [], _originals()
    for number in range(256):
        photograph = photographs[number % len(photographs)]
        left, top, right, bottom = rng.integers(0, 20, 4).tolist()
        box = (left, top, photograph.width - right, photograph.height - bottom)
        jpegs.append(_jpeg(photograph.resize(_SIZE, Image.Resampling.LANCZOS, box)))
    for experiment in rng.permutation(IMAGES) % EXPERIMENTS:
        about = json.dumps({"experiment": f"e{experiment:03d}"}).encode()
        yield {"jpg": jpegs[rng.integers(len(jpegs))], "json": about}


def _proportions() -> Iterator[dict[str, bytes]]:
    rng, jpegs, photographs = np.random.default_rng(0), [], _originals()
    for number, ratio in enumerate(rng.choice([9 / 16, 2 / 3, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9], 64)):
        size = np.sqrt(np.prod(_SIZE) * np.array([ratio, 1 / ratio])).astype(int).tolist()
        jpegs.append(_jpeg(photographs[number % len(photographs)].resize(size)))
    return ({"jpg": jpegs[number]} for number in rng.integers(len(jpegs), size=IMAGES))


def _photographs() -> Iterator[dict[str, bytes]]:
    """Mosaics, because an enlarged picture has little detail and decodes too quickly."""
    rng, jpegs, tiles = np.random.default_rng(0), [], _originals()
    for _ in range(16):
        mosaic = Image.new("RGB", (3000, 2000))
        for corner in product(range(0, mosaic.width, 450), range(0, mosaic.height, 300)):
            mosaic.paste(tiles[rng.integers(len(tiles))], corner)
        jpegs.append(_saved(mosaic, "JPEG", quality=90))
    return ({"jpg": jpegs[number]} for number in rng.integers(len(jpegs), size=PHOTOGRAPHS))


def _sites() -> Iterator[dict[str, bytes]]:
    """A micrograph's stain as counts of photons, with their noise and a camera's offset."""
    import skimage.data

    rng, stain = np.random.default_rng(0), 1 - skimage.data.immunohistochemistry() / 255
    pngs = []
    for number in range(20):
        light = np.rot90(stain[..., number % 3], number) ** 3 * rng.uniform(2000, 12_000)
        pngs.append(_saved(Image.fromarray((400 + rng.poisson(light)).astype(np.uint16)), "PNG"))
    for number in range(SITES):
        about = json.dumps({"experiment": f"e{number // PER_EXPERIMENT:03d}"}).encode()
        chosen = rng.choice(len(pngs), SITE_SHAPE[-1], replace=False)
        yield {"json": about, **{f"w{w}.png": pngs[png] for w, png in enumerate(chosen, 1)}}


def document_lengths() -> np.ndarray:
    lengths = np.random.default_rng(0).lognormal(np.log(400), 0.9, DOCUMENTS)
    return lengths.clip(2, LONGEST_DOCUMENT).astype(np.int64)


def _documents() -> Iterator[dict[str, bytes]]:
    rng = np.random.default_rng(1)
    for number, length in enumerate(document_lengths()):
        file, tokens = io.BytesIO(), rng.integers(50_000, size=length, dtype=np.int32)
        tokens[0] = number
        np.save(file, tokens)
        yield {"npy": file.getvalue()}


def _texts(count: int = TEXTS) -> Iterator[dict[str, bytes]]:
    rng = np.random.default_rng(0)
    words = [bytes(rng.integers(97, 123, size, np.uint8)) for size in rng.integers(2, 10, 5000)]
    for chosen in rng.integers(len(words), size=(count, 24)).tolist():
        yield {"txt": b" ".join(words[word] for word in chosen)}


def _grouped(count: int) -> Iterator[dict[str, bytes]]:
    groups = np.random.default_rng(0).integers(1000, size=count)
    return ({"group.txt": b"experiment-%d" % group} for group in groups)


def _made(
    name: str, samples: Callable[[], Iterator[dict[str, bytes]]], per_shard: int, cls: bool = True
) -> Path:
    folder = ROOT / name
    if not folder.exists():
        import webdataset

        ROOT.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=ROOT))
        with webdataset.ShardWriter(f"{draft}/%03d.tar", maxcount=per_shard, verbose=0) as writer:
            for number, sample in enumerate(samples()):
                label = {"cls": b"%d" % number} if cls else {}
                writer.write({"__key__": f"{number:07d}", **label, **sample})
        draft.rename(folder)
    return folder


def images() -> Path:
    """JPEGs of 500 x 375 and about 82 kB, from 64 scattered experiments, in 16 shards."""
    return _made("images", _images, IMAGES // 16)


def proportions() -> Path:
    """JPEGs of the same area and size, in seven proportions from 9:16 to 16:9."""
    return _made("proportions", _proportions, IMAGES // 16)


def image_copies() -> Path:
    """The images under six sets of names, so that one long pass never meets a warm cache."""
    return linked("image-copies", sorted(images().glob("*.tar")) * COPIES)


def photographs() -> Path:
    """JPEGs of 3,000 x 2,000, in 16 shards."""
    return _made("photographs", _photographs, PHOTOGRAPHS // 16)


def sites() -> Path:
    """Five 16-bit PNGs for each site, and a shard for each experiment, as webdataset needs."""
    return _made("sites", _sites, PER_EXPERIMENT)


def documents() -> Path:
    """Arrays of int32 tokens and nothing else, in 20 shards. The first token is the number."""
    return _made("documents", _documents, DOCUMENTS // 20, cls=False)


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
