"""Fuzz the PNG extension: whatever the bytes, it must give what Pillow gives.

    python -m tests.support.fuzz_png SECONDS [SEED]

`make fuzz` runs this with the sanitizers.
"""

import random
import struct
import zlib
from collections import Counter
from itertools import pairwise
from unittest import mock

import numpy as np

from tests.support import fuzzing
from wdsray.common.limits import Limits
from wdsray.errors import WdsrayError
from wdsray.media.imaging import images, png

LIMITS = Limits(pixels=1 << 20)
Chunks = list[tuple[bytes, bytes]]  # A name and a body for each.


def any_rows(rng: random.Random, width: int, height: int) -> bytes:
    """Any bytes are valid after a filter's number. Small values make ties for Paeth's filter."""
    mask = rng.choice([0xFF, 0x03, 0x81])
    rows = np.frombuffer(rng.randbytes(height * (1 + 2 * width)), np.uint8) & mask
    rows[:: 1 + 2 * width] = [rng.randrange(5) for _ in range(height)]
    return rows.tobytes()


def any_chunks(rng: random.Random) -> Chunks:
    """A 16-bit grey image, whose rows may not be what its header says."""
    width, height = (rng.randint(1, rng.choice([3, 40])) for _ in range(2))
    rows, at = any_rows(rng, width, height), rng.randrange(height) * (1 + 2 * width)
    wrong = [rows[:at], rows[:-1], rows + rows[at:], rows[:at] + rng.randbytes(1) + rows[at + 1 :]]
    stream = zlib.compress(rng.choice(wrong + [rows] * 12), rng.choice([0, 1, 9]))
    cuts = [0, *sorted(rng.choices(range(len(stream) + 1), k=rng.randrange(3))), len(stream)]
    header = struct.pack(">IIB4x", width, height, 16)
    parts = [(b"IDAT", stream[start:stop]) for start, stop in pairwise(cuts)]
    return [(b"IHDR", header), *parts, (b"IEND", b"")]


def edited(rng: random.Random, data: bytes) -> bytes:
    at = rng.randint(0, len(data))
    head, tail, some = data[:at], data[at:], rng.randbytes(rng.randint(1, 4))
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in tail[:1]) + tail[1:]
    return head + rng.choice([flipped, some + tail[len(some) :], some + tail, tail[1:], b""])


def any_file(rng: random.Random) -> bytes:
    """Most damage comes before the checksums are made, so that it gets past them."""
    chunks = any_chunks(rng)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(chunks))
        name, body = chunks[at]
        other = rng.choice(
            [b"tEXt", b"tRNS", b"PLTE", b"acTL", b"fcTL", b"IDAT", b"ABCD", b"a\0cd"]
        )
        new = rng.choice([(other, rng.randbytes(rng.choice([0, 1, 2, 8, 26]))), rng.choice(chunks)])
        chunks[at : at + 1] = rng.choice([[(name, edited(rng, body))], [new, chunks[at]], [new]])
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4)
        for name, body in chunks
    )
    return edited(rng, data) if rng.random() < 0.25 else data


def outcome(data: bytes) -> tuple | str:
    try:
        pixels = images.native(data, LIMITS)
    except WdsrayError as error:
        return str(error)
    return pixels.shape, pixels.dtype, pixels.tobytes()


def fuzz(native, seed: int) -> Counter:
    """Try some files, sound and damaged. Returns how often each thing came of it."""
    rng, seen = random.Random(seed), Counter()
    for _ in range(25):
        # The extension must also stand the sizes that png.py keeps from it.
        width, height = rng.randint(1, 5), rng.randint(1, 5)
        rows = any_rows(rng, width, height)
        out = np.empty(max(width * height + rng.randint(-1, 1), 0), np.uint16)
        width = rng.choice([width, width, width + 1, 0, -1, 2**62, 2**63 - 1])
        native.unfilter(rng.choice([rows, edited(rng, rows)]), width, out)

        data = any_file(rng)
        with mock.patch.object(png, "extension", lambda: None):
            expected = outcome(data)
        assert outcome(data) == expected, f"seed {seed}"
        taken = png.decode(data, LIMITS) is not None
        seen["refused" if isinstance(expected, str) else "decoded" if taken else "passed on"] += 1
    return seen


if __name__ == "__main__":
    fuzzing.run(fuzz, png.extension())
