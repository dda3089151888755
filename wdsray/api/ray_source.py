"""`Datasource`: samples for `ray.data.read_datasource`. Importing this imports Ray Data."""

from __future__ import annotations

from wdsray.api.samples import Samples
from wdsray.api.sources import read
from wdsray.common import checks
from wdsray.ray_data.datasource import SampleDatasource
from wdsray.storage.urls import Urls


class Datasource(SampleDatasource):
    """One epoch of samples, for `ray.data.read_datasource`, with a row for each.

    Where no step orders, chooses or draws at random, it streams the shards and needs no index.
    A `limit` or a `select_columns` on the Dataset makes it fetch less.

    Example:
        >>> source = wdsray.Datasource(wdsray.read("screen").decode())
        >>> ray.data.read_datasource(source).select_columns(["cls"]).take(1)

    Args:
        samples: A pipeline; or URLs as for `wdsray.read`, whose fields then stay bytes.
        epoch: Which epoch.
    """

    def __init__(self, samples: Samples | Urls, epoch: int = 0) -> None:
        pipeline = (samples if isinstance(samples, Samples) else read(samples))._pipeline
        pipeline.require_end("A Dataset")
        super().__init__(pipeline, checks.whole("epoch", epoch, 0))
