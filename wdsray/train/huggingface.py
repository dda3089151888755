"""Hugging Face's Trainer, fed by a loader."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from wdsray.api.batches import Batches
from wdsray.common.field_names import PLACE
from wdsray.errors import WdsrayError, require
from wdsray.loader.loader import Loader

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "huggingface", "wdsray.train.huggingface")


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that trains on `Batches`, and resumes with exactly the next one.

    Each checkpoint holds the loader's state, so resuming reads no earlier batch. The batches are
    whole already: `data_collator` and `per_device_train_batch_size` do not apply to them.

    Example:
        >>> trainer = Trainer(model, arguments, train_dataset=batches)
        >>> trainer.train(resume_from_checkpoint=True)

    Args:
        args: As for `transformers.Trainer`.
        adapt: Go on from a checkpoint though the pipeline has changed, as in
            `Loader.load_state_dict`.
        kwargs: As for `transformers.Trainer`. `train_dataset` is `Batches`, or this process's
            `Loader` if you want to choose its rank or its options.
    """

    def __init__(self, *args: Any, adapt: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.train_dataset, Batches | Loader | None):
            found = type(self.train_dataset).__name__
            raise TypeError(f"train_dataset: give Batches or a Loader, not {found}")
        if isinstance(self.eval_dataset, Batches | Loader):
            raise TypeError("eval_dataset: give Samples, which the Trainer batches itself")
        self._adapt = adapt
        self.add_callback(LoaderState())

    def get_train_dataloader(self) -> Any:
        loader: Any = self.train_dataset
        if loader is None:
            raise ValueError("Training needs a train_dataset")
        if isinstance(loader, Batches):
            if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
                raise ValueError(
                    "Several processes share each batch here. As train_dataset, give "
                    "batches.loader(rank, world_size) with the data-parallel ones"
                )
            loader = loader.loader(self.args.process_index, self.args.world_size)
        return _Steps(loader, self._inputs, self._adapt)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """There is nothing to skip, since the loader is where the checkpoint left it."""
        return dataloader

    def _inputs(self, batch: Any) -> Any:
        """A batch without what the model does not take."""
        if not isinstance(batch, Mapping):
            return batch
        if not self.args.remove_unused_columns:
            return {name: value for name, value in batch.items() if name not in PLACE}
        self._set_signature_columns_if_needed()
        return {name: batch[name] for name in batch if name in (self._signature_columns or ())}


class _Steps:
    """A loader as one stream, of which each of the Trainer's epochs takes the next steps.

    The Trainer reads `len` once. So its epochs are the loader's if those have one length, and
    nothing is lost if they do not.
    """

    def __init__(self, loader: Loader, inputs: Callable[[Any], Any], adapt: bool) -> None:
        self.loader, self.adapt = loader, adapt
        self._stream, self._length = map(inputs, _epochs(loader)), None
        with suppress(TypeError):
            self._length = len(loader)

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("an endless stream has no len()")
        return self._length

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

    _loader: Loader | None = None

    def state(self) -> dict[str, Any]:
        saved = self._loader.state_dict() if self._loader else None
        return {"args": {}, "attributes": {}, "loader": saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        steps = kwargs["train_dataloader"]
        self._loader = loader = steps.loader
        if not state.global_step:
            loader.set_epoch(0)
        elif saved := state.stateful_callbacks.get("LoaderState", {}).get("loader"):
            loader.load_state_dict(saved, adapt=steps.adapt)
        else:
            raise WdsrayError(
                "The checkpoint has no loader state, so its batches would come again.\nFix: resume "
                "from one that this Trainer saved, or load only its weights with from_pretrained()"
            )
