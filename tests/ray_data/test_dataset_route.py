"""Ray Data's own operators between `to_ray` and a loader. test_ray_train.py has real workers."""

import numpy as np
import pytest
import ray.data
from ray.data.expressions import col

import wdsray
from tests.support.datasets import numbered, screen, write_shards
from tests.support.trainers import dataset_loader

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture(scope="module")
def wells(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("wells"), screen(), 3))


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    return wdsray.read(write_shards(tmp_path_factory.mktemp("numbers"), numbered(24), 2)).decode()


def steps(loader, field="cls"):
    return [(batch[field].tolist(), loader.info.padding) for batch in loader]


class Brighten:
    def __call__(self, rows):
        return {**rows, "png": rows["png"] // 2 + 100}


def test_batches_come_together_however_rays_operators_cut_them(wells):
    crop = wdsray.image.RandomResizedCrop(4, flip=True)
    batches = wells.shuffle().decode(image=crop).batch_by("json.experiment")
    data = batches.to_ray(rows="samples").map_batches(Brighten, batch_size=5, num_cpus=0)
    data = data.map(lambda row: {**row, "twice": 2 * row["cls"]}).rename_columns({"cls": "y"})
    ours = dataset_loader(data.drop_columns(["__url__"]), rank=1, world_size=2)
    plain = batches.loader(1, 2, format="numpy", local=True)
    for _ in range(2):
        assert len(ours) == len(plain) == 7
        for batch, expected in zip(ours, plain, strict=True):
            assert ours.info == plain.info and ours.state_dict() == plain.state_dict()
            assert ours.info.total_of("cls") == plain.info.total_of("cls")
            changed = {"y": expected["cls"], "twice": 2 * expected.pop("cls")}
            del expected["__url__"]
            np.testing.assert_equal(batch, Brighten()(expected) | changed)
    assert ours.epoch == 2 and ours.stats()["fetched_bytes"] > 0


def test_a_batch_that_a_filter_empties_is_replaced_as_a_bad_one_is(numbers):
    data = numbers.batch(4).to_ray(rows="samples")
    data = data.filter(lambda row: row["cls"] % 4 and row["cls"] // 4 not in (0, 3, 5))
    first = [5, 6, 7]
    loader = dataset_loader(data, rank=1, world_size=2)
    assert steps(loader) == [(first, False), (first, True), (first, True)]
    assert loader.info.keys == ["s00005", "s00006", "s00007"]
    assert loader.stats()["filtered_samples"] == 9
    assert steps(dataset_loader(data, rank=1, world_size=2, tail="uneven")) == [(first, False)]


def test_bad_samples_reach_on_error_in_the_trainer(tmp_path):
    samples, errors = numbered(6), []
    samples[2]["cls"] = samples[3]["cls"] = samples[4]["cls"] = b"spoiled"
    folder = write_shards(tmp_path, samples, 1)
    batches = wdsray.read(folder, on_error=lambda error: errors.append(error.key)).decode().batch(2)
    loader = dataset_loader(batches.to_ray(rows="samples"), tail="uneven")
    assert steps(loader) == [([0, 1], False), ([5], False)]
    assert loader.stats()["skipped_samples"] == 3
    loop = iter(dataset_loader(wdsray.read(folder).decode().batch(2).to_ray()))
    assert next(loop)["cls"].tolist() == [0, 1]
    with pytest.raises(wdsray.SampleError, match="key 's00002'"):
        next(loop)


def test_an_endless_stream_goes_on_from_trip_to_trip_and_resumes(numbers, monkeypatch):
    monkeypatch.setattr("wdsray.ray_data.trips._FIRST_TRIP", 6)
    monkeypatch.setattr("wdsray.ray_data.trips._LATER_TRIPS", 9)
    batches = numbers.window(8).shuffle().repeat().batch(3)
    expected = [batches[n]["cls"].tolist() for n in range(12)]
    data = batches.to_ray(rows="samples")
    with dataset_loader(data) as loader:
        assert [
            batch["cls"].tolist() for _, batch in zip(range(6), loader, strict=False)
        ] == expected[:6]
    with dataset_loader(data, rank=1, world_size=3) as resumed:
        resumed.load_state_dict(loader.state_dict())
        found = [batch["cls"].tolist() for _, batch in zip(range(2), resumed, strict=False)]
    assert found == expected[7::3]


def test_a_row_for_each_batch_serves_packed_batches(numbers):
    documents = numbers.map(lambda sample: {"ids": np.arange(sample["cls"] + 1, dtype=np.int32)})
    packed = documents.with_column("n", lambda s: len(s["ids"])).batch_packed("n", 32, rows=2)
    data = packed.to_ray().map(lambda row: {**row, "ids": row["ids"] + 1})
    expected = [{**b, "ids": b["ids"] + 1} for b in packed.loader(format="numpy", local=True)]
    found = list(dataset_loader(data))
    np.testing.assert_equal(found, expected)
    kinds = [{n: getattr(v, "dtype", type(v)) for n, v in b[0].items()} for b in (found, expected)]
    assert kinds[0] == kinds[1]


def test_a_class_of_ours_gets_its_actors_before_the_users_operators(numbers):
    class Total:
        def __call__(self, batch):
            return {**batch, "total": batch["cls"] * 0 + batch["cls"].sum()}

    data = numbers.take(8).batch(4).map_batches(Total).to_ray(rows="samples")
    loader = dataset_loader(data.select_columns(["__batch__", "total"]))
    assert steps(loader, "total") == [([6] * 4, False), ([22] * 4, False)]
    assert loader.info.keys == [f"s0000{n}" for n in range(4, 8)]


@pytest.mark.parametrize(
    ("operator", "problem"),
    [
        (lambda data: data.select_columns(["cls"]), "dropped the column '__batch__'"),
        (lambda data: data.map(lambda row: {**row, "__batch__": 99}), "changed the column"),
        (lambda data: data.map_batches(lambda t: t[::-1], batch_format="pyarrow"), "reordered"),
        (lambda data: data.map_batches(backwards, batch_size=4), "reordered"),
        (lambda data: data.limit(6), r"limit\(\)"),
        (lambda data: data.limit(23), r"limit\(\)"),  # Every batch is read, and one row is cut.
        (lambda data: data.filter(expr=col("cls") > 0).limit(22), r"limit\(\)"),
        (lambda data: data.map(lambda row: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_an_operator_that_would_spoil_the_batches_is_an_error(numbers, operator, problem):
    with pytest.raises(wdsray.WdsrayError, match=problem):
        list(dataset_loader(operator(numbers.batch(4).to_ray(rows="samples"))))


def backwards(rows):
    return {name: column[::-1] for name, column in rows.items()}


def test_data_config_leaves_other_datasets_to_ray_and_ours_to_get_loader(numbers):
    datasets = {"ours": numbers.batch(4).to_ray(), "other": ray.data.range(6)}
    [shards] = wdsray.train.DataConfig().configure(datasets, 1, None, None)
    assert sorted(row["id"] for row in shards["other"].iter_rows()) == list(range(6))
    with pytest.raises(Exception, match=r"every worker would read all.*\n.*get_loader"):
        list(shards["ours"].iter_rows())
    with pytest.raises(wdsray.WdsrayError, match=r"began with Batches\.to_ray"):
        dataset_loader(datasets["other"], config=ray.train.DataConfig([]))
    with pytest.raises(wdsray.WdsrayError, match=r"wdsray\.train\.DataConfig\(\)"):
        dataset_loader(datasets["ours"], config=ray.train.DataConfig())
