"""Run your own batch sampler, unchanged, and deal its batches to several ranks."""

import random
from collections.abc import Iterator

import pandas as pd
import toy_data

import wdsray


class Pairs:
    """For contrastive learning: two wells of one treatment, from different experiments.

    It knows nothing of ranks, seeds or epochs, and has no length.
    """

    def __init__(self, wells: pd.DataFrame) -> None:
        self.wells = wells

    def __iter__(self) -> Iterator[list[int]]:
        for _ in range(6):
            treated = self.wells[self.wells["cls"] == random.randrange(4)]
            experiments = treated.groupby("json.experiment").groups
            yield [random.choice(experiments[name]) for name in random.sample(list(experiments), 2)]


# The sampler is made from a frame of these columns, and its indexes are that frame's rows.
batches = wdsray.read(toy_data.screen()).decode().batch_with(Pairs, ["cls", "json.experiment"])

# Each rank would be a process of its own. All make the same plan, and take turns at its batches.
for rank in range(2):
    with batches.loader(rank, world_size=2, format="numpy") as loader:
        for epoch in range(2):
            pairs = ["+".join(well["experiment"] for well in batch["json"]) for batch in loader]
            print(f"rank {rank}, epoch {epoch}:", *pairs)
