"""Embed single cells: crop each from its site, even out the light, and standardise by plate.

    python examples/single_cells.py OUT

It uses a made-up screen. If it is stopped, run it again to write the rest.
"""

import sys
from typing import Any

import numpy as np
import torch
import toy_data

import wdsray


def corrected(sample: dict[str, Any]) -> dict[str, Any]:
    """A site or a cell. One crop moves a site and its plate's illumination image together."""
    light = np.where(sample["light.npy"] > 0, sample["light.npy"], 1)  # It is 0 beyond the edge.
    return {**sample, "image": (sample["tif"] / light).astype(np.float32)}


class Embed:
    """Each worker builds the model once. Load your own weights here."""

    def __init__(self) -> None:
        layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)
        self.model = torch.nn.Sequential(*layers, torch.nn.Flatten()).eval()

    @torch.inference_mode()
    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        mean, std = (np.array(batch[name])[:, None, None] for name in ("mean", "std"))
        images = torch.tensor((batch["image"] - mean) / std, dtype=torch.float32)
        return {"__key__": batch["__key__"], "embedding": self.model(images.permute(0, 3, 1, 2))}


def main(out: str) -> None:
    shards, lights, table = toy_data.cell_screen()
    sites = wdsray.read(shards, channels=r"_w(\d+)", key_pattern=r"(?P<plate>.+)/")
    sites = sites.attach(wdsray.read(lights), on="plate")

    stats = sites.decode().map(corrected).stats("image", by="plate")  # Crops would add padding.
    sites = sites.join(stats, on=["plate"], columns=["mean", "std"])

    crop = wdsray.image.Crop(16, center=("x", "y"), depth="keep")
    cells = sites.join(table, on="site", duplicates="expand", id="cell")
    cells = cells.decode(image={"tif": crop, "light.npy": crop}).map(corrected)

    # A site's cells are neighbours, so a batch fetches and decodes each of its sites once.
    wdsray.write(cells.batch(64).map_batches(Embed), out)
    print(f"Embedded {len(wdsray.read(out)):,} cells of {len(sites):,} sites")


if __name__ == "__main__":
    main(sys.argv[1])
