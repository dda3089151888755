"""Which samples `split`, `where`, `join` and `attach` choose, also of mixes and of pieces."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import wdsray
from tests.resume.runs import Run
from tests.support.datasets import image_bytes, write_shards
from wdsray import WdsrayError
from wdsray.errors import WdsrayWarning

ONCE_EACH = "all_exhausted_without_replacement"
SHARES = {"train": 2, "val": 1}
BIG = 2**62


@pytest.fixture
def source(tmp_path):
    """Makes samples whose `json.x` has the given values."""

    def make(name, values):
        rows = [
            {"__key__": f"{name}{n:02d}", "json": json.dumps({"x": x}).encode()}
            for n, x in enumerate(values)
        ]
        return wdsray.read(write_shards(tmp_path / name, rows, 2))

    return make


def keys(samples, prefix=""):
    return sorted(key for key in samples.metadata()["__key__"] if key.startswith(prefix))


def mixed(**sources):
    return wdsray.mix(sources, stop=ONCE_EACH)


def whole(samples):
    return samples.split({"all": 1})["all"]


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, c: mixed(a=a, b=b, c=c),
        lambda a, b, c: mixed(c=c, b=b, a=a).shuffle(),
        lambda a, b, c: mixed(x=mixed(b=b, a=a), c=c),
        lambda a, b, c: mixed(a=a, b=b, c=c).take(1000),
        lambda a, b, c: mixed(c=c, x=mixed(a=a, b=b).take(1000)),
        lambda a, b, c: mixed(c=c, x=mixed(a=a, b=b)).take(1000),
    ],
)
def test_a_part_depends_only_on_the_steps_of_its_own_source(source, combine):
    a, b, c = (source(name, range(30)) for name in "abc")
    own = {"a": whole(a), "b": b, "c": whole(whole(c))}
    for part, samples in combine(*own.values()).split(SHARES).items():
        computed = samples.with_column("n", lambda sample: 1)
        assert computed.metadata("n")["n"].tolist() == [1] * len(samples)
        for name, alone in own.items():
            assert keys(samples, name) == keys(alone.split(SHARES)[part])


def test_sources_that_hash_differently_never_tear_a_group_apart(source):
    a, b, apart = whole(source("a", range(20))), source("b", range(20)), source("c", range(20, 40))
    for torn in mixed(a=a, b=b).split(SHARES, by="json.x"), mixed(a=whole(b), b=b).split(SHARES):
        with pytest.raises(WdsrayError, match="has their group in another part"):
            len(torn["val"])
    parts = mixed(a=a, c=apart).split(SHARES, by="json.x")
    assert keys(parts["val"], "c") == keys(apart.split(SHARES, by="json.x")["val"])


def cells(count=30):
    rows = [(f"a{n:02d}", cell) for n in range(count) for cell in (17, 4, 230)]
    return pd.DataFrame(rows, columns=["key", "cell"])


def expanded(samples, table, **options):
    return samples.join(table, on="key", duplicates="expand", **options)


@pytest.mark.parametrize(
    "cut",
    [
        lambda samples: expanded(samples, cells()),
        lambda samples: expanded(samples, cells(), id="cell").shuffle(),
        lambda samples: samples.chunk("json.x", 2),
        lambda samples: expanded(samples, cells()).chunk("json.x", 2),
        lambda samples: mixed(a=samples.chunk("json.x", 2)).take(1000),
    ],
)
def test_pieces_follow_their_sample_unless_by_says_otherwise(source, cut):
    samples = source("a", [6] * 30)
    for part, pieces in cut(samples).split(SHARES).items():
        assert keys(pieces) == keys(cut(samples.split(SHARES)[part]))
        assert {*pieces.metadata("__parent__")["__parent__"]} == {
            *keys(samples.split(SHARES)[part])
        }
    parts = cut(samples).split(SHARES, by="__key__").values()
    assert set.intersection(*({key[:3] for key in keys(part)} for part in parts))


def test_a_state_that_split_pieces_apart_resumes_only_if_that_is_asked_for(source):
    pieces = source("a", [6] * 30).chunk("json.x", 2)
    apart, together = (pieces.split(SHARES, by)["train"].batch(4) for by in ("__key__", None))
    (run := Run(apart)).keys(2)
    with pytest.raises(WdsrayError, match=r'has split.*"__key__".* has split.*"__parent__"'):
        Run(together, run.state())
    assert Run(apart, run.state()).rest_of_epoch() == run.rest_of_epoch()


def test_pieces_with_an_id_keep_their_side_fields_when_the_table_changes(source, tmp_path):
    samples, table = source("a", range(2)), cells(2)
    pieces = expanded(samples, table, id="cell", columns=[])
    assert [sample["__key__"] for sample in pieces][:3] == ["a00#17", "a00#4", "a00#230"]
    wdsray.write(pieces.map(lambda sample: {"cls": sample["cell"]}), tmp_path / "side")
    changed = expanded(samples, table[1:][::-1], id="cell").attach(wdsray.read(tmp_path / "side"))
    assert [(s["cell"], s["cls"]) for s in changed.decode()] == [
        (n, n) for n in (230, 4) * 2 + (17,)
    ]
    assert keys(expanded(samples, table[:3], id="cell", missing="keep"))[-1] == "a01"


def test_positions_in_a_table_are_refused_as_keys(source, tmp_path):
    samples, table = source("a", range(2)), cells(2)
    wdsray.write(expanded(samples, table).map(lambda s: {"cls": s["cell"]}), tmp_path / "side")
    side, scores = wdsray.read(tmp_path / "side"), pd.DataFrame({"key": ["a00#0"], "score": [1]})
    for changed in (table[1:], table[::-1]):
        with pytest.raises(WdsrayError, match="id="):
            len(expanded(samples, changed).attach(side))
        with pytest.raises(WdsrayError, match="id="):
            len(expanded(samples, changed).join(scores, on="key", missing="keep"))
    numbered = table.assign(n=table.groupby("key").cumcount())[1:]
    kept = expanded(samples, numbered, id="n").attach(side).decode()
    assert [sample["cls"] for sample in kept] == numbered["cell"].tolist()


def test_side_shards_of_smaller_chunks_are_refused(source, tmp_path):
    samples = source("a", [6, 6])
    rows = [{"__key__": key, "cls": 1} for key in keys(samples.chunk("json.x", 2))]
    side = wdsray.read(wdsray.write(rows, tmp_path / "side"))
    assert len(samples.chunk("json.x", 2).attach(side)) == 6
    with pytest.raises(WdsrayError, match=r"chunk\(\) does not make.*'a00#2'"):
        len(samples.chunk("json.x", 3).attach(side))


@pytest.mark.parametrize(
    ("ids", "problem"), [([1, 1, 2], "is repeated"), ([1, None, 2], "has no value")]
)
def test_an_id_must_tell_rows_apart(source, ids, problem):
    with pytest.raises(WdsrayError, match=f"id='cell'.*{problem}.*'a00'"):
        expanded(source("a", range(2)), cells(1).assign(cell=ids), id="cell")


def first_of_each(values):
    mask = np.zeros(len(values), bool)
    mask[np.unique(values, return_index=True)[1]] = True
    return mask


@pytest.mark.parametrize("base", [BIG, -BIG, 2**63 + 5])
@pytest.mark.parametrize("joined", [False, True])
def test_large_integers_beside_a_gap_are_exact(source, base, joined):
    values = [base + 2, base + 1, None, base + 2, base, base + 1]
    samples, column = source("a", values), "json.x"
    if joined:
        hashes = pd.array(values, "UInt64" if base > 0 else "Int64")
        table = pd.DataFrame({"key": keys(samples), "x": hashes})
        samples, column = samples.join(table, on="key"), "x"
    assert keys(samples.where(column, lambda x: x == base + 1)) == ["a01", "a05"]
    assert keys(samples.where(column, lambda x: x > base + 1)) == ["a00", "a03"]
    assert keys(samples.where(column, base)) == ["a04"]
    for unique in (first_of_each, lambda x: ~pd.Series(x).duplicated()):
        assert keys(samples.where(column, unique)) == ["a00", "a01", "a02", "a04"]
    assert keys(samples.where(column, lambda x: x == np.unique(x)[1])) == ["a01", "a05"]
    assert samples.metadata(column)[column].dropna().tolist() == [v for v in values if v]
    groups = samples.batch_by(column, missing="drop").plan().groupby("batch")["__key__"]
    assert groups.agg(list).tolist() == [["a00", "a03"], ["a01", "a05"], ["a04"]]


def test_a_computed_column_follows_the_last_digit_of_a_joined_integer(source):
    samples = source("a", range(2))
    for last in (1, 2):
        joined = samples.join(pd.DataFrame({"key": keys(samples), "x": BIG + last}), on="key")
        digits = joined.with_column("digit", lambda sample: sample["x"] - BIG)
        assert digits.metadata("digit")["digit"].tolist() == [last, last]


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, c: mixed(a=a, b=b, c=c),
        lambda a, b, c: mixed(x=mixed(a=a, b=b), c=c).shuffle(),
        lambda a, b, c: mixed(x=mixed(a=a, b=b).take(100), c=c.shuffle()),
    ],
)
def test_a_function_after_a_mix_sees_the_whole_column(source, combine):
    a = source("a", [9, 1, 2, 2]).where("json.x", [1, 2])
    mix = combine(a, source("b", [2, 3, 9, 1]), source("c", [3, 4, 7]).take(2))
    unique = pickle.loads(pickle.dumps(mix.where("json.x", first_of_each)))
    assert keys(unique) == ["a01", "a02", "b01", "b02", "c01"]
    assert keys(mixed(d=source("d", [1, 2]), u=unique, v=unique), "b") == ["b01"] * 2 + ["b02"] * 2
    assert keys(unique.where("json.x", lambda x: x != np.median(x)), "b") == ["b02"]


def test_steps_around_a_function_after_a_mix_see_what_it_keeps(source):
    a, b = source("a", [0, 1, 2, 4]), source("b", [4, 0, 5, 2])
    a = expanded(a, cells(4).query("cell == 4"))
    twice = mixed(a=a, b=b).with_column("twice", lambda s: 2 * json.loads(s["json"])["x"])
    chosen = twice.where("twice", lambda x: first_of_each(x) & (x > 0))
    frame = chosen.with_column("inverse", lambda sample: 1 / sample["twice"]).metadata("inverse")
    assert sorted(frame["inverse"]) == [1 / 10, 1 / 8, 1 / 4, 1 / 2]
    turns = wdsray.mix({"a": a, "b": b}, stop="never").where("json.x", first_of_each).take(10)
    assert turns.metadata()["__source__"].tolist().count("b") == 5


def test_a_late_function_never_leaves_a_computed_column_without_values(source):
    some = source("a", [0, 1] * 20).shuffle().take(10)
    with pytest.raises(WdsrayError, match=r"put with_column\(\) before"):
        len(some.where("json.x", first_of_each).with_column("n", lambda sample: 1))
    first = some.with_column("n", lambda sample: 1).where("json.x", first_of_each)
    assert first.metadata("n")["n"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        (lambda s: s.batch(2).loader(0, 8, "drop", local=True), "tail='drop'.*7 batches.*8 ranks"),
        (lambda s: s.shuffle().batch(15, drop_last=True), "drop_last=true.*none of 14 samples"),
        (lambda s: s.batch_by("json.x", 8, drop_last=True).repeat(), "batch_by.*drop_last"),
        (lambda s: s.where("json.x", lambda x: x > 1).resample().batch(2), r"where\(.*none of 14"),
        (lambda s: s.where("json.x", 7).resample(balance="json.x").batch(2), r"where\(.*none of"),
        (lambda s: s.take(0).batch(2).with_epoch(5), r"take\(0\)"),
        (lambda s: mixed(a=s.take(1), b=s.take(0)).batch(2, drop_last=True), "none of 1 sample"),
        (lambda s: wdsray.mix([s.take(0), s.take(0)]).batch(2), "empty|take"),
        (lambda s: s.resample().batch_by("json.x", 2, groups=3, drop_last=True), "groups=3"),
        (lambda s: s.batch_by("json.x", 2, groups=3, drop_last=True).repeat(), "groups=3"),
    ],
)
@pytest.mark.filterwarnings("ignore::wdsray.errors.WdsrayWarning")
def test_an_empty_epoch_is_an_error_that_names_its_cause(source, steps, named):
    made = steps(source("a", [0, 1] * 7))
    with pytest.raises(WdsrayError, match=named):
        next(iter(made.loader(local=True) if hasattr(made, "loader") else made))


def test_samples_that_a_function_leaves_empty_are_warned_of(source):
    with pytest.warns(WdsrayWarning, match="keeps none of 3 samples"):
        assert list(source("a", range(3)).where("json.x", lambda x: x > 5)) == []


def test_patterns_and_names_that_match_nothing_are_errors(tmp_path):
    plane = image_bytes(np.zeros((2, 2), np.uint8))
    files = [{"__key__": f"r01c01-ch{n}sk1", "png": plane, "json": b"{}"} for n in (1, 2, 3)]
    with pytest.raises(WdsrayError, match=r"key_pattern.*matches no key.*'r01c01-ch1sk1'"):
        len(wdsray.read(write_shards(tmp_path, files, 1), key_pattern=r"_s(?P<site>\d)"))
    with pytest.raises(WdsrayError, match=r"No sample has a value for the column 'json\.x'"):
        wdsray.read(tmp_path).metadata("json.x")
    write_shards(tmp_path, [{"__key__": file["__key__"], "png": plane} for file in files], 1)
    with pytest.raises(WdsrayError, match=r"matches the end of no key.*'r01c01-ch1sk1'"):
        len(wdsray.read(tmp_path, channels=r"-ch(\d+)"))
    [stack] = wdsray.read(tmp_path, channels=r"-ch(\d+)sk1").decode()
    assert stack["png"].shape == (2, 2, 3)


def test_a_name_that_no_source_of_a_mix_has_is_an_error(source):
    a, b = source("a", range(2)), source("b", range(2))
    with pytest.raises(ValueError, match="names 'c', but the sources are 'a', 'b'"):
        mixed(a=a, b=b).where("__source__", ["a", "c"])
    with pytest.raises(WdsrayError, match="field 'jsn': no such field"):
        mixed(a=a, b=b).select("json", "jsn")[0]
    both = mixed(a=a.rename(left="json"), b=b.rename(right="json")).select("left", "right")
    assert [both[n]["left"] is None for n in range(2)] == [False, True]


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 3), (3, 8, 3), (8, 3, 3), (3, 3, 3), (5, 8, 4)])
@pytest.mark.parametrize(("side", "axis"), [("height", 0), ("width", 1)])
def test_an_image_is_chunked_along_the_side_that_is_named(tmp_path, shape, side, axis):
    image = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    samples = wdsray.read(write_shards(tmp_path, [{"__key__": "a", "png": image_bytes(image)}], 1))
    pieces = samples.chunk(f"png.{side}", 2).decode()
    for n, expected in enumerate(np.split(image, range(2, shape[axis], 2), axis)):
        np.testing.assert_array_equal(pieces[n]["png"], expected)


def test_take_goes_on_counting_passes_after_a_change(source):
    samples = source("a", range(40)).shuffle().take(20)
    run = Run(samples.batch(5))
    run.batches(10)
    changed = Run(samples.batch(2), run.state(), adapt=True)
    assert changed.passes() == run.passes() == {"default": 1.25}
    changed.batches(10)
    assert changed.passes() == {"default": 1.75}


def test_a_column_that_changes_after_the_first_batches_is_noticed(source):
    samples = source("a", range(80))

    def grouped(late, size):
        def group(sample):
            n = int(sample["__key__"][1:])
            return n // 2 if n < 60 else 100 + n % late

        return samples.with_column("group", group).batch_by("group", size)

    (run := Run(grouped(10, 2))).batches(33)
    for batches, adapt in ((grouped(5, 2), False), (grouped(5, 2), True), (grouped(5, 4), True)):
        with pytest.raises(WdsrayError, match="has changed"):
            Run(batches, run.state(), adapt)
    rest = Run(grouped(10, 4), run.state(), adapt=True).rest_of_epoch()
    assert sorted(rest) == sorted(run.rest_of_epoch())
