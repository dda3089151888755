"""Feeds training loops: the `Loader`, and its ties to Ray Train."""

from typing import TYPE_CHECKING, Any

from wdsray.loader.loader import BatchInfo, Loader
from wdsray.train.gathering import gather
from wdsray.train.ray_train import get_loader, report, restore

if TYPE_CHECKING:
    from wdsray.train.data_config import DataConfig

__all__ = ["BatchInfo", "DataConfig", "Loader", "gather", "get_loader", "report", "restore"]


def __getattr__(name: str) -> Any:
    if name != "DataConfig":
        raise AttributeError(f"module 'wdsray.train' has no attribute {name!r}")
    from wdsray.train.data_config import DataConfig  # Ray Train takes seconds to import.

    return DataConfig
