"""Small pictures for people to look at."""

from __future__ import annotations

import numpy as np
from PIL import Image

_MOST_CHANNELS = 8


def thumbnail(pixels: np.ndarray, side: int) -> Image.Image:
    """An RGB image whose longer side is `side`, from any depth and number of channels."""
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)):
        pixels = _stretched(pixels)
    image = Image.fromarray(pixels).convert("RGB")
    smooth = Image.Resampling.NEAREST if max(image.size) < side else Image.Resampling.BICUBIC
    scale = side / max(image.size)
    size = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    return image.resize(size, smooth)


def _stretched(pixels: np.ndarray) -> np.ndarray:
    """The first three channels as RGB, each over its own range: 12-bit data would look black."""
    if pixels.ndim > 3 or pixels.shape[-1] > _MOST_CHANNELS:  # A stack, whose pages come first.
        pixels = np.moveaxis(pixels, sorted(np.argsort(pixels.shape, kind="stable")[-2:]), (0, 1))
    planes = pixels.reshape(*pixels.shape[:2], -1)
    planes = np.nan_to_num(planes[..., :3].astype(np.float32), posinf=0, neginf=0)
    low, high = np.percentile(planes, [0.5, 99.5], axis=(0, 1))
    shown = (np.clip((planes - low) / np.maximum(high - low, 1e-12), 0, 1) * 255).astype(np.uint8)
    return shown[..., [0, 0, 0] if shown.shape[2] == 1 else [0, 1, shown.shape[2] - 1]]
