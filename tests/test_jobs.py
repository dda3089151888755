"""Each of jobs/, through the Jobs API of a head on loopback."""

import json
import os
import sys
import time
from pathlib import Path

import yaml

from tests.support.datasets import screen, write_shards

ROOT = Path(__file__).parents[1]


def test_the_jobs_index_preprocess_and_train(no_cluster, tmp_path, monkeypatch):
    import ray
    from ray.job_submission import JobStatus, JobSubmissionClient

    # As on a node that cluster.yaml has set up, `python` is the one that has the dependencies.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    head = ray.init(
        num_cpus=2,
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=0,
        labels={"role": "reader"},
        object_store_memory=256 << 20,
    )
    client, ran = JobSubmissionClient(f"http://{head.dashboard_url}"), set()
    monkeypatch.chdir(ROOT)

    def submit(job, options):
        environment = yaml.safe_load((ROOT / "jobs/runtime_env.yaml").read_text())
        ran.add(job)
        return client.submit_job(entrypoint=f"python jobs/{job} {options}", runtime_env=environment)

    def finish(name):
        while not client.get_job_status(name).is_terminal():
            time.sleep(0.2)
        assert client.get_job_status(name) == JobStatus.SUCCEEDED, client.get_job_logs(name)
        return client.get_job_logs(name)

    wells, index, small = write_shards(tmp_path / "in", screen(), 3), tmp_path / "i", tmp_path / "o"
    readers, report = "--reader-label role=reader", tmp_path / "i.json"
    # A job spends most of its time starting processes one after another, so these two overlap.
    first = submit("index.py", f"{wells} --index-dir {index} -c json.experiment --json >{report}")
    finish(submit("preprocess.py", f"{wells} {small} --resize 4 --max-samples 50 {readers}"))
    finish(first)
    assert json.loads(report.read_text())["samples"] == 99
    assert len(list(index.glob("*.column"))) == 3
    assert len(list(small.glob("*.tar"))) == 2

    short = f"--epochs 1 --workers 2 --storage {tmp_path}/runs"
    logs = finish(submit("train.py", f"--shards {small} {short} {readers}"))
    assert "Accuracy on held-out" in logs and "RayDeprecationWarning" not in logs
    assert len(list(tmp_path.glob("runs/*/checkpoint_*/loader.json"))) == 1
    assert ran == {path.name for path in (ROOT / "jobs").glob("*.py")}
