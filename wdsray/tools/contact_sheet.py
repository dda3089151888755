"""One picture of a few dozen samples, each above its key."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from wdsray.common.limits import Limits
from wdsray.errors import DataError, WdsrayError, printable
from wdsray.media.audio_video.decode_options import Video
from wdsray.media.decoder import Decoder
from wdsray.media.imaging.thumbnails import thumbnail
from wdsray.media.values import kind_of
from wdsray.reader.decode_step import Decode
from wdsray.reader.steps import apply
from wdsray.tools.problems import Problems

_ACROSS, _DOWN, _SIDE, _GAP, _LINE = 8, 5, 160, 12, 16

Tile = tuple[Mapping[str, Any], str, Sequence[str]]  # A stored sample, its field and captions.


def choose(ids: np.ndarray) -> np.ndarray:
    """Split the samples into as many equal parts as the sheet has places, and draw one from each.

    A fixed stride could meet the period of the data, and show one class only.
    """
    rng = np.random.default_rng(0)
    return np.array([rng.choice(p) for p in np.array_split(ids, min(_ACROSS * _DOWN, len(ids)))])


def draw(tiles: Sequence[Tile], limits: Limits, path: str, problems: Problems) -> None:
    """Save the sheet in the format that the path's extension names."""
    lines = 1 + max((len(captions) for _, _, captions in tiles), default=0)
    width, height = _SIDE + _GAP, _SIDE + lines * _LINE + _GAP + 4
    across, down = min(len(tiles), _ACROSS), math.ceil(len(tiles) / _ACROSS)
    sheet = Image.new("RGB", (across * width + _GAP, down * height + _GAP), "white")
    pen, (font, alphabet) = ImageDraw.Draw(sheet), _font()
    for number, (sample, field, captions) in enumerate(tiles):
        x, y = _GAP + number % _ACROSS * width, _GAP + number // _ACROSS * height
        pen.rectangle((x, y, x + _SIDE - 1, y + _SIDE - 1), "#eef0f3")
        try:
            tile = _picture({field: sample[field]}, limits)
            sheet.paste(tile, (x + (_SIDE - tile.width) // 2, y + (_SIDE - tile.height) // 2))
        except WdsrayError as error:
            if isinstance(error, DataError):  # Otherwise an extra is not installed.
                problems.add(error.at(shard=sample["__url__"], key=sample["__key__"]))
            pen.text((x + _SIDE / 2, y + _SIDE / 2), "cannot be decoded", "#b42318", font, "mm")
        for line, caption in enumerate([sample["__key__"], *captions]):
            text = printable(caption).encode(alphabet, "backslashreplace").decode(alphabet)[-200:]
            while font.getlength(text) > _SIDE:
                text = "..." + text[4:]  # Keys differ at their ends.
            pen.text((x, y + _SIDE + 3 + line * _LINE), text, "#667" if line else "#111", font)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)


def _font() -> tuple[Any, str]:
    """A font, and an encoding that it covers. Other characters are drawn as escapes."""
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 11), "latin-1"
    except OSError:
        return ImageFont.load_default(12), "ascii"


def _picture(stored: dict[str, Any], limits: Limits) -> Image.Image:
    decoder = Decoder(limits=limits, video=Video(frames=1))
    pixels, *_ = apply([Decode(decoder)], stored, 0, {}).values()
    if kind_of(*stored) == "video":
        return thumbnail(pixels[0], _SIDE)
    if pixels.dtype == np.uint8 and type(*stored.values()) is bytes and pixels.shape[2:] == (4,):
        [pixels] = apply([Decode(Decoder("rgb", limits=limits))], stored, 0, {}).values()
    return thumbnail(pixels, _SIDE)
