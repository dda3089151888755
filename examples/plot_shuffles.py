"""Plot each batch's mean value against its step, for three shuffles of sorted shards.

Reading a few shards at a time makes the mean, and so the loss, jump whenever the set changes. Drift
is the variance of the batch means over that of a perfect shuffle. This needs the `plot` extra.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import toy_data
from matplotlib.figure import Figure

import wdsray

BATCH, AT_A_TIME = 64, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default=Path(tempfile.gettempdir(), "shuffles.png"))
parser.add_argument("--shards", type=int, default=96)
parser.add_argument("--each", type=int, default=512, help="samples in a shard")
args = parser.parse_args()

samples = wdsray.read(toy_data.sorted_numbers(args.shards, args.each))
window = AT_A_TIME * args.each

# The usual way: shuffle the shards, then mix the samples of a few of them at a time.
rng = np.random.default_rng(0)
stored = samples.metadata("cls")["cls"].to_numpy()
stream = rng.permutation(stored.reshape(args.shards, args.each)).ravel()
sets = np.split(stream, range(window, len(stream), window))
orders = {f"{AT_A_TIME} shards at a time": np.concatenate([rng.permutation(s) for s in sets])}

# plan() gives the order of delivery without reading a sample. The window holds as many as above.
ours = {f"window({window}).shuffle()": samples.window(window), "shuffle()": samples}
for name, source in ours.items():
    orders[name] = source.shuffle().batch(BATCH).plan(columns="cls")["cls"].to_numpy()

figure = Figure(figsize=(12, 3.6), layout="constrained")
for axes, (name, values) in zip(figure.subplots(1, 3, sharey=True), orders.items(), strict=True):
    means = values[: len(values) // BATCH * BATCH].reshape(-1, BATCH).mean(axis=1)
    title = f"{name}: drift {means.var() / (stored.var() / BATCH):.1f}"
    axes.plot(means, ".", markersize=3)
    axes.set(title=title, xlabel="step", ylabel="mean value in the batch")
    axes.label_outer()
    print(title)
figure.savefig(args.out, dpi=110)
print(f"Wrote {args.out}")
