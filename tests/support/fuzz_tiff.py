"""Fuzz the TIFF path against tifffile, under a cap on memory and time.

    python -m tests.support.fuzz_tiff SECONDS [SEED]
    python -m tests.support.fuzz_tiff seeds COUNT

A sound file gives the array that was written. A file that is cut short gives that or a
`SampleError`. With a changed directory, pixels are only given if tifffile reads them too, and has
no complaint about the file's strips.
"""

import io
import logging
import random
import resource
import signal
import struct
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import tifffile

from tests.support import fuzzing
from tests.support.payloads import noise, saved, written
from wdsray.common.limits import Limits
from wdsray.errors import SampleError
from wdsray.media.imaging import images, tiff

MOST_BYTES, MOST_SECONDS = 400 << 20, 5
# Width, height, compression, and where the strips or tiles are and how large.
GEOMETRY = (256, 257, 259, 273, 278, 279, 322, 323, 324, 325)


def any_tiff(rng: random.Random) -> tuple[bytes, np.ndarray]:
    pages, colours = rng.choice([(), (), (2,)]), rng.choice([(), (3,)])
    shape = *pages, rng.randint(5, 40), rng.randint(5, 40), *colours
    array = noise(*shape, dtype=rng.choice(["u1", "u2"]), seed=rng.getrandbits(32)) | 1
    if not pages and array.dtype == "u1" and rng.random() < 0.5:  # The directory comes last.
        compression = rng.choice(["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
        return saved(array, "TIFF", compression=compression), array
    axes = "Z" * len(pages) + "YX" + "S" * len(colours)
    options = {
        "photometric": "rgb" if colours else "minisblack",
        "compression": rng.choice([None, "lzw", "zlib", "packbits", "zstd"]),
        "byteorder": rng.choice("<>"),
        "bigtiff": rng.random() < 0.2,
        **rng.choice([{}, {"rowsperstrip": 4}, {"tile": (16, 16)}]),
        **rng.choice(
            [{}, {"metadata": None}, {"metadata": None}, {"ome": True, "metadata": {"axes": axes}}]
        ),
    }
    return written(tifffile.imwrite, array, **options), array


def with_other_geometry(rng: random.Random, data: bytes) -> bytes:
    changed = bytearray(data)
    with tifffile.TiffFile(io.BytesIO(data)) as file:
        tags = [tag for tag in rng.choice(list(file.pages)).tags if tag.code in GEOMETRY]
        for tag in rng.sample(tags, rng.randint(1, 3)):
            form = struct.Struct(file.byteorder + tag.dataformat[-1])
            (old,) = form.unpack_from(data, tag.valueoffset)
            new = rng.choice([0, 1, old + 1, old - 1, 2 * old, 30000, 2**31, rng.getrandbits(8)])
            form.pack_into(changed, tag.valueoffset, new % 256**form.size)
    return bytes(changed)


def with_other_bytes(rng: random.Random, data: bytes) -> bytes:
    changed = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        changed[rng.randrange(-200, 300) % len(data)] = rng.choice([0, 255, rng.getrandbits(8)])
    return bytes(changed)


def ours(data: bytes) -> np.ndarray | None:
    """The pixels, or None if they are refused. Any other exception is a fault."""
    pixels = None
    for read in (images.pil, images.native):
        signal.alarm(MOST_SECONDS)
        try:
            pixels = read(data, Limits())
        except SampleError as error:
            assert not isinstance(error.__cause__, MemoryError), "it asked for the memory"
            pixels = None
        finally:
            signal.alarm(0)
    return pixels


def reference(data: bytes) -> tuple[np.ndarray | None, str]:
    """What tifffile makes of all pages, and what it logs."""
    with mock.patch.object(logging.getLogger("tifffile"), "handle") as log:
        try:
            with tifffile.TiffFile(io.BytesIO(data)) as file:
                pixels = np.concatenate([one.asarray().ravel() for one in file.series])
        except Exception:
            pixels = None
    return pixels, " ".join(call.args[0].getMessage() for call in log.call_args_list)


def fuzz(_module, seed: int) -> Counter:
    """Try one file, sound and damaged. Returns how often each thing came of it."""
    rng, seen = random.Random(seed), Counter()
    data, array = any_tiff(rng)
    np.testing.assert_array_equal(ours(data), array, f"seed {seed}", strict=True)
    for _ in range(3):
        cut = ours(data[: rng.choice([rng.randrange(len(data)), -rng.randint(1, 40)])])
        assert cut is None or np.array_equal(cut, array), f"seed {seed}: cut"
        other = with_other_geometry(rng, data)
        if (found := ours(other)) is not None and not np.array_equal(found, array):
            wanted, logged = reference(other)
            # Of strips that hold more than they should, each library takes another part.
            if wanted is not None and found.size >= array.size:
                assert np.array_equal(found.ravel(), wanted), f"seed {seed}: differs"
            assert found.size < 9 or found.any(), f"seed {seed}: zeros"
            assert "segments" not in logged, f"seed {seed}: {logged}"
            assert found.size < 4 * array.size + 4096, f"seed {seed}: pixels were made up"
        for pixels in (cut, found, ours(with_other_bytes(rng, data))):
            seen["refused" if pixels is None else "decoded"] += 1
    return seen


def cap_memory() -> None:
    """From here on, this process can map only `MOST_BYTES` more."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + MOST_BYTES, resource.RLIM_INFINITY))


if __name__ == "__main__":
    logging.getLogger("tifffile").addHandler(logging.NullHandler())
    fuzz(tiff, 0)  # Libraries are loaded before the cap.
    cap_memory()
    if sys.argv[1] == "seeds":
        print(sum((fuzz(tiff, seed) for seed in range(int(sys.argv[2]))), Counter()))
    else:
        fuzzing.run(fuzz, tiff)
