import os
import shutil

import pytest

from tests.support.storage_cases import DATA


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WDSRAY_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """0.tar, 1.tar and 2.tar, too old to be waited for."""
    folder = tmp_path_factory.mktemp("shards")
    for n, data in enumerate(DATA):
        (folder / f"{n}.tar").write_bytes(data)
        os.utime(folder / f"{n}.tar", (1_700_000_002.25,) * 2)
    return folder


@pytest.fixture
def shards(folder, tmp_path, own_cache):
    """A copy of the folder, for a test to change."""
    return shutil.copytree(folder, tmp_path / "shards")
