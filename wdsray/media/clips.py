"""Decodes a video field into one array, with the same crop for every frame."""

from __future__ import annotations

from typing import Any

import numpy as np

from wdsray.common.limits import Limits
from wdsray.media import video
from wdsray.media.cropping import Cropper
from wdsray.media.lazy import Data
from wdsray.media.options import Video
from wdsray.media.segments import Segment


def clip(data: Data, option: Video, seed: int, limits: Limits, segment: Segment | None) -> Any:
    """uint8 (T, H, W, 3). Each frame is cropped as it comes, so one at a time is at full size."""
    from wdsray.media.render import Renderer  # The resizer imports Pillow.

    crop, out = option.image, None
    renderer = Renderer([crop] if crop else [], 3, limits)
    for pixels, places in video.decode(data, option, seed, limits, segment):
        height, width, _ = pixels.shape
        if out is None:
            out = np.empty((len(places), *(crop.shape if crop else (height, width)), 3), np.uint8)
        first, *repeats = np.flatnonzero(places)
        if crop:
            renderer.render_pixels(pixels, [seed], [out[first]])
        else:
            out[first] = pixels
        out[repeats] = out[first]
    assert out is not None
    return Cropper(crop, limits).boxed([out], (width, height), seed) if crop else out
