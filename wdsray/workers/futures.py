"""What the two kinds of pool have in common."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from wdsray.errors import WdsrayError


class WorkerDied(WdsrayError):
    """A worker crashed, exited or was killed before it finished a task."""


def then(
    source: Future[Any],
    convert: Callable[[Future[Any]], Any],
    cancel: Callable[[], object],
) -> Future[Any]:
    """The future of `convert(source)`, which may give a future too. Cancelling calls `cancel`."""
    target = Future[Any]()
    target.add_done_callback(lambda done: done.cancelled() and cancel())
    source.add_done_callback(partial(_finish, [(target, convert)]))
    return target


def _finish(
    link: list[tuple[Future[Any], Callable[[Future[Any]], Any]]], done: Future[Any]
) -> None:
    """It empties `link`, or a reference cycle would keep the result in memory."""
    target, convert = link.pop()
    with suppress(InvalidStateError):  # It was cancelled meanwhile.
        try:
            value = None if target.cancelled() else convert(done)
        except Exception as error:
            return target.set_exception(error)
        if isinstance(value, Future):
            value.add_done_callback(partial(_finish, [(target, Future.result)]))
        else:
            target.set_result(value)


def pickled(value: Any, dumps: Callable[[Any], bytes]) -> bytes:
    """A pool's state, with an error for the user if one of their functions is in the way."""
    try:
        return dumps(value)
    except Exception as error:
        raise WdsrayError(
            f"A function of the pipeline cannot be sent to the workers: {error}.\nFix: open "
            "files, locks and connections inside the function, not around it"
        ) from None
