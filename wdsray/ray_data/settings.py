"""Every setting of Ray Data that wdsray changes, by its path from a `DataContext`."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

# For a Dataset that the user gets, if they have asked for an order; and for a write's input.
ORDERED = {"execution_options.preserve_order": True}

# For executions that run behind the user's back.
BACKGROUND: dict[str, Any] = {
    "enable_progress_bars": False,
    "print_on_execution_start": False,
    "memory_usage_poll_interval_s": None,
    "issue_detectors_config.detectors": [],
    "max_errored_blocks": 0,
}

# For a loader's execution, which has a process of its own.
LOADER = {
    # Hand each block over at once, and wait for as long as the trainer likes.
    "target_max_block_size": 1,
    "execution_no_progress_timeout_s": -1,
    # The rank bounds the memory, by the requests that it grants. Ray Data's own budget would give
    # a rank no CPU when ranks outnumber them, and submit a task only once a CPU has gone idle.
    "op_resource_reservation_enabled": False,
    "downstream_capacity_backpressure_ratio": None,
}

# A list that background executions add a callback to, by which they can be cancelled.
CALLBACKS = "custom_execution_callback_classes"


def apply(context: Any, settings: Mapping[str, Any]) -> None:
    """Raises AttributeError for a setting that this version of Ray lacks."""
    for path, value in settings.items():
        attrgetter(path)(context)
        holder, _, name = path.rpartition(".")
        setattr(attrgetter(holder)(context) if holder else context, name, value)
