"""cluster.yaml, as far as it can be checked without a cloud."""

import json
import re
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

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


def test_set_up_installs_the_mounted_checkout_and_a_ray_that_it_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    commands = "\n".join(CLUSTER["setup_commands"])
    folder, extra = re.search(r'install .*"\$HOME/(\w+)\[(\w+)\]"', commands).groups()
    assert (ROOT / CLUSTER["file_mounts"][f"~/{folder}"]).resolve() == ROOT.resolve()
    assert extra in project["optional-dependencies"]
    [ray] = [r for r in map(Requirement, project["dependencies"]) if r.name == "ray"]
    assert re.search(r"ray\[default\]==([\d.]+)", commands)[1] in ray.specifier
