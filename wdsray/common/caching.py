"""`functools.cached_property`, as it is from Python 3.12 on."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """It takes no lock.

    In Python 3.11 all instances of a class share one. A worker that was forked while another thread
    held it would wait for ever.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        vars(self)["lock"] = nullcontext()
