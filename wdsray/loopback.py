"""The environment that keeps a Ray started on this machine on 127.0.0.1."""

from __future__ import annotations

import atexit
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Ray reads these when it is imported, so they must be set before that.
VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}

_confined = False


def private_home(folder: Path) -> Path:
    """Make `folder` a HOME in which Ray does not ask metadata services which cloud it is on."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return folder


def confine() -> None:
    """Make wdsray start a Ray of its own on loopback, should it need one. Call before `import ray`.

    This changes the whole process, so it is for programs to call, not for the library.
    """
    global _confined
    _confined = True
    os.environ.update(VARIABLES)


@contextmanager
def starting() -> Iterator[dict[str, Any]]:
    """Gives options for `ray.init`, which is to be called inside. There are none until `confine`.

    Only Ray's own services get the private HOME. This process and the workers keep the user's,
    where credentials and caches are.
    """
    if not _confined:
        yield {}
        return
    home, private = str(Path.home()), private_home(Path(tempfile.mkdtemp(prefix="wdsray-ray-")))
    atexit.register(shutil.rmtree, private, ignore_errors=True)
    # Both of these are otherwise found through HOME, on which the processes now disagree.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    if "RAY_AUTH_TOKEN_PATH" not in os.environ:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ["HOME"] = str(private)
    try:
        yield {"address": "local", "runtime_env": {"env_vars": {"HOME": home}}}
    finally:
        os.environ["HOME"] = home
