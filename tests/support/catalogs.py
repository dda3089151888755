"""Open the index of some shards in this process."""

from pathlib import Path

import numpy as np

from wdsray.common.limits import Limits
from wdsray.index.catalog import Catalog
from wdsray.index.shardset import ShardSet
from wdsray.index.tar.keys import KeyRule
from wdsray.storage.access import Storage


def shardset(folder, index_dir=None, cache_dir=None, **rule):
    place = index_dir and str(index_dir)
    return ShardSet((str(folder),), Storage(cache_dir=cache_dir), KeyRule(**rule), Limits(), place)


def catalog_of(folder, columns=(), built=None, keep_open=True, **options):
    """The catalog, and the problems that it reported. Each round of jobs is added to `built`."""

    def distribute(function, jobs):
        if built is not None:
            built.append([(Path(job.shard.url).name, *job.columns) for job in jobs])
        return enumerate(map(function, jobs))

    problems = []
    shards = shardset(folder, **options)
    return Catalog(shards, columns, distribute, problems.append, keep_open), problems


def payloads(catalog):
    """For each key, the bytes that the index points to."""
    if not len(catalog):
        return {}
    tars = [Path(shard.url).read_bytes() for shard in catalog.shards]
    return {
        row["key"]: [tars[row["shard"]][m["offset"] :][: m["size"]] for m in row["members"]]
        for row in catalog.locate(np.arange(len(catalog)), None).to_pylist()
    }
