import json

import pytest

from tests.support.datasets import write_tar

SIZES = [5, 9, 1, 12, 7]


@pytest.fixture(scope="package")
def shards(tmp_path_factory):
    """For each of three sources, its shards' paths and their samples' keys."""
    folder, found = tmp_path_factory.mktemp("sources"), {}
    for source in "abc":
        for number, size in enumerate(SIZES):
            keys = [f"{source}{number}-{n}" for n in range(size)]
            facts = [{"n": n, "tokens": 1 + (5 * n + number) % 9} for n in range(size)]
            facts = [{**f, "height": 1 + f["n"] % 7, "width": f["tokens"]} for f in facts]
            files = [
                (f"{k}.json", json.dumps(f).encode()) for k, f in zip(keys, facts, strict=True)
            ]
            found.setdefault(source, {})[write_tar(folder / f"{source}{number}.tar", files)] = keys
    return found
