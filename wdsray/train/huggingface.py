"""Hugging Face's Trainer, fed by a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from wdsray.api.batches import Batches
from wdsray.common.field_names import PLACE
from wdsray.errors import WdsrayError, require
from wdsray.loader.loader import Loader

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "huggingface", "wdsray.train.huggingface")

from wdsray.train import packed_rows
from wdsray.train.evaluation import Evaluation

# Outputs that only some batches have, or that cannot be laid end to end.
_NOT_PREDICTIONS = ("cache", "image_outputs", "video_outputs", "audio_outputs")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that trains on `Batches`, and resumes with exactly the next one.

    Each checkpoint holds the loader's state, so resuming reads no earlier batch. The batches are
    whole already: `data_collator` and `per_device_train_batch_size` do not apply to them.
    In packed rows, each document is computed as if it were alone.

    Example:
        >>> trainer = Trainer(model, arguments, train_dataset=batches)
        >>> trainer.train(resume_from_checkpoint=True)

    Args:
        args: As for `transformers.Trainer`.
        adapt: Go on from a checkpoint though the pipeline has changed, as in
            `Loader.load_state_dict`.
        kwargs: As for `transformers.Trainer`. `train_dataset` is `Batches`, or this process's
            `Loader` if you want to choose its rank or its options. `eval_dataset` may be either
            too.
    """

    gather_function: Callable[[Any], Any]

    def __init__(self, *args: Any, adapt: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.train_dataset, Batches | Loader | None):
            found = type(self.train_dataset).__name__
            raise TypeError(f"train_dataset: give Batches or a Loader, not {found}")
        self._adapt = adapt
        self._probed: Any = None  # The model that is known to keep packed documents apart.
        self._evaluation: Evaluation | None = None
        self.add_callback(LoaderState())

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset")
        return _Steps(self._loader(self.train_dataset), self._inputs, self._adapt)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """There is nothing to skip, since the loader is where the checkpoint left it."""
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data: Any = self.eval_dataset
        if eval_dataset is not None:
            data = data[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        if isinstance(data, Batches | Loader):
            return self.get_test_dataloader(data)
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Batches | Loader):
            return Evaluation(self._loader(test_dataset), self._inputs)
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loop = partial(super().evaluation_loop, dataloader, description, prediction_loss_only)
        if not isinstance(dataloader, Evaluation):
            return loop(ignore_keys, metric_key_prefix)
        if ignore_keys is None:
            config = getattr(self.model, "config", None)
            ignore_keys = [*getattr(config, "keys_to_ignore_at_inference", ()), *_NOT_PREDICTIONS]
        if "loss" in self.args.include_for_metrics:
            raise ValueError("include_for_metrics: Batches give no loss for each sample")
        usual = self.gather_function, self.args.average_tokens_across_devices
        # Each process reports its own mean loss, since another's batch may be padding.
        self.gather_function, self.args.average_tokens_across_devices = dataloader.gather, False
        self._evaluation = dataloader
        try:
            output = loop(ignore_keys, metric_key_prefix)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = usual
            self._evaluation = None
            dataloader.loader.close()
        samples, loss = dataloader.totals()
        metrics = {} if loss is None else {f"{metric_key_prefix}_loss": loss}
        return output._replace(num_samples=samples, metrics={**(output.metrics or {}), **metrics})

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if self._evaluation is None or loss is None:
            return loss, logits, labels
        self._evaluation.add_loss(loss, inputs, packed_rows.predicts_next_token(self.model))
        return None, logits, labels

    def _loader(self, data: Any) -> Loader:
        if isinstance(data, Loader):
            return data
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise ValueError(
                "Several processes share each batch here. In place of the Batches, give "
                "batches.loader(rank, world_size) with the data-parallel ones"
            )
        return data.loader(self.args.process_index, self.args.world_size)

    def _inputs(self, batch: Any) -> Any:
        """What the model gets of a batch."""
        if not isinstance(batch, Mapping):
            return batch
        if not packed_rows.is_packed(batch) or packed_rows.pretrained(self.model) is None:
            return self._taken(batch)
        if self._probed is not self.model:
            packed_rows.probe(self.model, lambda rows: self._prepare_inputs(self._packed(rows)))
            self._probed = self.model
        return self._packed(batch)

    def _packed(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self._taken(packed_rows.for_model(batch, self.model))
        return inputs | packed_rows.without_cache(self.model)

    def _taken(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """A batch without what the model does not take."""
        if not self.args.remove_unused_columns:
            return {name: value for name, value in batch.items() if name not in PLACE}
        self._set_signature_columns_if_needed()
        known = self._signature_columns or ()
        if "pixel_values" in known and "pixel_values" not in batch:
            _refuse_images({name: batch[name] for name in batch if name not in known})
        return {name: batch[name] for name in batch if name in known}


def _refuse_images(dropped: Mapping[str, Any]) -> None:
    """A model that is given no images trains on the text alone, and does not complain."""
    for name, column in dropped.items():
        if _holds_images(column):
            raise WdsrayError(
                f"The model takes `pixel_values`, but the batch has {name!r}, so it would get no "
                f"images.\nFix: add rename(pixel_values={name!r}) before the batch step, or leave "
                "the field out with select()"
            )


def _holds_images(column: Any, axes: int = 4) -> bool:
    if isinstance(column, list):
        return any(_holds_images(item, 3) for item in column)
    return getattr(column, "ndim", 0) >= axes


class _Steps:
    """A loader as one stream, of which each of the Trainer's epochs takes the next steps.

    The Trainer reads `len` once. So its epochs are the loader's if those have one length, and
    nothing is lost if they do not.
    """

    def __init__(self, loader: Loader, inputs: Callable[[Any], Any], adapt: bool) -> None:
        self.loader, self.adapt = loader, adapt
        self._stream, self.length = map(inputs, _epochs(loader)), None
        with suppress(TypeError):
            self.length = len(loader)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("an endless stream has no len()")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self._stream


def _epochs(loader: Loader) -> Iterator[Any]:
    """Ends at the second empty loop in a row. One alone may be the end of a restored epoch."""
    empty = 0
    while (empty := empty + 1) <= 2:
        for batch in loader:
            empty = 0
            yield batch


class LoaderState(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    """Keeps the loader's state in each checkpoint's trainer_state.json, under this class's name."""

    _steps: _Steps | None = None

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"args": {}, "attributes": {}, "loader": None}
        if self._steps is not None:
            state |= {"loader": self._steps.loader.state_dict(), "length": self._steps.length}
        return state

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps = steps = kwargs["train_dataloader"]
        saved = state.stateful_callbacks.get("LoaderState", {})
        if not state.global_step:
            steps.loader.set_epoch(0)
            return
        if not saved.get("loader"):
            raise WdsrayError(
                "The checkpoint has no loader state, so its batches would come again.\nFix: resume "
                "from one that this Trainer saved, or load only its weights with from_pretrained()"
            )
        steps.loader.load_state_dict(saved["loader"], adapt=steps.adapt)
        if args.max_steps <= 0 and saved.get("length", steps.length) != steps.length:
            raise WdsrayError(
                f"An epoch had {saved['length']:,} batches for each process and now has "
                f"{steps.length:,}, so the Trainer would miscount the epochs that remain.\nFix: "
                f"say how long to train with max_steps. The checkpoint is at {state.global_step:,}"
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].loader.close()
