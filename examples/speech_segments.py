"""Speech from long recordings: a manifest names the segments, and only their bytes are fetched.

The made-up recordings are stereo at two rates, and each segment is a hum of one of four pitches.
"""

import argparse
import json

import numpy as np
import torch
from torch import nn
from toy_data import CACHE

import wdsray

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--local", action="store_true", help="read in this process, without Ray")
args = parser.parse_args()

folder, RATE = CACHE / "recordings", 8000
manifest = folder / "manifest.jsonl"
if not manifest.exists():
    rng, recordings, rows = np.random.default_rng(0), [], []
    for number in range(4):
        key, rate = f"talk{number}", (16000, 22050)[number % 2]
        sound = rng.normal(0, 0.05, (60 * rate, 2)).astype(np.float32)
        for start in np.arange(0, 60, 1.5).tolist():
            word, duration = int(rng.integers(4)), round(rng.uniform(0.3, 1.4), 2)
            hum = 0.3 * np.sin(2 * np.pi * 300 * (1 + word) * np.arange(duration * rate) / rate)
            sound[round(start * rate) :][: len(hum)] += hum[:, None]
            rows.append({"audio": key, "start": start, "duration": duration, "word": word})
        recordings.append({"__key__": key, "flac": sound, "flac.rate": rate})
    wdsray.write(recordings, folder / "shards")
    manifest.write_text("".join(json.dumps(row) + "\n" for row in rows))

batches = (
    wdsray.read(folder / "shards")
    .join(manifest, on="audio", duplicates="expand")  # A sample for each row.
    .shuffle(seed=0)
    .decode(audio=wdsray.Audio(rate=RATE, mono=True, start="start", duration="duration"))
    .to_tuple("flac", "word")
    .batch_by_length("duration", 12, collate=wdsray.pad)  # At most 12 s with the padding.
)

torch.manual_seed(0)
torch.set_num_threads(1)  # Leave the other cores to the readers.
model = nn.Linear(65, 4)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

with batches.loader(local=args.local) as loader:
    for epoch in range(args.epochs):
        right = seen = 0
        for audio, words, lengths in loader:
            spectra = torch.stft(audio, 128, window=torch.hann_window(128), return_complex=True)
            scores = model(spectra.abs().sum(-1) * 32 / lengths[:, None])
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, words).backward()
            optimizer.step()
            right, seen = right + (scores.argmax(1) == words).sum().item(), seen + len(words)
        print(f"epoch {epoch + 1}  {seen} segments  accuracy {right / seen:.0%}")
