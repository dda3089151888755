"""Offline preprocessing: embed each image with a torch model, and write new shards.

    python examples/preprocess_embeddings.py [--shards "photos/*.tar"] [--out embedded]

Between `to_ray()` and `write` it is stock Ray Data. Without --shards, it makes its own images.
"""

import argparse
import logging
import tempfile

import numpy as np
import ray
import torch

import wdsray


class Embed:
    """Each actor builds the model once. Load your own weights here."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 16, 5, stride=2),
            torch.nn.ReLU(),
            torch.nn.AdaptiveAvgPool2d(2),
            torch.nn.Flatten(),
        ).eval()

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        images = torch.tensor(batch["image"]).permute(0, 3, 1, 2) / 255
        with torch.inference_mode():
            # Each column becomes a file, and its extension chooses the format.
            return {"__key__": batch["__key__"], "embedding.npy": self.model(images).numpy()}


def make_images(folder: str) -> list[str]:
    images = np.random.default_rng(0).integers(0, 256, (300, 48, 48, 3), np.uint8)
    rows = [{"__key__": f"{number:04d}", "png": image} for number, image in enumerate(images)]
    return wdsray.write(ray.data.from_items(rows, override_num_blocks=3), folder, max_samples=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", help="tar shards with a jpg or png field")
    parser.add_argument("--out", help="a folder or a pattern; by default, a temporary folder")
    options = parser.parse_args()
    ray.init(include_dashboard=False, logging_level=logging.WARNING)

    with tempfile.TemporaryDirectory() as scratch:
        dataset = (
            wdsray.read(options.shards or make_images(f"{scratch}/images"))
            .rename(image="jpg;jpeg;png")
            .select("image")
            .decode(image=wdsray.image.CenterCrop(32))
            .to_ray()
            # One actor leaves one of two cores for reading. With GPUs, add num_gpus=1.
            .map_batches(Embed, batch_size=64, compute=ray.data.ActorPoolStrategy(size=1))
        )
        urls = wdsray.write(dataset, options.out or f"{scratch}/embedded", max_samples=128)

        embedded = wdsray.read(urls).decode()
        [first] = embedded.take(1)
        shape = first["embedding.npy"].shape
        print(f"Wrote {len(embedded)} embeddings of shape {shape} into {len(urls)} shards")


if __name__ == "__main__":
    main()
