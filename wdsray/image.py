"""Transforms that run fused with decoding, for `decode(image=...)`, and `Normalize`."""

from wdsray.media.crops import CenterCrop, RandomResizedCrop
from wdsray.media.normalize import Normalize

__all__ = ["CenterCrop", "Normalize", "RandomResizedCrop"]
