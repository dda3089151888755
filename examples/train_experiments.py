"""Train a small classifier on your own shards, with one experiment per batch, on Ray Train.

The network standardises each channel over the batch. When a batch is one experiment, that removes
the experiment's gain and background. Compare with --mixed, where it cannot.

    python examples/train_experiments.py
    python examples/train_experiments.py --shards my/shards --table wells.csv --on key \\
        --group plate --label compound
"""

import argparse
import sys
import warnings

import launch
import numpy as np
import toy_data
from torch import nn
from train_screen import network, train_loop

import wdsray


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    readers = wdsray.Readers(label_selector=dict(args.reader_label))
    samples = wdsray.read(args.shards or toy_data.screen(), readers=readers)
    if args.table:
        samples = samples.join(args.table, on=args.on)

    # Columns come from the index, so none of this decodes an image.
    labels = samples.metadata(args.label)[args.label]
    classes = {label: n for n, label in enumerate(sorted(set(labels.dropna()), key=str))}
    if unlabelled := labels.isna().sum():
        print(f"Leaving out {unlabelled:,} samples that have no {args.label}")
    crop = wdsray.image.CenterCrop(args.size, depth="keep" if args.deep else 8)
    pairs = samples.where(args.label, list(classes)).to_tuple(args.image, args.label)
    pairs = pairs.decode(image=crop).map(
        lambda pair: {
            "image": np.atleast_3d(pair[0]).transpose(2, 0, 1).astype(np.float32),
            "label": classes[pair[1]],
        }
    )

    # Hold out whole experiments, unless there are too few of them.
    warnings.filterwarnings("ignore", "split: part")
    for by in (args.group, None):
        train, test = pairs.split({"train": 0.75, "test": 0.25}, by=by).values()
        if len(train) >= len(test) > 0:
            break
    if not len(train) or not len(test):
        sys.exit(f"{len(pairs)} labelled samples are too few to hold some out")
    print(f"{len(classes)} classes; {len(train):,} samples to train on, {len(test):,} to test")

    def batches(part: wdsray.Samples) -> wdsray.Batches:
        if args.group and not args.mixed:
            return part.shuffle().batch_by(args.group, size=args.batch_size)
        return part.shuffle().batch(args.batch_size)

    channels = len(pairs[0]["image"])
    # Without running statistics, this uses the batch's own in testing too.
    standardise = nn.BatchNorm2d(channels, eps=1e-12, affine=False, track_running_stats=False)
    model = nn.Sequential(standardise, network(channels, len(classes)))
    where = {"workers": args.workers, "gpu": args.gpu, "storage": args.storage, "restarts": 1}
    launch.connect()
    datasets = {"train": batches(train).to_ray(), "test": batches(test).to_ray()}
    metrics = launch.fit(train_loop, model, args.epochs, datasets=datasets, **where)
    held_out = f"held-out {'experiments' if by else 'samples'}"
    print(f"Accuracy on {held_out}: {metrics['accuracy']:.1%} of {metrics['tested']:,} samples")


def parse(argv: list[str] | None) -> argparse.Namespace:
    def node_label(text: str) -> tuple[str, str]:
        key, value = text.split("=", 1)
        return key, value

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--shards", help="a folder, glob or pattern of tar shards; by default, a made-up screen")
    add("--table", help="a CSV, TSV or Parquet file with a row for each sample")
    add("--on", default="key", help="the table's column of sample keys (%(default)s)")
    add("--group", default="json.experiment", help="the experiment's column, or none (%(default)s)")
    add("--label", default="cls", help="a field, JSON path or table column (%(default)s)")
    add("--image", default="png;jpg;jpeg;tif;tiff;webp;gif;bmp;avif", help="the image's field")
    add("--deep", action="store_true", help="keep 16 bits and all channels, in place of 8-bit RGB")
    add("--size", type=int, default=32, help="the side that images are scaled to (%(default)s)")
    add("--batch-size", type=int, default=64, help="larger groups are cut up (%(default)s)")
    add("--mixed", action="store_true", help="mix the experiments in each batch, to compare")
    add("--epochs", type=int, default=8)
    add("--workers", type=int, default=2)
    add("--gpu", action="store_true", help="give each worker a GPU")
    add("--storage", help="a folder or URL for checkpoints, which all nodes can reach")
    add(
        "--reader-label",
        type=node_label,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="read and decode only on nodes with this label",
    )
    args = parser.parse_args(argv)
    if min(args.epochs, args.workers, args.batch_size, args.size - 1) < 1:
        parser.error("--epochs, --workers and --batch-size must be at least 1, and --size 2")
    args.group = None if args.group.lower() == "none" else args.group
    return args


if __name__ == "__main__":
    try:
        main()
    except wdsray.WdsrayError as error:
        sys.exit(str(error))
