"""A pipeline as a notebook shows it: its steps, and a few samples with their pictures."""

from __future__ import annotations

import base64
import io
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
from PIL import Image

from wdsray.columns.indexed import ShardSource
from wdsray.errors import WdsrayError
from wdsray.media.decoder import Decoder
from wdsray.media.imaging.thumbnails import thumbnail
from wdsray.pipeline.pipeline import Pipeline
from wdsray.pipeline.planner import Planner
from wdsray.reader.decode_step import Decode
from wdsray.reader.failures import Policy
from wdsray.reader.read import read_locally
from wdsray.reader.steps import apply

_SAMPLES = 6
_SIDE = 160  # Of a thumbnail.
_MOST_SHARD_BYTES = 4 << 30


def preview(pipeline: Pipeline, title: str) -> str:
    """Showing an object must be quick, so this looks only into the first shard, if it is local."""
    try:
        cells = "".join(map(_cell, _first_samples(pipeline.branches()[0].leaf)))
    except WdsrayError as error:
        cells = f"<pre>{escape(str(error))}</pre>"
    row = f'<div style="display:flex;flex-wrap:wrap;gap:1em">{cells}</div>'
    return f"<code>{escape(title)}</code>{row}"


def _first_samples(leaf: ShardSource) -> list[Any]:
    shards = leaf.shards
    if not all(map(shards.storage.is_local, shards.urls)):
        return []
    first = shards.storage.list(shards.urls)[0]
    if first.size > _MOST_SHARD_BYTES:
        return []
    alone = replace(
        leaf,
        shards=replace(shards, urls=(first.url,)),
        policy=Policy("skip", 1),
        recipe=replace(leaf.recipe, collate=None),
    )
    planner = Planner(Pipeline(alone), local=True)
    if not (count := min(planner.order.length(0), _SAMPLES)):
        return []
    samples: list[Any] = []
    for result in read_locally(planner.spec, planner.request(0, np.arange(count))):
        if result.fatal:
            raise result.fatal
        samples += result.batch if result.keys else [{"error": e} for _, e in result.errors]
    return samples


def _cell(sample: Any) -> str:
    if not isinstance(sample, Mapping):
        sample = dict(enumerate(sample if isinstance(sample, tuple) else [sample]))
    lines = [_field(name, value) for name, value in sample.items() if name != "__url__"]
    return f'<div style="font-size:small;max-width:14em">{"<br>".join(lines)}</div>'


def _field(name: Any, value: Any) -> str:
    with suppress(WdsrayError):  # It is then shown as the bytes that it is.
        value = apply([Decode(Decoder())], {name: value}, 0, {})[name]
    if isinstance(value, Image.Image):
        value = np.asarray(value.convert("RGB"))
    if not isinstance(value, np.ndarray):
        text = str(value) if isinstance(value, WdsrayError) else reprlib.repr(value)
        return escape(f"{name}: {text}")
    text = escape(f"{name}: {value.dtype} {value.shape}")
    if value.ndim < 2 or value.dtype.kind not in "biuf" or sorted(value.shape)[-2] < 3:
        return text
    thumbnail(value, _SIDE).save(file := io.BytesIO(), "PNG")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'{text}<br><img src="{source}">'
