"""Runs a function on Ray Train workers, quietly, and within two cores."""

# ruff: noqa: E402

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Ray reads these when it is imported, so import this module first. They stop it from doubling each
# line that a worker prints, and hide notices that are harmless here.
NOTICES = [
    "Reporting training result",
    "State API may be temporarily unavailable",  # There is no dashboard.
    "'PreemptionWatcher' .* has constructor arguments",
    "hostname of the client socket",
    "worker processes have been started",
]
os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "|".join(NOTICES))
os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")

import ray
import ray.cloudpickle
import ray.data
from ray.train import CheckpointConfig, FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from toy_data import CACHE

import wdsray


def connect() -> None:
    """Join the Ray at RAY_ADDRESS, or start one."""
    if not ray.is_initialized():
        ray.init(include_dashboard=False, logging_level=logging.WARNING)
    ray.data.DataContext.get_current().enable_progress_bars = False


def fit(
    loop: Callable[..., None],
    *arguments: Any,
    datasets: dict[str, ray.data.Dataset] | None = None,
    workers: int = 2,
    gpu: bool = False,
    storage: str | None = None,
    restarts: int = 0,
) -> dict[str, Any]:
    """Call `loop(*arguments)` on each worker, and return the metrics of the last checkpoint."""
    connect()
    # Send the example's code along, since other nodes may be unable to import it.
    ray.cloudpickle.register_pickle_by_value(sys.modules[loop.__module__])
    storage = storage or str(CACHE / "runs")

    def quietly() -> None:
        logging.getLogger("ray.data").setLevel(logging.ERROR)  # It announces every epoch.
        loop(*arguments)

    trainer = TorchTrainer(
        quietly,
        datasets=datasets,
        dataset_config=wdsray.train.DataConfig(),
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu=gpu,
            # Two trainers with a whole CPU each would leave none of two for reading.
            resources_per_worker={"CPU": 0.5, "GPU": int(gpu)},
        ),
        run_config=RunConfig(
            storage_path=storage if "://" in storage else str(Path(storage).resolve()),
            checkpoint_config=CheckpointConfig(num_to_keep=1),
            failure_config=FailureConfig(max_failures=restarts),
            logging_config=LoggingConfig(log_level="WARNING"),
        ),
    )
    return trainer.fit().metrics
