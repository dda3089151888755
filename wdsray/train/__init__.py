"""Feeds training loops: the `Loader`, and its ties to Ray Train."""

from wdsray.loader.loader import BatchInfo, Loader
from wdsray.train.ray_train import get_loader, iter_batches, report, restore

__all__ = ["BatchInfo", "Loader", "get_loader", "iter_batches", "report", "restore"]
