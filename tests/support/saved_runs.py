"""Runs whose states, and the batches that follow them, are pinned in stored/states-2.json.

The file was made by running this module under the last release that wrote version 2, so it uses the
public API only. stored/states-3.json holds the `saved_state` of the same runs in version 3.
"""

import json
import warnings
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np
import pandas as pd

import wdsray

STORED = Path(__file__).parents[1] / "stored"
PINNED = STORED / "states-2.json"

ONCE_EACH = "all_exhausted_without_replacement"


def table():
    numbers = np.arange(36)
    columns = {"group": numbers % 4, "tokens": 1 + numbers * 5 % 9, "dose, uM": numbers / 4}
    roles = np.where(numbers % 3 == 0, "negcon", "treated")
    return pd.DataFrame({"key": [f"s{n:02d}" for n in numbers], "role": roles, **columns})


def read(shards="*.tar"):
    return wdsray.read(STORED / "media" / shards).select("cls", "json").join(table(), on="key")


def tokens(sample):
    return {"ids": np.arange(sample["tokens"])}


def pairs(frame):
    return np.random.permutation(len(frame))[:20].reshape(-1, 2)


def halves(samples):
    return samples.split({"a": 1, "b": 1}, seed=1)


def runs():
    """For each run, the pipelines that it follows in turn, for two steps each."""
    s, first, second = read(), read("0.tar"), read("1.tar")
    mixed, packed = s.shuffle(seed=2), s.shuffle().map(tokens)
    plain = wdsray.read(STORED / "media")
    texts = plain.select("json")
    doubled = pd.concat([table(), table()[:9]])
    ramp = wdsray.Schedule({0: [1, 1], 40: [1, 4]}, ramp=True)
    quota = ("role", {"negcon": 1})
    nested = {"x": wdsray.mix(halves(first), [2, 1], "all_exhausted"), "y": second}
    tasks = {"x": first.batch(4), "y": second.shuffle().batch_by("group", 3)}
    named = plain.rename(label="cls").decode().to_tuple("label", "json")
    return {
        "batch": [s.batch(5, drop_last=True)],
        "shuffle": [mixed.batch(4)],
        "window": [s.window(12, run=3).shuffle().batch(4)],
        "resample": [s.resample(seed=1, missing="drop").batch(4).with_epoch(6)],
        "balance": [s.resample(balance=["group", "role"], missing="keep").take(30).batch(4)],
        "repeat": [mixed.repeat(2).batch(7)],
        "endless": [s.repeat().batch(7)],
        "take": [s.take(30).shuffle().batch(4).take(5)],
        "with_epoch": [mixed.with_epoch(15).batch(4)],
        "where": [mixed.where("group", [0, 2, 3]).where("tokens", lambda n: n > 1).batch(3)],
        "late where": [mixed.take(30).where("group", [0, 2, 3]).batch(3)],
        "long where": [mixed.where("tokens", range(2, 900)).batch(3)],
        "split": [mixed.split({"a": 2, "b": 1}, by="tokens")["a"].batch(3)],
        "expand": [texts.join(doubled, {"__key__": "key"}, duplicates="expand").batch(6)],
        "attach": [
            wdsray.read(STORED / "media" / "0.tar").attach(sides(), missing="keep").batch(4)
        ],
        "with_column": [mixed.with_column("n", lambda s: len(s["json"]) % 3).batch_by("n", 4)],
        "chunk": [texts.chunk("json.nbytes", 9, overlap=1, fields="json").shuffle().batch(9)],
        "content": [named.map(tuple).filter(bool).batch(4).map_batches(lambda batch: batch)],
        "whole groups": [mixed.batch_by(["group", "role"])],
        "pieces": [s.window(12).shuffle().batch_by("group", 3, True, missing="drop")],
        "even": [mixed.batch_by("group", 4, even=True, together=True)],
        "groups": [mixed.batch_by("group", 2, groups=2)],
        "quota": [mixed.batch_by("group", 4, quota=quota)],
        "lengths": [mixed.batch_by_length("tokens", 24, max_size=6)],
        "packed": [packed.batch_packed("tokens", 12, 2)],
        "packed and split": [packed.batch_packed("tokens", 11, 2, split=True)],
        "sampler": [s.batch_with(pairs, "group", seed=5)],
        "sampler with keys": [s.batch_with([[3, 1], [0], [2, 1], [1]], keys=table()["key"])],
        "mix": [wdsray.mix(halves(s), [3, 1], "all_exhausted", seed=6).shuffle().batch(6)],
        "once each": [wdsray.mix({"p": first, "q": second}, stop=ONCE_EACH).shuffle().batch(4)],
        "mix of batches": [wdsray.mix(tasks, max_passes={"x": 1.5}).repeat(2)],
        "nested mix": [wdsray.mix(nested, stop="never").window(8).batch(5).with_epoch(4)],
        "schedule": [wdsray.mix(halves(mixed), ramp, "never").batch(5)],
        "weigh_by": [wdsray.mix([first, second], [1, 2], weigh_by="tokens").batch(4)],
        "changed batches": [
            second.shuffle().batch(3),
            mixed.batch_by("group", 2, missing="keep"),
            s.window(8, run=2).shuffle(seed=1).batch_by_length("tokens", 20),
            packed.batch_packed("tokens", 7, split=True),
            packed.batch_packed("tokens", 10, 2, split=True),
        ],
        "changed epochs": [
            mixed.batch(2).take(9),
            mixed.repeat(2).batch(3).with_epoch(11),
            s.resample(balance="group").batch(2).take(12),
            mixed.with_epoch(30).batch_by("group", 2, groups=2),
        ],
        "changed mixes": [
            first.shuffle().batch(2),
            wdsray.mix([second, first], [1, 2], ONCE_EACH).shuffle().batch(3),
            wdsray.mix({"p": first, "q": second}, ramp, "all_exhausted").batch(2),
            wdsray.mix({"p": first, "q": second}, max_passes=[1, 2], weigh_by="tokens").batch(2),
            wdsray.mix(tasks, [1, 2]),
        ],
    }


def sides():
    """Shards with another field, and a key that the samples lack."""
    return wdsray.read(STORED / "part-000.tar").select("txt")


def next_change():
    """The pipeline that every saved state is also adapted to."""
    return wdsray.mix({"old": read().shuffle(seed=9), "new": sides()}, [9, 1], ONCE_EACH).batch(5)


def following(loader, count=12):
    """The keys of the loader's next batches, across the ends of epochs."""
    batches = islice(chain.from_iterable(repeat(loader, count)), count)
    return [f"{loader.info.epoch}: {' '.join(loader.info.keys)}" for _ in batches]


def loaded(batches, state=None, adapt=False):
    loader = batches.loader(local=True, format="numpy")
    if state is not None:
        loader.load_state_dict(state, adapt=adapt)
    return loader


def saved_state(pipelines):
    state = None
    for batches in pipelines:
        loader = loaded(batches, state, adapt=True)
        following(loader, 2)
        state = loader.state_dict()
    return state


def _pinned(pipelines):
    state = saved_state(pipelines)
    found = {"state": state, "batches": following(loaded(pipelines[-1], state))}
    try:
        return found | {"adapted": following(loaded(next_change(), state, adapt=True))}
    except wdsray.WdsrayError:
        return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    found = {name: _pinned(pipelines) for name, pipelines in runs().items()}
    PINNED.write_text(json.dumps(found | pinned, indent=1) + "\n")
