"""WebDataset tar shards on Ray Data and Ray Train, with full control over the batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsray import image, train
    from wdsray.api.batches import Batches
    from wdsray.api.mixing import mix
    from wdsray.api.ray_source import Datasource
    from wdsray.api.samples import Samples
    from wdsray.api.sources import read
    from wdsray.api.writing import write
    from wdsray.common.limits import Limits
    from wdsray.errors import DataError, SampleError, ShardError, WdsrayError
    from wdsray.media.audio_video.decode_options import Audio, Video
    from wdsray.plan.schedule import Schedule
    from wdsray.ray_data.datasink import Datasink
    from wdsray.reader.collate import collate, pad
    from wdsray.reader.resources import Readers
    from wdsray.train import Loader

__all__ = [
    "Audio",
    "Batches",
    "DataError",
    "Datasink",
    "Datasource",
    "Limits",
    "Loader",
    "Readers",
    "SampleError",
    "Samples",
    "Schedule",
    "ShardError",
    "Video",
    "WdsrayError",
    "collate",
    "image",
    "mix",
    "pad",
    "read",
    "train",
    "write",
]

# Names load on first use, so that the command line and Ray's workers import only what they need.
_HOMES = {
    "api.batches": ("Batches",),
    "reader.collate": ("collate", "pad"),
    "plan.schedule": ("Schedule",),
    "reader.resources": ("Readers",),
    "media.audio_video.decode_options": ("Audio", "Video"),
    "errors": ("DataError", "SampleError", "ShardError", "WdsrayError"),
    "common.limits": ("Limits",),
    "api.samples": ("Samples",),
    "api.mixing": ("mix",),
    "ray_data.datasink": ("Datasink",),
    "api.ray_source": ("Datasource",),
    "api.sources": ("read",),
    "loader.loader": ("Loader",),
    "api.writing": ("write",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'wdsray' has no attribute {name!r}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"wdsray.{home}"), name)
    return import_module(f"wdsray.{name}")


def __dir__() -> list[str]:
    return __all__
