"""Each side of a comparison: a function that returns how to make one epoch's labels.

Every side hands the consumer torch tensors, and may use both cores. It imports its own libraries,
wdsray included, because that time and memory count.
"""

from __future__ import annotations

import io
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from benchmarks import data

if TYPE_CHECKING:
    import wdsray

Epoch = Callable[[], Iterable[Any]]
SIZE, IMAGE_BATCH, TEXT_BATCH, BUFFER = 224, 64, 256, 1000


def labels_of(batches: Iterable[Any], shape: tuple[int, ...] = (SIZE, SIZE, 3)) -> Iterator[Any]:
    """The labels of (pixels, labels) batches, which must hold pixels of `shape` for each."""
    for pixels, labels in batches:
        if pixels.shape != (len(labels), *shape):
            raise AssertionError(f"{len(labels)} labels came with pixels of {pixels.shape}")
        yield labels


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of the usual random resized crop."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


def crop(jpeg: bytes, draft: bool = False) -> np.ndarray:
    """That crop and a flip, with Pillow. With `draft` the decoder scales down what it can."""
    image = Image.open(io.BytesIO(jpeg))
    width, height = image.size
    box = left, top, right, bottom = random_box(width, height)
    if draft:
        spare = max(min(right - left, bottom - top) // SIZE, 1)
        image.draft("RGB", (width // spare, height // spare))
        box = tuple(edge * image.width / width for edge in box)
    image = image if image.mode == "RGB" else image.convert("RGB")
    image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, box)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.asarray(image)


def image_sample(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
    return crop(sample["jpg"]), int(sample["cls"])


def text_sample(sample: dict[str, Any]) -> tuple[str, int]:
    return sample["txt"].decode(), int(sample["cls"])


def fused(samples: wdsray.Samples, draft: bool = False) -> wdsray.Samples:
    import wdsray

    transform = wdsray.image.RandomResizedCrop(SIZE, flip=True, draft=draft)
    return samples.decode(image=transform).to_tuple("jpg", "cls")


def shuffled(folder: Path, **options: Any) -> wdsray.Samples:
    import wdsray

    return wdsray.read(folder, **options).shuffle()


def jpegs(workload: str) -> tuple[Path, int]:
    """The shards and the batch size of "images" or "photographs"."""
    return getattr(data, workload)(), {"images": IMAGE_BATCH, "photographs": 16}[workload]


def _crops(loader: Iterable[Any]) -> Epoch:
    return lambda: labels_of(loader)


def _texts(loader: Iterable[Any]) -> Epoch:
    return lambda: (labels for _, labels in loader)


def wdsray_fused(workload: str = "images", draft: bool = False) -> Epoch:
    folder, batch = jpegs(workload)
    return _crops(fused(shuffled(folder), draft).batch(batch).loader())


def wdsray_pillow() -> Epoch:
    return _crops(shuffled(data.images()).map(image_sample).batch(IMAGE_BATCH).loader())


def wdsray_text() -> Epoch:
    return _texts(shuffled(data.texts()).decode().to_tuple("txt", "cls").batch(TEXT_BATCH).loader())


def wdsray_dataset(pillow: bool) -> Epoch:
    """The Ray Dataset route, as the one worker of a trainer has it."""
    import ray.data

    import wdsray
    from wdsray.loader.launcher import Ranks
    from wdsray.loader.tensors import Converter
    from wdsray.ray_data.trips import loader_of

    ray.data.DataContext.get_current().enable_progress_bars = False
    samples = shuffled(data.images()).select("jpg", "cls")
    if pillow:
        rows = samples.batch(IMAGE_BATCH).to_ray(rows="samples")
        rows = rows.map_batches(lambda b: {"__batch__": b["__batch__"], **_crop_rows(b)})
    else:
        samples = samples.decode(image=wdsray.image.RandomResizedCrop(SIZE, flip=True))
        rows = samples.batch(IMAGE_BATCH).to_ray(rows="samples")
    [shards] = wdsray.train.DataConfig().configure({"train": rows}, 1, None, None)
    loader = loader_of(shards["train"], Ranks(0, 1, "pad"), Converter("torch", None, None))
    return lambda: labels_of((batch["jpg"], batch["cls"]) for batch in loader)


def wdsray_groups() -> Epoch:
    return _crops(fused(shuffled(data.images())).batch_by("json.experiment").loader())


def webdataset_samples(folder: Path) -> Any:
    import webdataset

    return webdataset.WebDataset(data.shards(folder), shardshuffle=100)


def in_workers(batches: Any) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(batches, None, num_workers=2, persistent_workers=True)


def _webdataset(folder: Path, batch: int, work: Callable[[Any], Any]) -> Iterable[Any]:
    return in_workers(webdataset_samples(folder).shuffle(BUFFER).map(work).batched(batch))


def webdataset_pillow(workload: str = "images", draft: bool = False) -> Epoch:
    return _crops(_webdataset(*jpegs(workload), lambda s: (crop(s["jpg"], draft), int(s["cls"]))))


def webdataset_fused(workload: str = "images") -> Epoch:
    from wdsray.image import RandomResizedCrop

    transform = RandomResizedCrop(SIZE, flip=True)
    return _crops(_webdataset(*jpegs(workload), lambda s: (transform(s["jpg"]), int(s["cls"]))))


def webdataset_text() -> Epoch:
    return _texts(_webdataset(data.texts(), TEXT_BATCH, text_sample))


def _read_webdataset(shards: list[str], **options: Any) -> Any:
    import ray.data

    ray.init(include_dashboard=False, ignore_reinit_error=True)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray.data.read_webdataset(shards, shuffle="files", **options)


def _crop_rows(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    labels = np.array([int(label) for label in rows["cls"]])
    return {"jpg": np.stack([crop(jpeg) for jpeg in rows["jpg"]]), "cls": labels}


def ray_images() -> Epoch:
    rows = _read_webdataset(data.shards(data.images()), decoder=None, suffixes=["jpg", "cls"])
    rows = rows.map_batches(_crop_rows, batch_size=IMAGE_BATCH)
    options = {"batch_size": IMAGE_BATCH, "local_shuffle_buffer_size": BUFFER}
    return lambda: labels_of((b["jpg"], b["cls"]) for b in rows.iter_torch_batches(**options))


def _with_experiment(sample: dict[str, Any]) -> dict[str, Any]:
    experiment = json.loads(sample["json"])["experiment"]
    return {"jpg": sample["jpg"], "cls": sample["cls"], "experiment": experiment}


def ray_groups() -> Epoch:
    """Groups the JPEGs and then decodes them, which moves fewer bytes than the other way round."""
    rows = _read_webdataset(data.shards(data.images()), decoder=_with_experiment)
    groups = rows.groupby("experiment", num_partitions=8).map_groups(
        _crop_rows, batch_format="numpy"
    )
    return lambda: labels_of(
        (batch["jpg"], batch["cls"]) for batch in groups.iter_torch_batches(batch_size=IMAGE_BATCH)
    )
