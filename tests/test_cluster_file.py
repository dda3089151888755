"""The cluster files, as far as they can be checked without a cloud."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.resources import files

import jsonschema
import pytest
import yaml
from ray._private.runtime_env.packaging import create_package

import wdsray
from tests.support.autoscaler import CLUSTER, JOB, ON_KUBERNETES, ROOT, launches, request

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
    folder, extra = re.search(r'--editable "\$HOME/([\w-]+)\[(\w+)\]"', commands).groups()
    assert folder != "wdsray"  # From ~, that would be imported as an empty package.
    assert (ROOT / CLUSTER["file_mounts"][f"~/{folder}"]).resolve() == ROOT.resolve()
    assert extra in project["optional-dependencies"]
    assert f"--constraint ~/{folder}/constraints.txt" in commands
    assert re.search(r"venv --python 3\.\d+\.\d+ ", commands)


def test_the_ray_job_describes_the_same_nodes_to_rays_autoscaler():
    groups = ON_KUBERNETES["available_node_types"]
    by_role = {group["labels"]["role"]: group for group in groups.values()}
    assert by_role.keys() == NODES.keys() and by_role["head"]["resources"]["CPU"] == 0
    for role in ("reader", "trainer"):
        assert by_role[role]["max_workers"] == NODES[role]["max_workers"]
        assert by_role[role]["resources"].get("GPU") == NODES[role]["resources"].get("GPU")
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    assert f"ray=={JOB['rayClusterSpec']['rayVersion']}" in pins
    assert (ROOT / JOB["entrypoint"].split()[1].removeprefix("/opt/wdsray/")).is_file()


@pytest.mark.parametrize("config", [CLUSTER, ON_KUBERNETES], ids=["aws", "kubernetes"])
def test_however_many_read_tasks_wait_only_readers_are_launched(config):
    def launched(readers):
        return launches(config, [request(readers.demand(), readers.labels())] * 1000)

    assert launched(wdsray.Readers()) == {"reader": 20}
    assert launched(wdsray.Readers(resources={"GPU": 1})) == {"trainer": 4}
    anywhere = wdsray.Readers(label_selector={"role": "in(reader,trainer)"})
    assert launched(anywhere) == {"reader": 20, "trainer": 4}


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs a compiler")
def test_the_image_builds_the_extensions_where_workers_import_from(tmp_path, monkeypatch):
    steps = [shlex.split(line, True) for line in (ROOT / "jobs/Dockerfile").open()]
    for *names, target in (step[1:] for step in steps if step[:1] == ["COPY"]):
        for source in map(ROOT.joinpath, names):
            if source.is_dir():
                shutil.copytree(source, tmp_path / target, ignore=shutil.ignore_patterns("*.so"))
            else:
                shutil.copy(source, tmp_path / target)
    install, check = (step[1:] for step in steps if step[:1] == ["RUN"])

    # What pip has setuptools do. The dependencies are here already.
    hook = "build_editable" if "--editable" in install else "build_wheel"
    build = f"from setuptools import build_meta; build_meta.{hook}('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    built = {path.name.partition(".")[0] for path in tmp_path.glob("wdsray/media/*.so")}
    assert built == {path.stem for path in ROOT.glob("wdsray/media/csrc/*.c")}
    assert all(name in check[-1] and name in CLUSTER["setup_commands"][-2] for name in built)


def test_a_job_brings_no_copy_of_the_package_that_would_hide_the_extensions(tmp_path):
    environment = yaml.safe_load((ROOT / "jobs/runtime_env.yaml").read_text())
    folder, package = str(ROOT / environment["working_dir"]), tmp_path / "job.zip"
    create_package(folder, package, include_gitignore=True, excludes=environment["excludes"])
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(package).namelist()}
    assert {"jobs", "examples"} <= tops and "wdsray" not in tops
