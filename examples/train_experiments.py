"""Cancel a batch effect by training with one experiment per batch, on Ray Train.

The network standardises each channel over the batch. When a batch is one experiment, that removes
the experiment's gain and background. Compare with --mixed, where it cannot.

    python examples/train_experiments.py
    python examples/train_experiments.py --shards my/shards --table wells.csv --on key \\
        --group plate --label compound
"""

import argparse
import sys
import warnings
from functools import partial
from typing import Any

import launch
import numpy as np
import ray.train.torch
import torch
import toy_data
from PIL import Image
from torch import nn

import wdsray


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    launch.connect()
    readers = wdsray.Readers(label_selector=dict(args.reader_label))
    wells = wdsray.read(args.shards or toy_data.screen(), readers=readers)
    if args.table:
        wells = wells.join(args.table, on=args.on)

    # Columns come from the index, so none of this decodes an image.
    labels = wells.metadata(args.label)[args.label]
    classes = {label: n for n, label in enumerate(sorted(set(labels.dropna()), key=str))}
    if unlabelled := labels.isna().sum():
        print(f"Leaving out {unlabelled:,} samples that have no {args.label}")
        wells = wells.where(args.label, list(classes))

    # Hold out whole experiments, unless there are too few of them.
    warnings.filterwarnings("ignore", "split: part")
    for by in (args.group, None):
        train, test = wells.split({"train": 0.75, "test": 0.25}, by=by).values()
        if len(train) >= len(test) > 0:
            break
    if not len(train) or not len(test):
        sys.exit(f"{len(wells)} labelled samples are too few to hold some out")
    held_out = f"held-out {'experiments' if by else 'samples'}"
    print(f"{len(classes)} classes; {len(train):,} samples to train on, {len(test):,} to test")

    first = train.shuffle().take(16).decode().to_tuple(args.image)
    channels = max(len(planes(image)) for (image,) in first)
    field, is_json, path = args.label.partition("json.")
    prepare = partial(to_example, channels=channels, size=args.size, path=path, classes=classes)

    def batches(samples: wdsray.Samples) -> wdsray.Batches:
        pairs = samples.shuffle().to_tuple(args.image, field + is_json[:-1]).decode().map(prepare)
        if args.group and not args.mixed:
            return pairs.batch_by(args.group, size=args.batch_size)
        return pairs.batch(args.batch_size)

    model = network(channels, len(classes))
    where = {"workers": args.workers, "gpu": args.gpu, "storage": args.storage, "restarts": 1}
    metrics = launch.fit(train_loop, model, batches(train), batches(test), args.epochs, **where)
    print(f"Accuracy on {held_out}: {metrics['accuracy']:.1%} of {metrics['tested']:,} samples")


def network(channels: int, classes: int) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        # Without running statistics, this uses the batch's own in testing too.
        nn.BatchNorm2d(channels, eps=1e-12, affine=False, track_running_stats=False),
        *(nn.Conv2d(channels, 16, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, classes)),
    )


def train_loop(model: nn.Module, train: wdsray.Batches, test: wdsray.Batches, epochs: int) -> None:
    """Runs on each worker."""
    loader = wdsray.train.get_loader(train)  # All ranks take the same number of steps.
    test_loader = wdsray.train.get_loader(test, tail="uneven")  # Each sample comes exactly once.
    parallel = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    wdsray.train.restore(loader, model=model, optimizer=optimizer)  # After a failure.

    for epoch in range(loader.epoch, epochs):
        losses = []
        for images, labels in loader:
            loss = nn.functional.cross_entropy(parallel(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

        # Ranks take different numbers of steps here, so they use the bare model and meet only once.
        counts = torch.zeros(2, dtype=torch.int64, device=ray.train.torch.get_device())
        with torch.no_grad():
            for images, labels in test_loader:
                counts[0] += (model(images).argmax(1) == labels).sum()
                counts[1] += len(labels)
        torch.distributed.all_reduce(counts)
        right, tested = counts.tolist()

        metrics = {"accuracy": right / tested, "tested": tested}
        wdsray.train.report(metrics, loader, model=model, optimizer=optimizer)
        if ray.train.get_context().get_world_rank() == 0:
            print(f"epoch {epoch + 1:2}  loss {np.mean(losses):.3f}  accuracy {right / tested:.1%}")


def planes(image: np.ndarray) -> np.ndarray:
    """Any image as float32 (channels, height, width). Its two longest axes are the picture."""
    picture = sorted(np.argsort(image.shape, kind="stable")[-2:])
    image = np.moveaxis(image, picture, (-2, -1))
    full_scale = np.iinfo(image.dtype).max if image.dtype.kind in "iu" else 1
    return image.reshape(-1, *image.shape[-2:]).astype(np.float32) / full_scale


def to_example(
    pair: tuple[np.ndarray, Any], channels: int, size: int, path: str, classes: dict[Any, int]
) -> tuple[np.ndarray, int]:
    """Runs in the read tasks: an image of one shape, and the number of its class."""
    image, label = pair
    while path:  # A path into JSON, whose keys may hold dots.
        name, _, path = (path, "", "") if path in label else path.partition(".")
        label = label[name]
    resized = [np.asarray(Image.fromarray(plane).resize((size, size))) for plane in planes(image)]
    return np.stack([resized[n % len(resized)] for n in range(channels)]), classes[label]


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
    add("--image", default="png;jpg;jpeg;tif;tiff;webp", help="the image's field (%(default)s)")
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
