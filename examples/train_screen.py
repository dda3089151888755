r"""Tell compounds apart in a plate screen, with one plate and its own controls in each batch.

    wdsray pack screen/ sites/ --channels '_w(\d+)'
    python examples/train_screen.py sites/ plate_map.csv

The images are named like plate1/A01_s1_w1.tif, with one file for each channel. The plate map has
the columns plate, well, role and compound. Without arguments, it makes up such a screen.
"""

import sys
from functools import partial
from typing import Any

import launch
import numpy as np
import ray.data
import ray.train.torch
import torch
import toy_data
from torch import nn

import wdsray


def main(shards: str, plate_map: str, epochs: int = 4) -> None:
    sites = wdsray.read(shards, channels=r"_w(\d+)", key_pattern=r"(?P<plate>.+)/(?P<well>[^_]+)")
    sites = sites.join(plate_map, on={"plate": "plate", "well": "well"})
    treated = sites.where("role", lambda role: role != "negcon")
    compounds = sorted(set(treated.metadata("compound")["compound"]))
    channels = sites.decode()[0]["tif"].shape[-1]

    def dataset(plates: wdsray.Samples) -> ray.data.Dataset:
        batches = (
            plates.shuffle()
            .decode(image=wdsray.image.CenterCrop(32, depth="keep"))
            .batch_by("plate", size=24, quota=("role", {"negcon": 8}), even=True)
            .map_batches(partial(relative_to_controls, compounds=compounds))
        )
        # Ray Data's own operators may follow. The loader puts each batch together again.
        return batches.to_ray(rows="samples").filter(lambda site: not site["control"])

    launch.connect()
    parts = sites.split({"train": 3, "test": 1}, by="plate")
    datasets = {name: dataset(plates) for name, plates in parts.items()}
    model = network(channels, len(compounds))
    metrics = launch.fit(train_loop, model, epochs, datasets=datasets, restarts=1)
    print(f"Accuracy on held-out plates: {metrics['accuracy']:.1%} of {metrics['tested']:,} sites")


def relative_to_controls(batch: dict[str, Any], compounds: list[str]) -> dict[str, np.ndarray]:
    """Standardise each channel by the plate's controls."""
    images, control = batch["tif"].astype(np.float32), np.array(batch["role"]) == "negcon"
    images = (images - images[control].mean((0, 1, 2))) / images[control].std((0, 1, 2))
    labels = [compounds.index(name) if name in compounds else -1 for name in batch["compound"]]
    return {"image": images.transpose(0, 3, 1, 2), "label": np.array(labels), "control": control}


def network(channels: int, classes: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)),
    )


def train_loop(model: nn.Module, epochs: int) -> None:
    """Runs on each worker."""
    loader = wdsray.train.get_loader("train")  # All ranks take the same number of steps.
    test_loader = wdsray.train.get_loader("test", tail="uneven")  # Each sample comes once.
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    wdsray.train.restore(loader, model=model, optimizer=optimizer)  # After a failure.

    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(batch["image"]), batch["label"]).backward()
            optimizer.step()

        # Ranks take different numbers of steps here, so they use the bare model and meet only once.
        counts = torch.zeros(2, dtype=torch.int64, device=ray.train.torch.get_device())
        with torch.no_grad():
            for batch in test_loader:
                counts[0] += (model(batch["image"]).argmax(1) == batch["label"]).sum()
                counts[1] += len(batch["label"])
        torch.distributed.all_reduce(counts)
        right, tested = counts.tolist()

        metrics = {"accuracy": right / tested, "tested": tested}
        wdsray.train.report(metrics, loader, model=model, optimizer=optimizer)
        if ray.train.get_context().get_world_rank() == 0:
            print(f"epoch {epoch + 1:2}  accuracy {right / tested:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:3] or toy_data.packed_plates())
