"""The package as users install it."""

import importlib
import os
import shutil
import subprocess
import sys

from tests.support.datasets import numbered, write_shards
from tests.test_docs import PAGES, ROOT, blocks


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_is_light():
    program = "import sys, wdsray; wdsray.read('x').decode().batch(2); print(*sys.modules)"
    assert not {"torch", "ray"} & set(run(sys.executable, "-c", program).split())


def test_every_public_name_exists():
    import wdsray

    assert all(getattr(wdsray, name) for name in wdsray.__all__)


def test_a_wheel_runs_the_readmes_example_away_from_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "wdsray", source / "wdsray", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, source)
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, *tmp_path.glob("*.whl"))
    program = blocks(PAGES[0], "python")[0] + "print(wdsray.__file__)"
    variables = {**os.environ, "PYTHONPATH": str(site)}
    *batches, origin = run(sys.executable, "-c", program, cwd=tmp_path, env=variables).splitlines()
    assert origin.startswith(str(site))
    shape = "torch.Size([20, 32, 32, 3])"
    assert sorted(batches) == [
        f"{e} {{'experiment': {n}}} {shape}" for e in (0, 1) for n in range(5)
    ]


def test_every_module_imports_and_has_a_name_of_its_own():
    files = [path for path in (ROOT / "wdsray").rglob("*.py") if not path.stem.startswith("__")]
    assert len({path.stem for path in files}) == len(files)
    for path in files:  # mypy is told to pass over modules that it cannot find.
        importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))


def test_loading_imports_neither_pandas_nor_ray(tmp_path):
    folder = write_shards(tmp_path, numbered(40), 2)
    program = f"""
import sys, wdsray
samples = wdsray.read({folder!r}).window(16).shuffle().decode().map(lambda _: " ".join(sys.modules))
print(*(batch[-1] for batch in samples.batch(8).loader(format="numpy")), *sys.modules)
"""
    modules = set(run(sys.executable, "-c", program).split())
    assert "pyarrow" in modules and not {"pandas", "ray", "torch"} & modules
