"""The history of a state of version 1, which has only its steps' texts and one digest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

from wdsray.common.hashing import digest
from wdsray.plan.order import UNMIXED
from wdsray.resume.build import Start
from wdsray.resume.history import History
from wdsray.resume.outline import STEPS, CannotAdapt, Outline, arguments, below, name_of
from wdsray.resume.survey import Survey

_FILTERS = ("where", "split", "join")
_FIX = (
    "load it into the pipeline that saved it, and adapt the state that this loader then gives "
    "with state_dict()"
)


def history_of(state: Mapping[str, Any], survey: Survey) -> History:
    """Raises CannotAdapt unless all of its reads are still there, with their shards and filters."""
    lines = list(state["steps"])
    if digest("\n".join(lines), 8) != state["steps_digest"]:
        raise CannotAdapt("it has version 1, and its steps were too long to be kept whole", _FIX)
    outline = _outline(lines, "", survey)
    leaves = dict(zip(survey.supplies, survey.metadata.leaves, strict=True))
    digests = (leaves[name].catalog.summary.digest for name in outline.reads())
    if digest("".join(digests), 8) != state["shards"]["digest"]:
        raise CannotAdapt("it has version 1, which does not say which shards it had", _FIX)
    return History(lines, outline, Start())


def _outline(lines: list[str], path: str, survey: Survey) -> Outline:
    mixes = [place for place, line in enumerate(lines) if line.startswith("mix(")]
    if mixes:
        place = mixes[-1]
        [weights], _ = arguments(lines[place])
        sources = {n: _outline(_within(lines, n), below(path, n), survey) for n in weights}
        return Outline(lines[place + 1 :], mix=lines[place], sources=sources)
    name, steps = path or UNMIXED, list(_plan_steps(lines))
    if name not in survey.supplies:
        raise CannotAdapt(f"it has version 1, which does not say how large {name!r} was", _FIX)
    if (filters := _leading(steps)) != survey.supplies[name].filters:
        raise CannotAdapt(f"it has version 1, and the filters of {name!r} have changed", _FIX)
    return Outline(steps[len(filters) :], survey.supplies[name].shards)


def _within(lines: list[str], name: str) -> list[str]:
    return [line.removeprefix(f"{name}: ") for line in lines if line.startswith(f"{name}: ")]


def _plan_steps(lines: list[str]) -> Iterator[str]:
    return (line for line in lines if name_of(line) in (*STEPS, *_FILTERS, "batch_with"))


def _leading(steps: list[str]) -> list[str]:
    return list(takewhile(lambda step: name_of(step) in (*_FILTERS, "take"), steps))
