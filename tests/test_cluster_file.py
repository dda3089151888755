"""cluster.yaml and rayjob.yaml, as far as they can be checked without a cloud."""

import json
import re
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

ROOT = Path(__file__).parents[1]
CLUSTER = yaml.safe_load((ROOT / "cluster.yaml").read_text())
NODES = CLUSTER["available_node_types"]


def test_it_is_valid_under_rays_schema():
    schema = json.loads((files("ray") / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(CLUSTER, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**CLUSTER, "setup_comands": []}, schema)


def test_the_head_runs_no_tasks_and_readers_are_labelled_spot_nodes():
    assert NODES[CLUSTER["head_node_type"]]["resources"] == {"CPU": 0}
    by_role = {node["labels"]["role"]: node for node in NODES.values()}
    reader, trainer = by_role["reader"], by_role["trainer"]
    assert reader["node_config"]["InstanceMarketOptions"]["MarketType"] == "spot"
    assert reader["min_workers"] < reader["max_workers"] and "GPU" not in reader["resources"]
    assert trainer["resources"]["GPU"] and "InstanceMarketOptions" not in trainer["node_config"]
    assert reader["max_workers"] + trainer["max_workers"] <= CLUSTER["max_workers"]


def test_set_up_installs_the_mounted_checkout_with_every_version_pinned():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    commands = "\n".join(CLUSTER["setup_commands"])
    folder, extra = re.search(r'install .*"\$HOME/(\w+)\[(\w+)\]"', commands).groups()
    assert (ROOT / CLUSTER["file_mounts"][f"~/{folder}"]).resolve() == ROOT.resolve()
    assert extra in project["optional-dependencies"]
    assert f"--constraint ~/{folder}/constraints.txt" in commands
    assert re.search(r"venv --python 3\.\d+\.\d+ ", commands)


def test_the_ray_job_describes_the_same_nodes_to_rays_autoscaler():
    job = yaml.safe_load((ROOT / "rayjob.yaml").read_text())["spec"]
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": job["rayClusterSpec"]}
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    by_role = {group["labels"]["role"]: group for group in groups.values()}
    assert by_role.keys() == NODES.keys() and by_role["head"]["resources"]["CPU"] == 0
    for role in ("reader", "trainer"):
        assert by_role[role]["max_workers"] == NODES[role]["max_workers"]
        assert by_role[role]["resources"].get("GPU") == NODES[role]["resources"].get("GPU")
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in pins
    assert (ROOT / job["entrypoint"].split()[1].removeprefix("/opt/wdsray/")).is_file()
