"""32 x 32 crops of single cells from five-channel sites, with five whole sites in each batch."""

from __future__ import annotations

import os
import tarfile
from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks import data, sides

PER_SITE, _SIDE, _SITES_A_BATCH = 50, 32, 5
COUNT = data.SITES * PER_SITE
_SHAPE = (_SIDE, _SIDE, data.SITE_SHAPE[-1])


def table() -> dict[str, Any]:
    """A row for each cell. Some lie so near the edge that their crops are padded."""
    y, x = np.random.default_rng(0).integers(data.SITE_SHAPE[:2], size=(COUNT, 2)).T
    keys = [f"{cell // PER_SITE:07d}" for cell in range(COUNT)]
    return {"key": keys, "cell": np.arange(COUNT), "x": x, "y": y}


def wdsray_cells() -> sides.Epoch:
    import pyarrow as pa

    import wdsray

    sites = wdsray.read(data.sites(), key="last_dot", channels=r"\.w(\d)")
    cells = sites.join(pa.table(table()), on="key", duplicates="expand", id="cell").shuffle()
    cells = cells.decode(image=wdsray.image.Crop(_SIDE, center=("x", "y"), depth="keep"))
    cells = cells.to_tuple("png", "cell")
    loader = cells.batch_by("__parent__", PER_SITE, groups=_SITES_A_BATCH).loader()
    return lambda: sides.labels_of(loader, _SHAPE)


class _Sites:
    """What one would write by hand: an item is all the cells of a site, from one decode."""

    def __init__(self) -> None:
        self._cells, found = table(), defaultdict(list)
        for shard in data.shards(data.sites()):
            with tarfile.open(shard) as tar:
                descriptor = os.open(shard, os.O_RDONLY)
                for member in (member for member in tar if member.name.endswith(".png")):
                    found[int(member.name[:7])].append(
                        (descriptor, member.size, member.offset_data)
                    )
        self._files = dict(found)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, site: int) -> tuple[np.ndarray, np.ndarray]:
        import imagecodecs

        channels = [imagecodecs.png_decode(os.pread(*file)) for file in self._files[site]]
        padded = np.pad(np.stack(channels, -1), [(_SIDE // 2,), (_SIDE // 2,), (0,)])
        rows = slice(site * PER_SITE, (site + 1) * PER_SITE)
        centres = zip(self._cells["x"][rows], self._cells["y"][rows], strict=True)
        crops = [padded[y : y + _SIDE, x : x + _SIDE] for x, y in centres]
        return np.stack(crops), self._cells["cell"][rows]


def _joined(sites: list[tuple[np.ndarray, np.ndarray]]) -> list[Any]:
    import torch

    return [torch.from_numpy(np.concatenate(column)) for column in zip(*sites, strict=True)]


def by_hand() -> sides.Epoch:
    from torch.utils.data import DataLoader

    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": _joined}
    loader = DataLoader(_Sites(), _SITES_A_BATCH, shuffle=True, **options)
    return lambda: sides.labels_of(loader, _SHAPE)
