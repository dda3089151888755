"""The environment that keeps a Ray started on this machine on 127.0.0.1."""

from pathlib import Path

# Ray reads these when it is imported, so they must be set before that.
VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def private_home(folder: Path) -> Path:
    """Make `folder` a HOME in which Ray does not ask metadata services which cloud it is on."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return folder
