"""WebDataset tar shards on Ray Data and Ray Train, with full control over the batches."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdsray import forks as forks

if TYPE_CHECKING:
    from wdsray import image, train
    from wdsray.batches import Batches
    from wdsray.codecs.options import Audio, Video
    from wdsray.errors import DataError, SampleError, ShardError, WdsrayError
    from wdsray.limits import Limits
    from wdsray.mixing import mix
    from wdsray.plan.schedule import Schedule
    from wdsray.ray_data.datasink import Datasink
    from wdsray.ray_data.datasource import Datasource
    from wdsray.readers import Readers
    from wdsray.samples import Samples
    from wdsray.sources import read
    from wdsray.train import Loader
    from wdsray.transforms.collate import collate, pad
    from wdsray.writing import write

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
    "batches": ("Batches",),
    "transforms.collate": ("collate", "pad"),
    "plan.schedule": ("Schedule",),
    "readers": ("Readers",),
    "codecs.options": ("Audio", "Video"),
    "errors": ("DataError", "SampleError", "ShardError", "WdsrayError"),
    "limits": ("Limits",),
    "samples": ("Samples",),
    "mixing": ("mix",),
    "ray_data.datasink": ("Datasink",),
    "ray_data.datasource": ("Datasource",),
    "sources": ("read",),
    "loader.loader": ("Loader",),
    "writing": ("write",),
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
