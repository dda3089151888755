"""A trip through Ray Data changes no value."""

import numpy as np
import pytest
import ray.data

import wdsray
from tests.support.trainers import dataset_loader

pytestmark = pytest.mark.usefixtures("cluster")

OPERATORS = {
    "batches": lambda data: data.map_batches(lambda rows: rows),
    "small batches": lambda data: data.map_batches(lambda rows: {**rows}, batch_size=3),
    "rows": lambda data: data.map(lambda row: row).filter(lambda _: True),
}


def odd(number):
    sample = {
        "__key__": f"s{number:03d}",
        "json": [{"x": 1}, {"x": 0.5, "y": {"z": 2**62 + 1}}, {}][number % 3],
        "boxes.json": [{"a": 1}, {"b": None}][: number % 3],
        "npy": np.arange(number % 3 + 1),
    }
    if number % 2:
        sample |= {"id.json": 2**60 + number, "score.json": 0.5, "mask.npy": np.ones((number, 2))}
    return sample


def files(folder):
    samples = wdsray.read(folder)
    found = (samples[n] for n in range(len(samples)))
    return {sample["__key__"]: {**sample, "__url__": None} for sample in found}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_write_gives_the_values_that_were_read(tmp_path, name, capfd):
    samples = wdsray.read(wdsray.write(map(odd, range(12)), tmp_path / "in", max_samples=5))
    wdsray.write(OPERATORS[name](samples.decode().to_ray()), tmp_path / "out")
    assert files(tmp_path / "out") == files(tmp_path / "in")
    assert "Traceback" not in "".join(capfd.readouterr())


def test_so_it_does_where_whole_shards_lack_a_field(tmp_path):
    rows = ({"cls": n, "id.json": 2**60 + n if n % 2 else None} for n in range(4))
    source = wdsray.Datasource(
        wdsray.read(wdsray.write(rows, tmp_path / "in", max_samples=1)).decode()
    )
    data = ray.data.read_datasource(source, override_num_blocks=1)
    wdsray.write(OPERATORS["batches"](data), tmp_path / "out")
    assert files(tmp_path / "out") == files(tmp_path / "in")


@pytest.mark.parametrize("rows", ["samples", "batches"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_loader_gives_the_batches_that_were_made(tmp_path, name, rows, capfd):
    samples = wdsray.read(wdsray.write(map(odd, range(12)), tmp_path)).decode()
    batches = samples.select("json", "boxes.json", "npy", "id.json", "mask.npy").batch(4)
    found = list(dataset_loader(OPERATORS[name](batches.to_ray(rows=rows))))
    assert repr(found) == repr(list(batches.loader(format="numpy", local=True)))
    assert type(found[0]["json"][0]) is dict and "Traceback" not in "".join(capfd.readouterr())


def test_integers_that_a_later_operator_has_rounded_are_an_error(tmp_path):
    data = (
        wdsray.read(wdsray.write(map(odd, range(12)), tmp_path / "in")).decode().shuffle().to_ray()
    )
    with pytest.raises(wdsray.WdsrayError, match=r"'id\.json' has gaps"):
        wdsray.write(OPERATORS["batches"](OPERATORS["rows"](data)), tmp_path / "out")


def test_rays_own_reader_reads_our_folder(tmp_path):
    wdsray.write(({"txt": str(n)} for n in range(5)), tmp_path, max_samples=2)
    rows = ray.data.read_webdataset(str(tmp_path)).take_all()
    assert sorted(row["txt"] for row in rows) == list("01234")
