"""Fuzz the JPEG extension: whatever the bytes, it must give what the path without it gives.

    python -m tests.support.fuzz_jpeg SECONDS [SEED]

`make fuzz` runs this with the sanitizers. Those do not see what libjpeg itself reads and writes,
which this does, on an ordinary build:

    PYTHONMALLOC=malloc valgrind -q --undef-value-errors=no python -m tests.support.fuzz_jpeg 60
"""

import random
from collections import Counter

from tests.support import fuzzing, jpegs
from wdsray.media.imaging import jpeg


def fuzz(native, seed: int) -> Counter:
    """Damage one file in many ways. Returns how often each thing came of it."""
    rng, seen = random.Random(seed), Counter()
    data = whole = jpegs.any_jpeg(rng, rng.choice(jpegs.KINDS))
    for _ in range(25):
        data = jpegs.damage(rng, rng.choice([whole, whole, data]))
        # The extension must also stand the files and windows that jpeg.py keeps from it.
        edges = tuple(rng.randint(-1, 40) for _ in range(4))
        native.decode(data, edges, *(rng.randint(-1, most) for most in (8, 200, 4, 1)))
        if not (frame := jpeg.frame(data)) or frame.width * frame.height > 1 << 20:
            continue
        request = jpegs.any_request(rng, frame)
        expected = jpegs.outcome(None, data, request)
        assert jpegs.outcome(native, data, request) == expected, f"seed {seed}"
        taken = native.decode(data, request.window, request.shrink, 0, 3, False)
        seen["refused" if isinstance(expected, str) else "decoded" if taken else "passed on"] += 1
    return seen


if __name__ == "__main__":
    fuzzing.run(fuzz, jpeg.extension())
