"""Recognise spoken digits with one speaker per batch, on two Ray Train workers.

    python examples/train_digits.py path/to/fsdd

The folder holds tar shards of 8 kHz WAV files, and a clips.csv with the columns key, digit, speaker
and take. The recordings are the Free Spoken Digit Dataset, by its contributors, under CC BY-SA 4.0:
https://github.com/Jakobovski/free-spoken-digit-dataset
"""

import argparse

import launch
import ray.train.torch
import torch
from torch import nn

import wdsray

RATE, FFT, HOP, BANDS = 8000, 256, 128, 32


class Listener(nn.Module):
    """A small convolutional network on log-mel features."""

    def __init__(self) -> None:
        super().__init__()
        mels = torch.log1p(torch.linspace(0, RATE / 2, FFT // 2 + 1) / 700)
        centres = torch.linspace(0, mels[-1], BANDS + 2)
        triangles = 1 - (mels - centres[1:-1, None]).abs() / centres[1]
        self.register_buffer("filters", triangles.clamp(min=0))
        self.register_buffer("window", torch.hann_window(FFT))
        self.layers = nn.Sequential(
            *(nn.Conv1d(BANDS, 64, 5, padding=2), nn.ReLU()),
            *(nn.Conv1d(64, 64, 5, stride=2, padding=2), nn.ReLU()),
            *(nn.Conv1d(64, 64, 5, padding=2), nn.ReLU()),
            *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(64, 10)),
        )

    def forward(self, sound: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        power = torch.stft(sound, FFT, HOP, window=self.window, return_complex=True).abs() ** 2
        features = torch.log(self.filters @ power + 1e-8)
        real = torch.arange(features.shape[-1], device=sound.device) * HOP < lengths[:, None]
        # The batch is one speaker, so its mean spectrum is that voice and microphone. Remove it.
        deviation, mean = torch.std_mean(features.transpose(1, 2)[real], dim=0)
        return self.layers((features - mean[:, None]) / deviation[:, None] * real[:, None])


def train_loop(epochs: int) -> None:
    loader = wdsray.train.get_loader("train")
    test_loader = wdsray.train.get_loader("test", tail="uneven")
    torch.manual_seed(0)
    model = Listener()
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    for epoch in range(epochs):
        for batch in loader:
            scores = parallel(batch["wav"], batch["wav_lengths"])
            loss = nn.functional.cross_entropy(scores, batch["digit"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()

        counts = torch.zeros(2, dtype=torch.int64)
        with torch.no_grad():
            for batch in test_loader:
                guesses = model(batch["wav"], batch["wav_lengths"]).argmax(1)
                counts[0] += (guesses == batch["digit"]).sum()
                counts[1] += len(guesses)
        torch.distributed.all_reduce(counts)
        right, tested = counts.tolist()

        wdsray.train.report({"accuracy": right / tested, "tested": tested}, loader, model=model)
        if ray.train.get_context().get_world_rank() == 0:
            print(f"epoch {epoch + 1:2}  accuracy {right / tested:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()

    clips = wdsray.read(f"{args.folder}/*.tar").join(f"{args.folder}/clips.csv", on="key")
    clips = clips.decode().select("wav", "digit")
    # The shards are sorted by digit, and each speaker is scattered over all of them.
    train = clips.where("take", lambda take: take >= 5).shuffle()
    test = clips.where("take", lambda take: take < 5)
    launch.connect()
    datasets = {
        "train": train.batch_by("speaker", size=30, collate=wdsray.pad).to_ray(rows="samples"),
        "test": test.batch_by("speaker", collate=wdsray.pad).to_ray(rows="samples"),
    }
    metrics = launch.fit(train_loop, args.epochs, datasets=datasets)
    print(f"Accuracy on held-out recordings: {metrics['accuracy']:.1%} of {metrics['tested']:,}")


if __name__ == "__main__":
    main()
