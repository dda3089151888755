"""Orders that saved states pin, for the steps that released.json has no case of."""

import json

import numpy as np
import pytest

import wdsray
from tests.support.datasets import image_bytes, write_shards
from wdsray.pipeline.planner import Planner, fingerprint

SHAPES = [(8, 16), (16, 16), (16, 8)]
LIMITS = {"json.images": 5}
ORDERS = {
    "counts": (lambda read: read(counts=12).window(32, run=4).shuffle().batch(7), "34a51a96"),
    "buckets": (lambda read: read().shuffle().batch_by_shape("png", 5, SHAPES), "e2316498"),
    "limits": (lambda read: read().batch_packed("json.n", 64, limits=LIMITS), "4db2dd3d"),
    "unique": (lambda read: read().unique("json.n", best="json.images").batch(7), "ee86ee86"),
    "weights": (lambda read: read().resample(weights="json.n").batch(7).take(9), "685de616"),
    "tiles": (lambda read: read().tile("png", 4, 1).shuffle().batch(7), "033d9c8d"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    samples = [
        {
            "__key__": f"s{n:03d}",
            "png": image_bytes(np.zeros((3 + n % 5, 3 + n % 7), np.uint8)),
            "json": json.dumps({"n": 1 + n * 7 % 31, "images": n % 4}).encode(),
        }
        for n in range(240)
    ]
    return write_shards(tmp_path_factory.mktemp("pinned"), samples, 20)


def orders_of(name, folder):
    batches = ORDERS[name][0](lambda **options: wdsray.read(folder, **options))
    order = Planner(batches._pipeline).order
    return "".join(fingerprint(order.whole(epoch))[:4] for epoch in range(2))


@pytest.mark.parametrize("name", ORDERS)
def test_the_first_two_epochs_keep_their_order(name, folder):
    assert orders_of(name, folder) == ORDERS[name][1]
