"""Keeps every test on 127.0.0.1 and out of the user's caches, and shares one Ray."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import loopback

_HOME = loopback.private_home(Path(tempfile.mkdtemp(prefix="wdsray-tests-")))
atexit.register(shutil.rmtree, _HOME, ignore_errors=True)
os.environ.update(
    loopback.VARIABLES,
    HOME=str(_HOME),
    WDSRAY_CACHE_DIR=str(_HOME / "cache"),
    RAY_TMPDIR=str(_HOME),  # So that no test finds a cluster that was started for something else.
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5",
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # One more process for each start of the workers.
    RAY_TRAIN_METRICS_ENABLED="0",
    RAY_worker_niceness="0",  # The tests that use Ray take longest, so they must not give way.
    # Ray tells every program on the shared cluster this, on standard output.
    RAY_DEDUP_LOGS_SKIP_REGEX="worker processes have been started",
    # Reports for the dashboard would keep dozens of idle workers busy.
    RAY_enable_metrics_collection="0",
    RAY_task_events_report_interval_ms="0",
    RAY_health_check_period_ms="500",
    # A worker takes seconds to import what it needs, so keep those that have.
    RAY_idle_worker_killing_time_threshold_ms="900000",
)
os.environ.pop("RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Ray's workers import the test modules whose functions they are sent.
_TESTS = Path(__file__).parent
_PATH = [str(_TESTS.parent), str(_TESTS / "support" / "site"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATH))
os.environ["WDSRAY_TEST_STORED"] = str(_TESTS / "stored")

_SESSION = "wdsray.workers.ray_core.session"

# Properties get the same examples in every run, however slow the machine is.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def cluster():
    """The Ray that tests share. Its address is also in RAY_ADDRESS, for programs they start."""
    import ray

    if not ray.is_initialized():
        context = ray.init(num_cpus=2, include_dashboard=False, object_store_memory=2 << 30)
        os.environ["RAY_ADDRESS"] = context.address_info["gcs_address"]
    return os.environ["RAY_ADDRESS"]


@pytest.fixture(scope="module")
def no_cluster():
    """For a test that starts a Ray of its own. These tests run last."""
    import ray

    ray.shutdown()
    os.environ.pop("RAY_ADDRESS", None)
    yield
    ray.shutdown()


@pytest.fixture(params=["pool", "ray"])
def workers(request):
    """Runs a test on this machine's process pool, and again on Ray."""
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


def uses_ray(item):
    on_ray = hasattr(item, "callspec") and item.callspec.params.get("workers") == "ray"
    return on_ray or bool({"cluster", "no_cluster"} & set(item.fixturenames))


@pytest.fixture(autouse=True)
def _ray_only_if_asked_for(request, monkeypatch):
    """Other tests neither see the shared Ray nor start one."""
    if not uses_ray(request.node):
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setattr(f"{_SESSION}.is_running", lambda: False)
        monkeypatch.setattr(f"{_SESSION}.connect", lambda: pytest.fail("Ask for `cluster`."))


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the marks.
def pytest_collection_modifyitems(items):
    """One process runs all the tests that use Ray, so that only one Ray is up at a time."""
    for item in filter(uses_ray, items):
        item.add_marker(pytest.mark.xdist_group("ray"))
    items.sort(key=lambda item: "no_cluster" in item.fixturenames)
