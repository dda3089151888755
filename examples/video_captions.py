"""Video with captions: a table gives each film's scenes, and each scene gives a clip of frames.

In the made-up films a square moves, and the caption says where to. No single frame shows that.
"""

import argparse
import io

import av
import numpy as np
import torch
from torch import nn
from toy_data import CACHE

import wdsray

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--local", action="store_true", help="read in this process, without Ray")
args = parser.parse_args()

MOVES = {"it rises": (-1, 0), "it sinks": (1, 0), "it goes left": (0, -1), "it goes right": (0, 1)}
CAPTIONS, FPS = list(MOVES), 12


def film(captions: list[str]) -> bytes:
    """A second for each caption."""
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", FPS, {"g": "24"}, width=64, height=64)
        for caption in captions:
            for step in range(FPS):
                pixels = np.zeros((64, 64, 3), np.uint8)
                top, left = 24 + 3 * (step - FPS // 2) * np.array(MOVES[caption])
                pixels[top : top + 16, left : left + 16] = 255
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


folder = CACHE / "films"
table = folder / "captions.csv"
if not table.exists():
    scenes = {f"film{n}": np.random.default_rng(n).choice(CAPTIONS, 12).tolist() for n in range(8)}
    wdsray.write([{"__key__": key, "mp4": film(s)} for key, s in scenes.items()], folder / "shards")
    rows = [f"{key},{at},1,{text}\n" for key in scenes for at, text in enumerate(scenes[key])]
    table.write_text("".join(["film,start,duration,caption\n", *rows]))

crop = wdsray.image.RandomResizedCrop(8, scale=(0.8, 1))  # The same for all frames of a clip.
clips = wdsray.Video(
    frames=4, stride=3, random=True, image=crop, start="start", duration="duration"
)
batches = (
    wdsray.read(folder / "shards")
    .join(table, on="film", duplicates="expand")  # A sample for each caption.
    .shuffle(seed=0)
    .decode(video=clips)
    .to_tuple("mp4", "caption")
    .batch(16)
)

torch.manual_seed(0)
torch.set_num_threads(1)  # Leave the other cores to the readers.
model = nn.Sequential(nn.Flatten(), nn.Linear(4 * 3 * 8 * 8, len(CAPTIONS)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

with batches.loader(local=args.local, image_format=wdsray.image.Normalize()) as loader:
    for epoch in range(args.epochs):
        right = seen = 0
        for frames, captions in loader:  # Frames are float (batch, time, channel, height, width).
            scores, wanted = model(frames), torch.tensor(list(map(CAPTIONS.index, captions)))
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, wanted).backward()
            optimizer.step()
            right, seen = right + (scores.argmax(1) == wanted).sum().item(), seen + len(wanted)
        print(f"epoch {epoch + 1}  {seen} clips  accuracy {right / seen:.0%}")
