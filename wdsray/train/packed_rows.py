"""Gives packed rows to a Hugging Face model so that each document is computed as if alone.

Such a model finds the documents from `position_ids`, but only if it has no attention mask and no
cache. Under flash attention, it also needs the batch to be a single row.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from wdsray.errors import WdsrayError
from wdsray.reader.packing import ADDED, IGNORED

# A processor's outputs that have a first axis of images or videos, and the axes of one of those.
_MEDIA_AXES = {"pixel_values": 3, "pixel_values_videos": 4, "image_sizes": 1}
_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id")
_ROUNDING = 0.01  # A difference below this share of a real one is taken for rounding.
# Layers that no mask stops. With fresh weights, they pass on too little for the probe to see.
_RECURRENT = {"conv", "linear_attention", "mamba"}
_UNPACKED = "pad the documents instead, with batch_by_length(..., collate=wdsray.pad)"


def pretrained(model: Module) -> Any:
    """The Hugging Face model that `model` is or wraps, or None."""
    return next((part for part in model.modules() if isinstance(part, PreTrainedModel)), None)


def predicts_next_token(model: Module) -> bool:
    inner = pretrained(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a batch has packed rows, though a later step may have dropped some of its fields.

    A mask with more than two axes says itself what attends to what, so such a batch is left alone.
    """
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
        return False
    if mask is not None and getattr(mask, "ndim", None) != 2:
        return False
    follows_a_token = True if mask is None else mask[:, :-1].bool() & mask[:, 1:].bool()
    restarts = (positions[:, 1:] == 0) & follows_a_token
    return len(batch.keys() & ADDED) > 1 or bool(restarts.any())


def for_model(batch: Mapping[str, Any], model: Module) -> dict[str, Any]:
    """The batch with the labels, mask, images and shape that keep its documents apart."""
    inner, inputs = pretrained(model), dict(batch)
    shape = batch["position_ids"].shape
    if "input_ids" in inputs:
        inputs["input_ids"] = inputs["input_ids"].long()  # Stored tokens are often uint16.
    if predicts_next_token(model) and (labels := _labels(inputs, inner.config)) is not None:
        inputs["labels"] = labels
    if (mask := inputs.get("attention_mask")) is not None:
        if "segment_ids" in batch and (~mask.bool() & (batch["segment_ids"] > 0)).any():
            raise WdsrayError(
                "attention_mask hides some of a packed document's own tokens, which the model "
                "cannot do while it keeps documents apart.\nFix: tokenize without padding"
            )
        inputs["attention_mask"] = None
    if any(str(name).endswith("_grid_thw") for name in inputs):
        _refuse(inner, "it gives images positions of its own, which position_ids would replace")
    for name in inputs.keys() & _MEDIA_AXES:
        inputs[name] = _end_to_end(name, inputs[name])
    if "flash" in (inner.config.get_text_config()._attn_implementation or ""):
        for name, value in inputs.items():
            if name not in _MEDIA_AXES and getattr(value, "shape", ())[:2] == shape:
                inputs[name] = value.flatten(0, 1)[None]
    return inputs


def without_cache(model: Module) -> dict[str, bool]:
    """The argument that turns the cache off, whatever the model's inner configs say."""
    parameters = inspect.signature(model.forward).parameters.values()
    takes_it = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
    return {"use_cache": False} if takes_it else {}


def probe(model: Module, inputs: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Refuse a model whose output for a document depends on the one before it.

    Two rows end with the same document. Packed, the model must give the same for both. The rows
    are also run as one document each, to show how large a real difference is.
    """
    inner = pretrained(model)
    if inner.main_input_name != "input_ids" or inner.config.is_encoder_decoder:
        _refuse(inner, "it is not a decoder of tokens")
    config = inner.config.get_text_config()
    if kinds := _RECURRENT.intersection(getattr(config, "layer_types", None) or ()):
        _refuse(inner, f"its {min(kinds)} layers carry one into the next")
    tokens = torch.tensor([[3, 4, 5, 6, 11, 12, 13, 14], [10, 9, 8, 7, 11, 12, 13, 14]])
    tokens %= config.vocab_size

    def difference(length: int) -> float:
        places = torch.arange(8).repeat(2, 1)
        bounds = torch.arange(0, 17, length, dtype=torch.int32)
        layout = dict(zip(ADDED, (places % length, places // length + 1, bounds), strict=True))
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), **layout}
        output = model(**inputs(batch))
        logits = output.get("logits") if isinstance(output, Mapping) else None
        if logits is None or logits.shape[:-1].numel() != tokens.numel():
            _refuse(inner, "its output has no `logits` for each token")
        first, second = logits.float().reshape(2, 8, -1)[:, 4:]
        return float((first - second).norm())

    training = model.training
    with torch.no_grad():
        model.eval()
        leaks = difference(4) > _ROUNDING * difference(8)
        model.train(training)
    if leaks:
        _refuse(inner, "its output for one changes with the one before it")


def _labels(batch: Mapping[str, Any], config: Any) -> torch.Tensor | None:
    """The batch's labels, or else its text tokens, but for padding and each document's first."""
    labels, segments = batch.get("labels"), batch.get("segment_ids")
    if labels is None:
        if segments is None or (labels := batch.get("input_ids")) is None:
            return None
        for token in {getattr(config, name, None) for name in _MEDIA_TOKENS} - {None}:
            labels = labels.masked_fill(labels == token, IGNORED)
    unknown = batch["position_ids"] == 0
    if (used := batch.get("segment_ids", batch.get("attention_mask"))) is not None:
        unknown |= used == 0
    return labels.long().masked_fill(unknown, IGNORED)


def _end_to_end(name: str, column: Any) -> torch.Tensor | None:
    """All images of a batch in the order of their tokens. A document has none, one or several."""
    axes = _MEDIA_AXES[name]
    if column is None or (isinstance(column, torch.Tensor) and column.ndim <= axes + 1):
        return column
    parts = [_tensor(own) for own in column if own is not None and len(own)]
    return torch.cat([own[None] if own.ndim == axes else own for own in parts]) if parts else None


def _tensor(value: Any) -> torch.Tensor:
    is_list = isinstance(value, list | tuple)
    return torch.stack(list(map(_tensor, value))) if is_list else torch.as_tensor(value)


def _refuse(model: Any, reason: str) -> NoReturn:
    raise WdsrayError(
        f"{type(model).__name__} cannot keep packed documents apart: {reason}.\nFix: {_UNPACKED}"
    )
