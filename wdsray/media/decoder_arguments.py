"""The `image=` and `codecs=` of `decode`: checked, and sized for a bucket."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from wdsray.common import checks
from wdsray.errors import examples
from wdsray.media.crops.transforms import Transform

ImageOption = str | Transform | Sequence[Transform]

_IMAGE_MODES = ("native", "rgb", "gray", "mask", "pil", "tensor")


def with_size(option: Any, shape: tuple[int, int]) -> Any:
    if isinstance(option, dict):
        return {name: with_size(one, shape) for name, one in option.items()}
    if isinstance(option, tuple):
        return tuple(view.sized(shape) for view in option)
    return option.sized(shape) if isinstance(option, Transform) else option


def checked_images(image: Any) -> Any:
    if not isinstance(image, Mapping):
        return _checked_image(image)
    checks.names("decode(image=...)", list(image), empty=True)
    return {name: _checked_image(option) for name, option in image.items()}


def _checked_image(option: Any) -> Any:
    views = tuple(option) if isinstance(option, list | tuple) else ()
    if views and all(isinstance(view, Transform) for view in views):
        return views
    if isinstance(option, Transform) or (isinstance(option, str) and option in _IMAGE_MODES):
        return option
    raise (ValueError if isinstance(option, str) else TypeError)(
        f"decode(image={option!r}): give one of {examples(_IMAGE_MODES)}, a transform such as "
        "wdsray.image.CenterCrop(224), a list of transforms, or a dict of these by field. Other "
        "functions belong in map()"
    )


def checked_codecs(codecs: Any) -> dict[str, Callable[[bytes], Any]]:
    fix = "give a dict from field names or extensions to functions, such as {'xml': parse}"
    if not isinstance(codecs, Mapping):
        raise TypeError(f"decode(codecs={codecs!r}): {fix}")
    checked = {}
    for name, function in codecs.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"decode(codecs={{{name!r}: {function!r}}}): {fix}")
        plain = name.lower().lstrip(".")
        if not plain or plain in checked:
            raise ValueError(f"decode(codecs=...): the name {name!r} is empty or repeated; {fix}")
        checked[plain] = function
    return checked
