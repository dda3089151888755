"""Pictures with captions: drop duplicates, draw good ones more often, and batch them by shape.

A small model learns which way the stripes run, and is then scored on each held-out picture once.
"""

import numpy as np
import torch
import toy_data
from torch import nn

import wdsray

SHAPES = [(24, 48), (32, 32), (48, 24)]  # Or a pixel count, such as 1024 * 1024.


def main(steps: int = 60) -> None:
    pairs = wdsray.read(toy_data.captioned())
    pairs = pairs.with_column("area", np.multiply, columns=["jpg.width", "jpg.height"])
    pairs = pairs.unique("json.source", best="area")  # Of each picture, keep the largest copy.
    parts = pairs.split({"train": 4, "test": 1})

    crop = wdsray.image.RandomResizedCrop(scale=(0.8, 1))  # With no size, it takes its bucket's.
    drawn = parts["train"].resample(weights="json.quality").window(256).decode(image=crop)
    train = drawn.batch_by_shape("jpg", 16, SHAPES).with_epoch(steps)
    test = parts["test"].decode(image=wdsray.image.CenterCrop()).batch_by_shape("jpg", 16, SHAPES)

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    model = nn.Sequential(*layers)
    optimizer, floats = (
        torch.optim.Adam(model.parameters(), 0.03),
        wdsray.image.Normalize(0.5, 0.25),
    )
    for batch in train.loader(image_format=floats):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["jpg"]), labels(batch["txt"])).backward()
        optimizer.step()

    loader, right, shapes = test.loader(image_format=floats), {}, set()
    for batch in loader:
        guessed = model(batch["jpg"]).argmax(1) == labels(batch["txt"])
        right.update(zip(batch["__key__"], guessed.tolist(), strict=True))
        shapes.add(loader.info.group)
    right = wdsray.train.gather(loader, right)  # Under torchrun: from all ranks, without padding.
    print(f"{len(pairs)} distinct pictures, in the shapes {sorted(shapes)}")
    print(f"Accuracy: {np.mean(list(right.values())):.0%} of {len(right)} held-out pictures")


def labels(captions: list[str]) -> torch.Tensor:
    return torch.tensor([int("upright" in caption) for caption in captions])


if __name__ == "__main__":
    main()
