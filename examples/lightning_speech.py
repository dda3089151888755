"""Batch speech by length, and train on it with Lightning on two Ray Train workers.

Lightning takes the loader as it is: there is no sampler for it to rebuild.
"""

import argparse
import logging
import warnings

import launch
import lightning
import torch
import toy_data
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, RayTrainReportCallback
from torch import nn

import wdsray


class Pitch(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(256))
        self.classify = nn.Linear(129, 4)

    def forward(self, sound: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        spectra = torch.stft(sound, 256, 128, window=self.window, return_complex=True).abs()
        return self.classify(spectra.sum(-1) / (lengths[:, None] / 128))

    def training_step(self, batch: dict) -> torch.Tensor:
        sound, lengths = batch["wav"], batch["wav_lengths"]
        self.log("padding", 1 - lengths.sum() / sound.numel(), **averaged(batch))
        return nn.functional.cross_entropy(self(sound, lengths), batch["cls"])

    def validation_step(self, batch: dict) -> None:
        right = self(batch["wav"], batch["wav_lengths"]).argmax(1) == batch["cls"]
        self.log("accuracy", right.float().mean(), **averaged(batch))

    def on_train_epoch_end(self) -> None:
        found = self.trainer.callback_metrics
        line = "epoch {}  padding {padding:.1%}  accuracy {accuracy:.1%}"
        self.print(line.format(self.current_epoch + 1, **found))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def averaged(batch: dict) -> dict:
    """Options for `log`: average over the samples of the epoch, on all ranks."""
    return {"on_step": False, "on_epoch": True, "sync_dist": True, "batch_size": len(batch["cls"])}


def train_loop(train: wdsray.Batches, val: wdsray.Batches, epochs: int) -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = wdsray.train.get_loader(train), wdsray.train.get_loader(val, tail="uneven")
    trainer.fit(Pitch(), *loaders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    parts = wdsray.read(toy_data.speech()).decode().split({"train": 0.8, "val": 0.2})
    # Durations come from the WAV headers. A batch holds at most 16 seconds, padding included.
    train = parts["train"].shuffle().batch_by_length("wav.duration", 16, collate=wdsray.pad)
    val = parts["val"].batch(16, collate=wdsray.pad)
    # An even number of batches in each epoch leaves neither rank a padding step.
    metrics = launch.fit(train_loop, train.with_epoch(32), val, args.epochs)
    print(f"Accuracy: {metrics['accuracy']:.1%}, with {metrics['padding']:.1%} padding")


if __name__ == "__main__":
    main()
