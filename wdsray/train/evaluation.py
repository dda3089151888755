"""One epoch of a loader for Hugging Face's evaluation loop, in which each sample counts once.

All processes take the same number of steps, as sharded models need. What a padding step gives is
left out, and batches may differ in size.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import gather_object, recursively_apply, send_to_device
from transformers.trainer_pt_utils import nested_concat

from wdsray.loader.loader import Loader
from wdsray.reader.packing import IGNORED


class Evaluation(DataLoaderStateMixin):
    """The base class tells the loop which step is the last, for `batch_eval_metrics`."""

    def __init__(self, loader: Loader, inputs: Callable[[Any], Any]) -> None:
        if loader._rank_spec.world_size > 1 and loader._rank_spec.tail != "pad":
            raise ValueError(
                f"tail={loader._rank_spec.tail!r}: evaluate with the default, 'pad'. The Trainer "
                "leaves the padding out"
            )
        loader.set_epoch(0)
        self.loader, self._inputs, self._length = loader, inputs, len(loader)
        self.gradient_state = GradientState()
        self._counts = False  # Whether this step is no padding.
        self._samples = self._size = self._targets = 0
        self._loss = 0.0  # The sum over the targets.

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self.begin()
        try:
            for step, batch in enumerate(self.loader, 1):
                assert self.loader.info is not None
                self._counts, self._size = not self.loader.info.padding, len(self.loader.info.keys)
                self._samples += self._size * self._counts
                self.end_of_dataloader = step == self._length
                yield self._inputs(batch)
        finally:
            self.end()

    def add_loss(self, mean: torch.Tensor, inputs: Mapping[str, Any], shifted: bool) -> None:
        """Note this step's loss: a mean over its labelled tokens, or else over its samples."""
        labels, targets = inputs.get("labels"), self._size
        if isinstance(labels, torch.Tensor) and not labels.is_floating_point():
            targets = int(((labels[..., 1:] if shifted else labels) != IGNORED).sum())
        if self._counts and targets:
            self._loss, self._targets = self._loss + float(mean) * targets, self._targets + targets

    def gather(self, tensors: Any) -> Any:
        """This step's tensors from all processes, in the plan's order."""
        parts = self._of_each_rank(send_to_device(tensors, "cpu") if self._counts else None)
        if counted := [part for part in parts if part is not None]:
            return reduce(nested_concat, counted)
        return recursively_apply(lambda tensor: tensor[:0].cpu(), tensors)

    def totals(self) -> tuple[int, float | None]:
        """The number of samples of all processes, and their mean loss if they have one."""
        parts = self._of_each_rank((self._samples, self._targets, self._loss))
        samples, targets, loss = map(sum, zip(*parts, strict=True))
        return samples, loss / targets if targets else None

    def _of_each_rank(self, value: Any) -> list[Any]:
        """Processes that share their batches, as under tensor parallelism, count as one."""
        values = dict(gather_object([(self.loader._rank_spec.rank, value)]))
        return [values[rank] for rank in sorted(values)]
