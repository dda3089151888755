"""Five-channel 16-bit microscope sites, with one experiment in each batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks import data, sides

_FIELDS = [f"w{w}.png" for w in range(1, data.SITE_SHAPE[-1] + 1)]


def _checked(batches: Iterable[Any]) -> Iterator[Any]:
    for pixels, labels in batches:
        sites, experiments = pixels.numpy(), set((labels // data.PER_EXPERIMENT).tolist())
        # Channels may come first or last, whichever is cheaper for the side.
        whole = sorted(sites.shape) == sorted((len(labels), *data.SITE_SHAPE))
        if not whole or sites.dtype != np.uint16 or len(experiments) != 1:
            raise AssertionError(f"{sites.dtype} {sites.shape} from experiments {experiments}")
        yield labels


def wdsray_sites() -> sides.Epoch:
    samples = sides.shuffled(data.sites(), key="last_dot", channels=r"\.w(\d)")
    loader = samples.decode().to_tuple("png", "cls").batch_by("json.experiment").loader()
    return lambda: _checked(loader)


def webdataset_sites() -> sides.Epoch:
    """It cannot group samples, so each batch is the whole of one shard."""
    import imagecodecs

    def site(sample: dict[str, Any]) -> tuple[np.ndarray, int]:
        channels = [imagecodecs.png_decode(sample[field]) for field in _FIELDS]
        return np.stack(channels), int(sample["cls"])

    samples = sides.webdataset_samples(data.sites()).map(site)
    loader = sides.in_workers(samples.batched(data.PER_EXPERIMENT))
    return lambda: _checked(loader)
