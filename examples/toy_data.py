"""Small made-up data sets for the examples. Most are a folder of tar shards."""

import io
import json
import os
import tarfile
import tempfile
import wave
from pathlib import Path

import numpy as np
from PIL import Image

from wdsray.tools.pack import pack

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wdsray-examples")

Sample = dict[str, bytes]


def screen() -> str:
    """Wells of 40 experiments, scattered over the shards: `png`, `cls` and `json.experiment`.

    A treatment (`cls`) brightens one stain by a quarter; treatment 3 is the control. Each
    experiment has its own gain and background for each stain, which differ by far more than that.
    """
    rng, wells = np.random.default_rng(0), []
    y, x = np.mgrid[:32, :32]
    for experiment in range(40):
        gain, background = rng.uniform(40, 140, 3), rng.uniform(5, 45, 3)
        for well in range(4 * rng.integers(10, 17)):
            centres = rng.uniform(3, 29, (2, 6, 1, 1))
            nearest = ((y - centres[0]) ** 2 + (x - centres[1]) ** 2).min(axis=0)
            cells = np.exp(-nearest[..., None] / [6, 12, 20])
            stains = rng.normal(1, 0.05, 3) + 0.25 * (np.arange(3) == well % 4)
            pixels = background + gain * stains * cells + rng.normal(0, 2, cells.shape)
            about = json.dumps({"experiment": f"E{experiment:02d}", "well": well}).encode()
            wells.append({"png": _image(pixels, "PNG"), "cls": b"%d" % (well % 4), "json": about})
    return _shards("screen", [wells[row] for row in rng.permutation(len(wells))], 8)


def plates(folder: Path, count: int = 16) -> None:
    """A microscope's output in `screen/`, and `plate_map.csv` as a German Excel saves it.

    Each site is five 16-bit files. A compound brightens one stain by a quarter. Each plate has its
    own gain and background for each stain, which differ by far more than that.
    """
    rng, rows = np.random.default_rng(0), ["plate;well;role;compound;dose"]
    y, x = np.mgrid[:32, :32]
    for plate in (f"plate{number}" for number in range(1, count + 1)):
        (folder / "screen" / plate).mkdir(parents=True)
        gain, background = rng.uniform(1000, 9000, 5), rng.uniform(200, 2000, 5)
        for number in range(40):
            well, stain = f"{'ABCDE'[number // 8]}{number % 8 + 1:02d}", number % 5
            treatment = f"treated;compound {stain};0,5" if stain else "negcon;DMSO;0"
            rows.append(f"{plate};{well};{treatment}")
            centres = rng.uniform(3, 29, (2, 6, 1, 1))
            cells = np.exp(-((y - centres[0]) ** 2 + (x - centres[1]) ** 2).min(axis=0) / 12)
            for channel in range(5):
                brightness = rng.normal(1, 0.04) + 0.25 * (0 < stain == channel)
                pixels = background[channel] + gain[channel] * brightness * cells
                image = Image.fromarray(rng.poisson(pixels).astype(np.uint16))
                image.save(folder / "screen" / plate / f"{well}_s1_w{channel + 1}.tif")
    (folder / "plate_map.csv").write_text("\r\n".join(rows), "utf-8-sig", newline="")


def packed_plates() -> tuple[str, str]:
    """The shards of `plates`, and its plate map."""
    folder = CACHE / "plates"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        plates(draft := Path(tempfile.mkdtemp(dir=CACHE)))
        pack(str(draft / "screen"), str(draft / "sites"), channels=r"_w(\d+)")
        draft.rename(folder)
    return str(folder / "sites"), str(folder / "plate_map.csv")


def cell_screen() -> tuple[str, str, str]:
    """Sites of three channels, each plate's illumination image, and a table of the cells."""
    rng, sites, lights, rows = np.random.default_rng(0), {}, {}, ["site,cell,x,y"]
    y, x = np.mgrid[:96, :96]
    for plate, light in (("P1", 1 + x / 96), ("P2", 2 - x / 96)):
        lights[plate] = {"light.npy": _array(light[..., None].astype(np.float32))}
        for site in (f"{plate}/s{number}" for number in range(6)):
            centres = rng.uniform(0, 95, (20, 2)).round(1)
            rows += [f"{site},{n},{at[0]},{at[1]}" for n, at in enumerate(centres)]
            cells = sum(np.exp(-((x - at[0]) ** 2 + (y - at[1]) ** 2) / 12) for at in centres)
            for channel in range(3):
                pixels = rng.poisson(light * (300 + 2000 * cells) * (3 if plate == "P2" else 1))
                file = io.BytesIO()
                Image.fromarray(pixels.astype(np.uint16)).save(file, "TIFF")
                sites[f"{site}_w{channel + 1}"] = {"tif": file.getvalue()}
    shards = _shards("cell-sites", [*sites.values()], 2, [*sites])
    if not (table := CACHE / "cells.csv").exists():
        table.write_text("\n".join(rows))
    return shards, _shards("cell-lights", [*lights.values()], 1, [*lights]), str(table)


def captioned() -> str:
    """300 striped pictures, some in two sizes: `jpg`, `txt`, `json.source` and `json.quality`."""
    rng, samples = np.random.default_rng(0), []
    for source in range(300):
        shape, upright = np.array([(48, 96), (64, 64), (96, 48)][source % 3]), source % 2
        about = json.dumps({"source": source, "quality": rng.uniform()}).encode()
        caption = b"upright stripes" if upright else b"level stripes"
        for scale in (1, 2)[: rng.integers(1, 3)]:
            stripes = np.sin(np.indices(shape * scale)[upright] / scale / 2)
            jpg = _image(128 + stripes[..., None] * rng.uniform(40, 120, 3), "JPEG")
            samples.append({"jpg": jpg, "txt": caption, "json": about})
    return _shards("captioned", samples, 2)


def conversations() -> str:
    """A `json` with a question and an answer, and none to four pictures: `0.jpg`, `1.jpg`..."""
    rng, samples = np.random.default_rng(0), []
    for count in rng.choice([0, 0, 0, 1, 1, 2, 4], 200):
        dark = rng.random(count) < 0.5
        answer = ", ".join("dark" if one else "light" for one in dark) or "there are no pictures"
        turns = {"question": "How do they look" + "?" * rng.integers(1, 30), "answer": answer}
        pictures = (_image(rng.normal(50 if one else 200, 20, (24, 32, 3)), "JPEG") for one in dark)
        named = {f"{number}.jpg": jpg for number, jpg in enumerate(pictures)}
        samples.append({"json": json.dumps(turns).encode(), **named})
    return _shards("conversations", samples, 2)


def photos() -> str:
    """Striped pictures of many sizes: `jpg`, and the stripes' direction in `cls`. Five are bad."""
    rng, samples = np.random.default_rng(0), []
    for number in range(1000):
        label = number % 2
        stripes = np.sin(np.indices(rng.integers(64, 128, 2))[label] / rng.uniform(2, 5))
        jpg = _image(128 + stripes[..., None] * rng.uniform(40, 120, 3), "JPEG")
        samples.append({"jpg": jpg[:100] if number % 200 == 7 else jpg, "cls": b"%d" % label})
    return _shards("photos", samples, 4)


def speech() -> str:
    """Hums of 0.2 to 2 seconds: `wav`, and one of four pitches in `cls`."""
    rng, samples = np.random.default_rng(0), []
    for number in range(600):
        seconds = np.arange(int(8000 * rng.uniform(0.2, 2))) / 8000
        pitch = 150 * (1 + number % 4) * rng.uniform(0.9, 1.1)
        sound = 0.3 * np.sin(2 * np.pi * pitch * seconds) + rng.normal(0, 0.1, len(seconds))
        file = io.BytesIO()
        with wave.open(file, "wb") as wav:
            wav.setparams((1, 2, 8000, 0, "NONE", ""))
            wav.writeframes((sound.clip(-1, 1) * 32767).astype("<i2").tobytes())
        samples.append({"wav": file.getvalue(), "cls": b"%d" % (number % 4)})
    return _shards("speech", samples, 4)


def texts(task: str, count: int) -> str:
    """`count` lines of text, in `txt`."""
    samples = [{"txt": f"{task} example {number}".encode()} for number in range(count)]
    return _shards(f"{task}-{count}", samples, 2)


def sorted_numbers(shards: int, each: int) -> str:
    """Shards whose samples all have the shard's number as their `cls`."""
    samples = [{"cls": b"%d" % (number // each)} for number in range(shards * each)]
    return _shards(f"sorted-{shards}x{each}", samples, shards)


def _image(pixels: np.ndarray, format: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, format)
    return file.getvalue()


def _array(values: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def _shards(name: str, samples: list[Sample], count: int, keys: list[str] | None = None) -> str:
    """Write the samples, in order, unless an earlier run has. The folder appears whole."""
    folder = CACHE / name
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        for number, rows in enumerate(np.array_split(np.arange(len(samples)), count)):
            with tarfile.open(draft / f"{name}-{number:03d}.tar", "w") as tar:
                for row in rows:
                    key = keys[row] if keys else f"{row:06d}"
                    for field, data in samples[row].items():
                        member = tarfile.TarInfo(f"{key}.{field}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))
        draft.rename(folder)
    return str(folder)
