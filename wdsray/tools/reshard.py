"""Writes shards anew."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsray.api.samples import Samples


def reshard(
    samples: Samples,
    out: str,
    *,
    max_samples: int | None = None,
    max_bytes: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    group_by: Sequence[str] = (),
    resize: int | None = None,
    quality: int = 90,
    keep: Sequence[str] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write samples again: in shards of another size, in another order, or with smaller images.

    The shards are written as `wdsray.write` does it. Dots in a key's last part become "_".

    Example:
        >>> reshard(wdsray.read("raw/"), "by-plate/", group_by=["json.plate"], resize=256)

    Args:
        samples: What to write.
        out: A folder, or a pattern such as out/part-%06d.tar.
        max_samples: The most samples in a shard.
        max_bytes: The largest size of a shard. With neither bound, 256 MiB.
        shuffle: Shuffle all samples; or, if they are grouped, the groups and the samples in each.
        seed: The shuffle's seed.
        group_by: Columns whose groups become contiguous. Samples without a value form one more.
        resize: Shrink each image whose shorter side has more pixels than this. Masks and arrays of
            its size shrink with it.
        quality: The quality of shrunk images in a lossy format, from 1 to 100.
        keep: Fields that resizing leaves as they are, such as boxes in the old pixels.
        overwrite: Start afresh, and delete every shard that fits the pattern.

    Returns:
        What `wdsray reshard --json` prints: the `shards`, the number of `samples`, and what
        `on_error` skipped.
    """
    from wdsray.api import writing
    from wdsray.common import checks
    from wdsray.tools.shrink import shrink_images

    if checks.whole("quality", quality) > 100:
        raise ValueError(f"quality={quality!r}: give a number from 1 to 100")
    if resize is not None:
        side = checks.whole("resize", resize)
        limits = samples._pipeline.branches()[0].leaf.shards.limits
        kept = (keep,) if isinstance(keep, str) else tuple(keep)
        shrink = partial(shrink_images, side=side, quality=quality, limits=limits, keep=kept)
        samples = samples.map(shrink)
    if shuffle:
        samples = samples.shuffle(seed=seed)
    ordered = samples.batch_by(group_by, missing="keep") if group_by else samples
    source = partial(writing.input_of, ordered._pipeline, undot=True)
    return writing.run(source, out, max_samples, max_bytes, overwrite)
