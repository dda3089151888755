"""Runs the benchmarks and prints each figure's median and range, then the targets."""

from __future__ import annotations

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks import data, report
from benchmarks.measure import measure
from benchmarks.throughput import image_copies
from tests.support.servers import http_server

S3_URL = "the server's URL"

# For each group: the name of a measurement, its function and the function's arguments.
GROUPS: dict[str, dict[str, tuple[Any, ...]]] = {
    "images": {
        "images: wdsray, fused": ("throughput.epochs", "wdsray_fused", data.IMAGES),
        "images: wdsray, Pillow": ("throughput.epochs", "wdsray_pillow", data.IMAGES),
        "images: webdataset": ("throughput.epochs", "webdataset_images", data.IMAGES),
        "images: read_webdataset": ("throughput.epochs", "ray_images", data.IMAGES),
        "images: bare transform": ("throughput.bare",),
    },
    "text": {
        "text: wdsray": ("throughput.epochs", "wdsray_text", data.TEXTS),
        "text: webdataset": ("throughput.epochs", "webdataset_text", data.TEXTS),
        "text: read_webdataset": ("throughput.epochs", "ray_text", data.TEXTS),
    },
    "groups": {
        "groups: wdsray": ("throughput.groups", "wdsray_groups"),
        "groups: map_groups": ("throughput.groups", "ray_groups"),
    },
    "s3": {
        "window: local": ("throughput.windowed", str(data.ROOT / "image-copies")),
        "window: S3": ("throughput.windowed", S3_URL),
    },
    "media": {
        "views: wdsray": ("throughput.epochs", "media.wdsray_views", data.IMAGES),
        "views: webdataset": ("throughput.epochs", "media.webdataset_views", data.IMAGES),
        "video: 8 frames of a minute": ("media.video",),
    },
    "placement": {
        f"placement, simulated: {n} nodes": ("placement.simulate", n) for n in (3, 20, 200)
    },
    "indexing": {
        "indexing: images": ("throughput.indexing", "images"),
        "indexing: text": ("throughput.indexing", "texts"),
    },
    "training": {"resume": ("throughput.resume",), "trainer": ("throughput.trainer",)},
    "planning": {
        **{
            f"{kind}: {millions} million": ("scale.planning", kind, millions)
            for kind in ("shuffled", "grouped")
            for millions in (1, 10)
        },
        **{f"one rank of {n}": ("scale.one_rank", n) for n in (1, 8, 64, 1024)},
    },
    "billion": {
        "window: 1,000 shards of 10,000": ("scale.first_window", 1000, 10_000),
        "window: 100,000 shards of 100": ("scale.first_window", 100_000, 100),
        "window: 100,000 shards of 10,000": ("scale.first_window", 100_000, 10_000),
    },
    "long": {
        "20 epochs": ("scale.twenty_epochs",),
        "8 ranks in step": ("scale.eight_ranks", True),
        "8 ranks, free": ("scale.eight_ranks", False),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--only", default="", help="just the measurements with this in their name")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write every run's figures here")
    parser.add_argument("--chart", type=Path, help="draw the rates here")
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"no such group: {', '.join(unknown)}")

    data.texts()
    results: report.Results = defaultdict(lambda: defaultdict(list))
    with http_server(image_copies(), latency=0.02) as server:
        for group in args.groups or GROUPS:
            chosen = [(name, call) for name, call in GROUPS[group].items() if args.only in name]
            # The sides take turns, so that a slow minute on the machine hits all alike.
            for name, call in chosen * args.runs:
                figures = measure(*(server.s3_url("*.tar") if a is S3_URL else a for a in call))
                print(name, {k: round(v, 3) for k, v in figures.items()}, file=sys.stderr)
                for figure, value in figures.items():
                    results[name][figure].append(value)
                if args.json:
                    args.json.write_text(json.dumps(results, indent=1))
    print(report.figures(results), report.targets(results), sep="\n\n")
    if args.chart:
        report.chart(results, args.chart)


main()
