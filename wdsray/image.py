"""Transforms that run fused with decoding, for `decode(image=...)`, and `Normalize`."""

from wdsray.media.crops.normalize import Normalize
from wdsray.media.crops.transforms import CenterCrop, RandomResizedCrop

__all__ = ["CenterCrop", "Normalize", "RandomResizedCrop"]
