"""Keeps Lightning's count of an epoch's steps equal to the loader's.

Lightning reads `len` once, before it loads a state. It would cut every longer epoch short, and miss
the validation at the end of a shorter one. A loader's only hook is `sampler.set_epoch`, which is
not given the trainer, so the loop is taken from the call stack. Nothing here imports Lightning.
"""

from __future__ import annotations

import inspect
from collections.abc import Sized
from contextlib import suppress
from typing import Any

_EPOCH_STARTS = ("_FitLoop.on_advance_start", "_EvaluationLoop.reset")  # Callers of `set_epoch`.
_DEPTH = 5  # The frames between a loop and this module, and one to spare.


def recount(loader: Sized, *, starts_epoch: bool) -> None:
    """If one of Lightning's loops is calling, give it the length of the loader's epoch."""
    if (loop := _calling_loop()) is None:
        return
    combined = loop._combined_loader
    if not (places := [n for n, own in enumerate(combined.flattened) if own is loader]):
        return
    try:
        length = len(loader)
    except TypeError:  # An endless stream.
        return
    if loop is loop.trainer.fit_loop:
        if starts_epoch and loop.epoch_loop.restarting:
            _finish_saved_epoch(loop)
        for place in places:
            combined.limits[place] = _limited(length, loop.trainer.limit_train_batches)
        with suppress(NotImplementedError, TypeError):  # Another of the loaders has no length.
            _set_training_steps(loop, len(combined))
    else:
        for place in places:
            loop._max_batches[place] = _limited(length, loop.trainer.limit_val_batches)


def _calling_loop() -> Any:
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_code.co_qualname in _EPOCH_STARTS:
            return frame.f_locals["self"]
    return None


def _limited(length: int, limit: int | float) -> int:
    """An integer limit is a number of batches, and a float is a share of them."""
    return min(length, limit if isinstance(limit, int) else max(int(length * limit), 1))


def _finish_saved_epoch(loop: Any) -> None:
    """A checkpoint from an epoch's end still has its step count, which would end the next one."""
    loop.epoch_loop.reset()
    loop.epoch_loop.on_iteration_done()
    if loop.restarted_on_epoch_end:
        loop.epoch_progress.increment_completed()
    if loop.epoch_progress.total.ready == loop.epoch_progress.total.processed:
        loop.reset_restart_stage()  # So that the next epoch begins with its hooks.


def _set_training_steps(loop: Any, steps: int) -> None:
    trainer = loop.trainer
    loop.max_batches = loop._data_fetcher.length = steps
    if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
        trainer.val_check_batch = max(int(steps * trainer.val_check_interval), 1)
