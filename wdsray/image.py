"""Image transforms that run fused with decoding: pass one as `decode(image=...)`."""

from wdsray.transforms.crops import CenterCrop, RandomResizedCrop

__all__ = ["CenterCrop", "RandomResizedCrop"]
