"""What an epoch will be on some number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from wdsray.tools.plan_page import page

if TYPE_CHECKING:
    from wdsray.api.batches import Batches


def plan(
    batches: Batches,
    *,
    ranks: int = 1,
    tail: Literal["pad", "drop", "uneven"] = "pad",
    epoch: int = 0,
    group: Sequence[str] = (),
    length: str | None = None,
    drift: str | None = None,
    report: str | None = None,
) -> dict[str, Any]:
    """Show what an epoch will be on some number of ranks, without decoding anything.

    Samples that will fail to decode are therefore counted too.

    Example:
        >>> plan(wdsray.read("shards/").shuffle().batch(64), ranks=8)["padded_steps"]

    Args:
        batches: The pipeline.
        ranks: How many ranks train.
        tail: What to do when the ranks do not divide the batches.
        epoch: Which epoch to show.
        group: Columns whose purity to measure. By default, those that the batches are grouped by.
        length: A column whose padding to measure. By default, the length that they are batched by.
        drift: A column whose drift to measure. By default, the position in storage.
        report: A path for an HTML page with plots.

    Returns:
        What `wdsray plan --json` prints: the figures; under "groups" each batch's group after
        `batch_by` or `batch_by_shape`, as text where JSON has no such value; and under "series"
        the values of up to 400 batches, for plots.
    """
    from wdsray.tools.epoch_stats import measure

    result = measure(batches, ranks, tail, epoch, group, length, drift)
    if report:
        path = Path(report)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page(result), encoding="utf-8")
    return result | {"report": report}
