"""What can be measured, by group."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import cells, data, first_pass, object_storage

Call = tuple[Any, ...]  # A function, as "module.name" within this package, and its arguments.


class Group(NamedTuple):
    """Measurements that take turns, and the workloads to generate before any is timed."""

    workloads: list[Callable[[], Path]]
    calls: dict[str, Call]


def _race(name: str, count: int, sides: dict[str, Call]) -> dict[str, Call]:
    return {
        f"{name}: {side}": ("epochs.epochs", function, count, *options)
        for side, (function, *options) in sides.items()
    }


_IMAGES = {
    "wdsray, fused": ("sides.wdsray_fused",),
    "DALI": ("peers.dali",),
    "SPDL": ("peers.spdl",),
    "webdataset": ("sides.webdataset_pillow",),
    "webdataset, our transform": ("sides.webdataset_fused",),
    "wdsray, Pillow": ("sides.wdsray_pillow",),
}
_PHOTOGRAPHS = {
    "wdsray, fused": ("sides.wdsray_fused", "photographs"),
    "DALI": ("peers.dali", "photographs"),
    "SPDL": ("peers.spdl", "photographs"),
    "webdataset": ("sides.webdataset_pillow", "photographs"),
    "wdsray, draft": ("sides.wdsray_fused", "photographs", True),
    "webdataset, draft": ("sides.webdataset_pillow", "photographs", True),
}
_TEXT = {
    "wdsray": ("sides.wdsray_text",),
    "webdataset": ("sides.webdataset_text",),
}
_SITES = {"wdsray": ("sites.wdsray_sites",), "webdataset": ("sites.webdataset_sites",)}
_CELLS = {"wdsray": ("cells.wdsray_cells",), "by hand": ("cells.by_hand",)}
_TOKENS = {"wdsray": ("tokens.wdsray_tokens",), "webdataset": ("tokens.webdataset_tokens",)}
_VIEWS = {"wdsray": ("media.wdsray_views",), "webdataset": ("media.webdataset_views",)}
_STORAGE = {
    "with indexes: local": ("object_storage.local", True),
    "with indexes: S3, 0 ms": ("object_storage.s3", True, 0),
    "with indexes: S3, 30 ms": ("object_storage.s3", True, 0.03),
    "with indexes: S3, small cache": ("object_storage.s3", True, 0.03, 500_000_000),
    "no index: local": ("object_storage.local", False),
    "no index: S3, 0 ms": ("object_storage.s3", False, 0),
    "no index: S3, 30 ms": ("object_storage.s3", False, 0.03),
}

GROUPS = {
    "images": Group(
        [data.images],
        {**_race("images", data.IMAGES, _IMAGES), "images: bare transform": ("throughput.bare",)},
    ),
    "photographs": Group([data.photographs], _race("photographs", data.PHOTOGRAPHS, _PHOTOGRAPHS)),
    "text": Group([data.texts], _race("text", data.TEXTS, _TEXT)),
    "sites": Group([data.sites], _race("sites", data.SITES, _SITES)),
    "cells": Group([data.sites], _race("cells", cells.COUNT, _CELLS)),
    "shapes": Group(
        [data.proportions],
        {
            "shapes: buckets": ("buckets.pixels_a_second", True),
            "shapes: one square": ("buckets.pixels_a_second", False),
        },
    ),
    "tokens": Group([data.documents], _race("tokens", data.DOCUMENTS, _TOKENS)),
    "views": Group([data.images], _race("views", data.IMAGES, _VIEWS)),
    "video": Group([], {"video: times a full decode": ("media.video",)}),
    "ray": Group(
        [data.images],
        {
            "ray: wdsray, tasks": ("epochs.on_started_ray", "sides.wdsray_fused"),
            "ray: wdsray, Dataset": ("epochs.on_started_ray", "sides.wdsray_dataset", False),
            "ray: wdsray, Dataset, Pillow": ("epochs.on_started_ray", "sides.wdsray_dataset", True),
            "ray: read_webdataset": ("epochs.on_started_ray", "sides.ray_images"),
        },
    ),
    "groups": Group(
        [data.images],
        {
            "groups: wdsray": ("epochs.on_started_ray", "sides.wdsray_groups"),
            "groups: map_groups": ("epochs.on_started_ray", "sides.ray_groups"),
        },
    ),
    "s3": Group(
        [data.image_copies, object_storage.indexed_copies, object_storage.bucket], _STORAGE
    ),
    "counts": Group(
        [partial(first_pass.shards, kind) for kind in first_pass.KINDS],
        {
            "counted, first batch: 22 MB": ("first_pass.first_batch", "small", 1000),
            "counted, first batch: 106 MB": ("first_pass.first_batch", "ImageNet", 8192),
            "counted, first batch: 269 MB": ("first_pass.first_batch", "LAION", 8192),
            "counted, whole pass": ("first_pass.whole_pass", "small", 64, 1000, 2),
            "counted, drift: shards of 1,251": ("first_pass.drift", 1251, 8192),
            "counted, drift: shards of 10,000": ("first_pass.drift", 10_000, 8192),
        },
    ),
    "placement": Group(
        [], {f"placement, simulated: {n} nodes": ("placement.simulate", n) for n in (3, 20, 200)}
    ),
    "indexing": Group(
        [data.images, data.texts],
        {
            "indexing: images": ("throughput.indexing", "images"),
            "indexing: text": ("throughput.indexing", "texts"),
        },
    ),
    "training": Group(
        [data.images, data.texts],
        {
            "resume": ("throughput.resume",),
            "trainer": ("throughput.trainer",),
            "trainer in Python: images": ("throughput.python_step", "wdsray_fused", 0.08),
            "trainer in Python: text": ("throughput.python_step", "wdsray_text", 0.01),
        },
    ),
    "planning": Group(
        [],
        {
            **{
                f"{kind}: {millions} million": ("scale.planning", kind, millions)
                for kind in ("shuffled", "grouped")
                for millions in (1, 10)
            },
            **{f"one rank of {n}": ("scale.one_rank", n) for n in (1, 8, 64, 1024)},
        },
    ),
    "joins": Group(
        [],
        {
            f"{kind}: {millions} million": ("joins.joining", kind, millions)
            for kind in ("two columns", "key", "attach")
            for millions in (1, 10)
        },
    ),
    "choosing": Group(
        [],
        {
            f"unique {kind}: 10 million": ("choosing.planning", kind, 10)
            for kind in ("text", "integers", "text, best", "text, best, mixed")
        },
    ),
    "packing": Group(
        [],
        {
            "packed: whole": ("packing.planning", 10, False, None),
            "packed: split": ("packing.planning", 10, True, None),
            "packed: window": ("packing.planning", 10, False, 8192),
            **{f"pairs: {count:,}": ("packing.pairs", count) for count in (200_000, 800_000)},
        },
    ),
    "limits": Group(
        [],
        {
            f"limit of {most}: {name}": ("packing.conversations", 10, most, window)
            for most in (32, 18, 14, 12)
            for name, window in {"shuffled": None, "window": 8192}.items()
        },
    ),
    "buckets": Group(
        [],
        {
            "buckets: shuffled": ("packing.buckets", 10, None),
            "buckets: window": ("packing.buckets", 10, 8192),
        },
    ),
    "billion": Group(
        [],
        {
            "window: 1,000 shards of 10,000": ("scale.first_window", 1000, 10_000),
            "window: 100,000 shards of 100": ("scale.first_window", 100_000, 100),
            "window: 100,000 shards of 10,000": ("scale.first_window", 100_000, 10_000),
        },
    ),
    "memory": Group([data.texts], {"50 epochs": ("scale.fifty_epochs",)}),
    "ranks": Group(
        [data.images],
        {
            "8 ranks in step": ("scale.eight_ranks", True),
            "8 ranks, free": ("scale.eight_ranks", False),
            "8 ranks, no loader": ("scale.eight_idle_ranks",),
        },
    ),
    "world": Group(
        [],
        {
            f"{kind}, simulated: {ranks:,} ranks": ("ranks.simulate", kind, ranks)
            for kind in ("shuffled", "window")
            for ranks in (8, 64, 1024)
        },
    ),
}
