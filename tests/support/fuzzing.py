"""Runs the fuzzer of a C extension on one seed after another, until its time is up."""

import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from types import ModuleType


def run(fuzz: Callable[[ModuleType, int], Counter], native: ModuleType | None) -> None:
    """The command line gives the seconds, and may give the first seed."""
    if native is None:
        sys.exit("the extension is not built, or cannot be used here")
    seconds, seed, *_ = *map(int, sys.argv[1:]), 0
    warnings.simplefilter("ignore")
    end, seen = time.monotonic() + seconds, Counter()
    while time.monotonic() < end:
        seen += fuzz(native, seed)
        seed += 1
    print(f"{native.__file__} agreed up to seed {seed}: {dict(seen)}")
