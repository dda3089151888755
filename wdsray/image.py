"""Transforms that run fused with decoding, for `decode(image=...)`, and `Normalize`."""

from wdsray.transforms.crops import CenterCrop, RandomResizedCrop
from wdsray.transforms.normalize import Normalize

__all__ = ["CenterCrop", "Normalize", "RandomResizedCrop"]
