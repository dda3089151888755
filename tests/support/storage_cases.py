"""Data and shorthands that the storage tests share."""

import random

import numpy as np

from wdsray.storage.access import Storage
from wdsray.storage.ranges import fetch

DATA = [random.Random(seed).randbytes(300_000) for seed in range(3)]


def get(storage, shards, members):
    return fetch(storage, shards, *np.array(members, np.int64).reshape(-1, 3).T)


def scattered(count, seed=0):
    rng = random.Random(seed)
    return [(rng.randrange(3), rng.randrange(290_000), rng.randrange(3000)) for _ in range(count)]


def expected(members):
    return [DATA[n][offset : offset + size] for n, offset, size in members]


def read_all(storage, shard, **options):
    with storage.reader(shard, **options) as reader:
        steps = range(0, reader.size + 7000, 7000)
        return b"".join(reader.pread(offset, 7000) for offset in steps), reader


def one_shard(path, data):
    path.write_bytes(data)
    return Storage().list(path)[0]
