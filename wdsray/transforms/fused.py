"""Runs a fused transform on all the images of a batch, ahead of the other content steps.

Decoding an image empties the processor's caches, and Python that runs between two images is then
several times slower. So all headers are read first, and all pixels go straight into one array,
which can become the batch's. This changes no result and reports no error: an image that fails is
left to `apply`, which meets the same fault and names it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from wdsray.codecs.decoder import Decoder
from wdsray.errors import WdsrayError
from wdsray.limits import Limits
from wdsray.transforms.crops import Transform
from wdsray.transforms.steps import ContentStep, Context, Decode, Map


def fuses(steps: Sequence[ContentStep]) -> bool:
    """Whether a fused transform comes before any function of the user's."""
    first = next((step for step in steps if isinstance(step, Decode | Map)), None)
    return isinstance(first, Decode) and first.decoder.fuses


def transform_all(
    transform: Transform, files: Sequence[bytes], seeds: Sequence[int], limits: Limits
) -> tuple[np.ndarray, list[int]]:
    """An array with a row for each file, and the numbers of the rows that could be filled."""
    from wdsray.transforms.render import Renderer  # The resizer imports Pillow.

    renderer, prepared, filled = Renderer(transform, 3, limits), {}, []
    stack = np.empty((len(files), *transform.shape, 3), np.uint8)
    for row, (data, seed) in enumerate(zip(files, seeds, strict=True)):
        with suppress(Exception):
            prepared[row] = renderer.prepare(data, seed)
    for row, image in prepared.items():
        try:
            renderer.render(image, stack[row])
        except Exception:
            continue
        filled.append(row)
    return stack, filled


class FusedImages:
    """The images of one batch: `add` each sample whose steps fuse, then `run`."""

    def __init__(self) -> None:
        self._columns = defaultdict[tuple[Decoder, Any], list[tuple[bytes, int, Any]]](list)

    def add(
        self, steps: Sequence[ContentStep], sample: Any, seed: int, joined: Mapping[str, Any]
    ) -> dict[Any, np.ndarray]:
        """A dict to give to `apply`, in which `run` will put the sample's pixels."""
        context, pixels = Context(seed, joined, {}), dict[Any, np.ndarray]()
        for step in steps:
            if isinstance(step, Decode):
                for name, value in enumerate(sample) if type(sample) is tuple else sample.items():
                    stored = context.stored_as.get(name) or str(name)
                    if type(value) is bytes and step.decoder.transforms(stored):
                        self._columns[step.decoder, name].append((value, seed, pixels))
                break
            try:
                sample = step(sample, context)
            except WdsrayError:
                break
        return pixels

    def run(self) -> list[np.ndarray]:
        """Returns the arrays that the pixels are rows of."""
        stacks = []
        for (decoder, name), images in self._columns.items():
            files, seeds, pixels = zip(*images, strict=True)
            assert isinstance(decoder.image, Transform)
            stack, filled = transform_all(decoder.image, files, seeds, decoder.limits)
            for row in filled:
                pixels[row][name] = stack[row]
            stacks.append(stack)
        return stacks
