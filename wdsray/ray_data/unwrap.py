"""Takes Ray's wrapping off what a task raised."""

from __future__ import annotations

import re

from ray.exceptions import RayTaskError

from wdsray.errors import WdsrayError


def unwrap(error: BaseException) -> BaseException:
    """One of our errors as it was raised. Another one gets Ray's account of it as a note."""
    task, cause = None, error
    while cause is not None:
        if isinstance(cause, RayTaskError):
            task, cause = cause, cause.cause
        elif isinstance(cause, WdsrayError):
            return cause.with_traceback(None)
        else:
            cause = cause.__cause__  # type: ignore[assignment]
    if task is None:
        return error
    text = re.sub(r".*ray::.*\n", "", str(task))  # The line that names Ray's task and process.
    lines = text.partition("\nThe above exception")[0].strip().splitlines()
    problem = next((line for line in reversed(lines) if line[:1].isalpha()), repr(task.cause))
    plain = WdsrayError(f"The Dataset raised {problem}")
    plain.add_note("\n".join(["It was raised here:", *lines[-12:]]))
    return plain
