"""Several independent transforms of one image."""

from __future__ import annotations

from typing import Any

from wdsray.common.seeds import for_codecs


class Views(list[Any]):
    """A sample's value for each view. In a batch, each view is collated by itself."""


def view_seeds(seed: int, count: int) -> list[int]:
    """A seed for each view. The first is the sample's own, which a single transform gets."""
    seeds = [int(seed)]
    for _ in range(count - 1):
        seeds.append(for_codecs(seeds[-1]))
    return seeds
