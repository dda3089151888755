"""Embed each image with a torch model, centre the embeddings on their experiment, write shards.

    python examples/preprocess_embeddings.py OUT [--shards "screen/*.tar" --group json.plate]

Without --shards, it uses a made-up screen. If it is stopped, run it again to write the rest. To use
the embeddings, attach them: wdsray.read(SHARDS).attach(wdsray.read(OUT)).
"""

import argparse
from typing import Any

import torch
import toy_data

import wdsray


class Embed:
    """Each worker builds the model once. Load your own weights here."""

    def __init__(self) -> None:
        self.model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 16, 5, stride=2),
            torch.nn.ReLU(),
            torch.nn.AdaptiveAvgPool2d(2),
            torch.nn.Flatten(),
        ).eval()

    @torch.inference_mode()
    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The batch is a whole experiment, so its mean is the experiment's."""
        embeddings = self.model(torch.tensor(batch["image"]).permute(0, 3, 1, 2) / 255)
        return {"__key__": batch["__key__"], "embedding": embeddings - embeddings.mean(0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="a folder for the embeddings' shards")
    parser.add_argument("--shards", help="tar shards with a jpg or png field")
    parser.add_argument("--group", default="json.experiment", help="the experiment's column")
    args = parser.parse_args()

    embeddings = (
        wdsray.read(args.shards or toy_data.screen())
        .rename(image="jpg;jpeg;png")
        .select("image")
        .decode(image=wdsray.image.CenterCrop(32))
        .batch_by(args.group)
        .map_batches(Embed)  # With GPUs, add num_gpus=1 and concurrency=N.
    )
    wdsray.write(embeddings, args.out)


if __name__ == "__main__":
    main()
