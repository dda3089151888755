"""Small payloads, made by libraries other than wdsray."""

import io

import numpy as np
from PIL import Image

from wdsray.media.decoder import Decoder


def decode(field, data, seed=0, **options):
    return Decoder(**options).for_field(field)(data, seed)


def noise(*shape, dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, True)


def picture(width=96, height=72, seed=0):
    """An RGB image with both smooth areas and fine detail."""
    smooth = Image.fromarray(noise(6, 8, 3, seed=seed)).resize((width, height), Image.BICUBIC)
    return Image.blend(smooth, Image.fromarray(noise(height, width, 3, seed=seed)), 0.25)


def written(write, *args, **options):
    """The bytes that `write(file, *args, **options)` produces."""
    out = io.BytesIO()
    write(out, *args, **options)
    return out.getvalue()


def saved(image, form, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    return written(image.save, form, **options)


def tone(frames=24000, channels=1):
    """float32 samples that 16 bits hold exactly."""
    waves = np.sin(np.arange(frames)[:, None] * 0.1 * np.arange(1, channels + 1))
    samples = (np.round(waves * 2**14) / 2**15).astype(np.float32)
    return samples[:, 0] if channels == 1 else samples


def assert_same(found, wanted):
    """Equal in value, shape and dtype, at any depth."""
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_same(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        assert type(found) is type(wanted)
        for one, other in zip(found, wanted, strict=True):
            assert_same(one, other)
    else:
        assert type(found) is type(wanted)
        np.testing.assert_array_equal(found, wanted, strict=True)
