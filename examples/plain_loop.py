"""A plain training loop: resample, skip bad bytes, decode, make tuples, and fix the epoch's length.

There are no workers to set up and no counts to divide by them. The loader starts Ray if need be.
"""

import argparse

import torch
import toy_data
from torch import nn

import wdsray

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--steps", type=int, default=50, help="in each epoch")
args = parser.parse_args()

batches = (
    wdsray.read(toy_data.photos() + "/photos-{000..003}.tar", on_error="skip")
    .shuffle(seed=0)
    .resample()  # Endless draws with replacement. For whole passes instead, use repeat().
    .decode(image=wdsray.image.RandomResizedCrop(32, scale=(0.5, 1), flip=True))
    .to_tuple("jpg;png", "cls")
    .batch(64)
    .with_epoch(args.steps)
)

torch.manual_seed(0)
torch.set_num_threads(1)  # Leave the other cores to the readers.
model = nn.Sequential(
    *(nn.Conv2d(3, 8, 5, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
    *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)),
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

with batches.loader() as loader:
    for epoch in range(args.epochs):
        for images, labels in loader:  # Images are uint8 (batch, height, width, channel).
            loss = nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2) / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        stats = loader.stats()
        print(
            f"epoch {epoch + 1}  loss {loss.item():.3f}  so far: {stats['samples']:,} samples, "
            f"{stats['skipped_samples']} skipped, {stats['samples_per_second']:,.0f} samples/s"
        )
