"""Transforms that run fused with decoding, for `decode(image=...)`, and `Normalize`."""

from wdsray.media.crops.normalize import Normalize
from wdsray.media.crops.transforms import CenterCrop, Crop, RandomResizedCrop

__all__ = ["CenterCrop", "Crop", "Normalize", "RandomResizedCrop"]
