"""A loader's saved state: a position, and what pins the order that it is a position in.

Version 2 adds `history`, with which a run can go on after its pipeline has changed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

from wdsray.common.hashing import digest
from wdsray.errors import WdsrayError, warn
from wdsray.pipeline.planner import Planner, probe
from wdsray.plan.order import Order
from wdsray.plan.ranks import Position
from wdsray.resume import report, upgrade
from wdsray.resume.build import Start
from wdsray.resume.history import Continued, History, change
from wdsray.resume.survey import Survey

FORMAT = 2

# Steps are kept as text only to say what differs; their digest decides.
_STEP_BYTES = 1200
_LINE_CHARACTERS = 100

_OTHER_BATCHES = "the batches differ, so a sampler, a where() function or a column has changed"

_unchanged_runs: WeakKeyDictionary[Planner, tuple[Order, History]] = WeakKeyDictionary()


def identity(planner: Planner) -> dict[str, Any]:
    """The shards' contents and the steps, but not where the shards lie or how many ranks read."""
    catalogs = [catalog for leaf in planner.metadata.leaves for catalog in leaf.catalogs]
    lines = planner.pipeline.describe()
    shown = [line[:_LINE_CHARACTERS] for line in lines]
    while len(json.dumps(shown)) > _STEP_BYTES:
        del shown[0]
    return {
        "shards": {
            "count": sum(len(catalog.shards) for catalog in catalogs),
            "samples": sum(map(len, catalogs)),
            "digest": digest("".join(catalog.summary.digest for catalog in catalogs), 8),
        },
        "steps": shown,
        "steps_digest": digest("\n".join(lines), 8),
    }


def _unchanged(planner: Planner) -> tuple[Order, History]:
    """The order and history of a run that has never changed. The survey is too large to keep."""
    if planner not in _unchanged_runs:
        with planner.lock:
            survey = Survey(planner.pipeline, planner.metadata, planner.order)
        _unchanged_runs[planner] = survey.plain, History(survey.lines, survey.outline, Start())
    return _unchanged_runs[planner]


def save(planner: Planner, position: Position) -> dict[str, Any]:
    order = planner.order
    history = order.history if isinstance(order, Continued) else _unchanged(planner)[1]
    pins = {**identity(planner), "order": planner.probe(position.epoch)}
    return {"format": FORMAT, **asdict(position), **pins, "history": history.text}


def resume(planner: Planner, state: Any, adapt: bool) -> tuple[Position, list[str]]:
    """Put the planner on a state's plan, and return the position there and what has changed.

    Raises WdsrayError, with the planner as it was, if the run cannot go on from the state.
    """
    position, old, found = _read(planner, state)
    if found and not adapt:
        raise _foreign(found, position, "pass adapt=True to go on in each source's pass, ")
    order, new = _unchanged(planner)
    survey = cache(partial(Survey, planner.pipeline, planner.metadata, order))
    again: list[str] = []
    with planner.lock:
        if old is None:
            old = upgrade.history_of(state, survey()) if found else new
        if old.outline == new.outline:
            new = replace(old, lines=new.lines)
            order = Continued(new, survey()) if old.start.changes else order
            if probe(order, position.epoch) != state["order"]:
                raise _foreign(_OTHER_BATCHES, position)
        elif adapt:
            order, again = change(old, survey(), position.epoch, position.batch, state["order"])
            new, position = order.history, replace(position, batch=0)
        else:
            raise _foreign(_OTHER_BATCHES, position)
    if changes := report.changes(old, new, again):
        warn("\n  ".join(["The run goes on with another pipeline:", *changes]))
    planner.follow(order)
    return position, changes


def _read(planner: Planner, state: Any) -> tuple[Position, History | None, str | None]:
    """A state's position and history, and how its shards and steps differ from the planner's."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise WdsrayError(f"This is no loader state: {state!r:.80}. Pass what state_dict() gave")
    if state["format"] not in (1, FORMAT):
        raise WdsrayError(
            f"The state has format {state['format']!r}, and this wdsray reads up to {FORMAT}: "
            "upgrade it"
        )
    try:
        position = Position(state["epoch"], state["step"], state["batch"])
        if not all(type(number) is int and number >= 0 for number in asdict(position).values()):
            raise TypeError(position)
        history = History.from_text(state["history"]) if state["format"] > 1 else None
        ours = {**identity(planner), "order": state["order"]}
        return position, history, difference(state, ours, "the state", "this loader")
    except (KeyError, TypeError, ValueError) as error:
        raise WdsrayError(f"The state is damaged, at {error}") from None


def _foreign(found: str, position: Position, other_fix: str = "") -> WdsrayError:
    return WdsrayError(
        f"The state is from another pipeline: {found}.\nFix: resume with the same shards and "
        f"steps, {other_fix}or start an epoch afresh with loader.set_epoch({position.epoch})"
    )


def difference(a: Mapping[str, Any], b: Mapping[str, Any], first: str, second: str) -> str | None:
    """What differs between the plans that two states belong to, in words."""
    found = []
    if a["shards"] != b["shards"]:
        ours, theirs = (
            "{count:,} shards of {samples:,} samples".format(**s["shards"]) for s in (a, b)
        )
        alike = "as many, but with other contents or in another order"
        found.append(f"{first} has {ours}, and {second} {alike if ours == theirs else theirs}")
    if a["steps_digest"] != b["steps_digest"]:
        only = [
            [line for line in x["steps"] if line not in y["steps"]] for x, y in ((a, b), (b, a))
        ]
        pairs = zip_longest(*only, fillvalue="nothing")
        changes = [f"{first} has {ours} where {second} has {theirs}" for ours, theirs in pairs]
        found += changes or ["the steps differ in their order or in a long argument"]
    if not found and a["order"] != b["order"]:
        found.append(_OTHER_BATCHES)
    return "; ".join(found) or None
