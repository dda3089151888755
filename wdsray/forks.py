"""Tells a forked child from its parent, whose connection to Ray the child cannot use."""

import os
import sys

inherited_ray = False


def _note_fork() -> None:
    global inherited_ray
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", bool)
    inherited_ray = is_initialized()


os.register_at_fork(after_in_child=_note_fork)
