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

from wdsray.common.limits import Limits
from wdsray.errors import WdsrayError
from wdsray.media import sharing
from wdsray.media.crops.cropper import Cropper, view_seeds
from wdsray.media.crops.render import ANY_IMAGE, ImageField, Renderer
from wdsray.media.crops.transforms import Transform
from wdsray.media.imaging.containers import JPEG
from wdsray.reader import lists
from wdsray.reader.context import Context
from wdsray.reader.decode_step import Decode
from wdsray.reader.steps import ContentStep, Map


def fuses(steps: Sequence[ContentStep]) -> bool:
    """Whether a fused transform comes before any function of the user's."""
    first = next((step for step in steps if isinstance(step, Decode | Map)), None)
    if type(first) is not Decode:
        return False
    return any(view.scales and view.depth != "keep" for view in first.decoder.transforms)


def transform_all(
    views: Transform | Sequence[Transform],
    files: Sequence[bytes],
    seeds: Sequence[int],
    limits: Limits,
    field: ImageField = ANY_IMAGE,
) -> tuple[list[np.ndarray], list[int]]:
    """For each view an array with a row for each file, and the rows that could be filled."""
    views = [views] if isinstance(views, Transform) else views
    renderer, prepared, filled = Renderer(views, 3, limits, field), {}, []
    stacks = [np.empty((len(files), *view.shape, 3), np.uint8) for view in views]
    for row, (data, seed) in enumerate(zip(files, seeds, strict=True)):
        with suppress(Exception):
            image = renderer.prepare(data, view_seeds(seed, len(views)))
            prepared[row] = image, [stack[row] for stack in stacks]
    for row, (image, outs) in prepared.items():
        try:
            renderer.render(image, outs)
        except Exception:
            continue
        filled.append(row)
    return stacks, filled


def _stands_alone(data: bytes, images: int) -> bool:
    """Only a JPEG is decoded in part. Other files may be shared, or masks of another image."""
    return data.startswith(JPEG) or (images == 1 and not sharing.is_shared(data))


class FusedImages:
    """The images of one batch: `add` each sample whose steps fuse, then `run`."""

    def __init__(self) -> None:
        self._columns = defaultdict[tuple[Cropper, Any], list[tuple[bytes, int, Any]]](list)

    def add(
        self, steps: Sequence[ContentStep], sample: Any, seed: int, joined: Mapping[str, Any]
    ) -> dict[Any, Any]:
        """A dict to give to `apply`, in which `run` will put the sample's images."""
        context, pixels = Context(seed, joined, {}), dict[Any, Any]()
        for step in steps:
            if isinstance(step, Decode):
                fields = dict(enumerate(sample)) if type(sample) is tuple else sample
                fields = lists.spread(fields, context.stored_as) if context.has_lists else fields
                decode = step.sized(joined)
                cropped = {} if decode.decoder.lacks_size else decode.cropped(fields, context)
                for name, (stored, value) in cropped.items():
                    if type(value) is bytes and _stands_alone(value, len(cropped)):
                        cropper = decode.decoder.for_field(stored, name)
                        if isinstance(cropper, Cropper) and cropper.fuses:
                            self._columns[cropper, name].append((value, seed, pixels))
                break
            try:
                sample = step(sample, context)
            except WdsrayError:
                break
        return pixels

    def run(self) -> list[np.ndarray]:
        """Returns the arrays that the pixels are rows of."""
        stacks = []
        for (cropper, name), images in self._columns.items():
            files, seeds, pixels = zip(*images, strict=True)
            made, filled = transform_all(cropper.views, files, seeds, cropper.limits, cropper.field)
            for row in filled:
                views = [stack[row] for stack in made]
                pixels[row][name] = cropper.value(views, files[row], seeds[row])
            stacks += made
        return stacks
