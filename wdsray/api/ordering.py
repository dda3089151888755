"""The methods of `Samples` that reorder it."""

from __future__ import annotations

from typing import Any, Self

from wdsray.api.chain import MISSING, Chain, Columns
from wdsray.common import checks
from wdsray.plan.groups import Missing
from wdsray.plan.resample import ResampleStep
from wdsray.plan.shuffle import ShuffleStep
from wdsray.plan.window import WindowStep


class OrderMethods(Chain):
    def shuffle(self, *buffer: Any, seed: int = 0) -> Self:
        """Permute all samples uniformly, or those of each `window`, anew on each pass.

        Example:
            >>> shuffled = samples.shuffle(seed=42)

        Args:
            buffer: Refused with advice: there is no buffer to size.
            seed: Decides the order of every pass.

        Returns:
            New `Samples`.
        """
        if buffer:
            raise TypeError(
                f"shuffle({buffer[0]!r}): there is no buffer to size. shuffle() permutes all "
                f"samples; to bound memory and keep reads long, use window({buffer[0]!r}).shuffle()"
            )
        return self._then(ShuffleStep(checks.whole("seed", seed, 0)))

    def window(self, samples: int, *, run: int | None = None) -> Self:
        """Let later steps see a bounded number of samples at a time, from all over the shards.

        A window is made of runs of neighbours, each fetched in one request. A later `shuffle`
        draws the runs and permutes each window.

        Example:
            >>> shuffled = samples.window(8192).shuffle()

        Args:
            samples: The size of a window.
            run: The samples in a run. By default 32, or less in a window under 256.

        Returns:
            New `Samples`.
        """
        samples, run = checks.whole("samples", samples), checks.whole_or_none("run", run)
        return self._then(WindowStep(samples, run))

    def resample(
        self,
        *,
        seed: int = 0,
        weights: str | None = None,
        balance: Columns | None = None,
        missing: Missing = "error",
    ) -> Self:
        """Draw samples with replacement, without end.

        Example:
            >>> balanced = samples.resample(balance="cls").with_epoch(10_000)
            >>> by_size = samples.resample(weights="png.nbytes")

        Args:
            seed: Decides the draws.
            weights: A column of numbers, in proportion to which samples are drawn. A sample with a
                negative, infinite or missing one follows `on_error`.
            balance: Columns whose values are each to be equally likely. `weights` then apply among
                the samples of each value.
            missing: For samples without such a value: "error", "drop" them, or "keep" them as one
                more value.

        Returns:
            New, endless `Samples`.
        """
        columns = () if balance is None else checks.names("balance", balance)
        checks.one_of("missing", missing, MISSING)
        if weights is not None and not (isinstance(weights, str) and weights):
            raise TypeError(
                f"weights={weights!r:.80}: give the name of a column. join() or with_column() "
                "makes one from your own numbers"
            )
        seed = checks.whole("seed", seed, 0)
        return self._then(ResampleStep(seed, columns, missing if columns else None, weights))
