"""Ray Tune's trials, which by default hold every CPU between them."""

import time

from ray import tune

import wdsray
from tests.support.datasets import numbered, write_shards


def test_two_trials_at_default_resources_both_finish(cluster, tmp_path):
    batches = wdsray.read(write_shards(tmp_path / "data", numbered(20), 2)).decode().batch(5)

    def trial(config):
        (tmp_path / f"began-{config['n']}").touch()
        while len(list(tmp_path.glob("began-*"))) < 2:
            time.sleep(0.1)
        return {"total": sum(int(batch["cls"].sum()) for batch in batches.loader(format="numpy"))}

    run = tune.RunConfig(storage_path=str(tmp_path / "runs"), verbose=0)
    results = tune.Tuner(trial, param_space={"n": tune.grid_search([0, 1])}, run_config=run).fit()
    assert [result.metrics["total"] for result in results] == [190, 190]
