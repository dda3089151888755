"""A loader's saved state: a position, and digests that pin the order that it is a position in.

Its `history` holds the steps as data. With that, a run can go on after its pipeline has changed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from copy import deepcopy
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
from wdsray.plan.tree import Start
from wdsray.resume import adapt as adapting
from wdsray.resume.history import Continued, History, SavedStep, unpacked
from wdsray.resume.migration import Migration
from wdsray.resume.outline import Current

FORMAT = 3

# The steps' texts are kept only to say what differs; the digest of their records decides.
_STEP_BYTES = 1200
_LINE_CHARACTERS = 100

_OTHER_BATCHES = "the batches differ, so a sampler, a where() function or a column has changed"
_OTHER_ROWS = "the samples have other rows in a joined table"

_fresh_runs: WeakKeyDictionary[Planner, tuple[dict[str, Any], History]] = WeakKeyDictionary()


def save(planner: Planner, position: Position) -> dict[str, Any]:
    """The state at a position, as plain JSON values."""
    (pins, history), order, batch = _fresh(planner), planner.order, position.batch
    history = order.history if isinstance(order, Continued) else history
    with planner.lock:
        finished = batch > 0 and order.length(position.epoch, batch + 1) <= batch
    where = {**asdict(position), "finished": bool(finished), "order": planner.probe(position.epoch)}
    return {"format": FORMAT, **where, **deepcopy(pins), "history": history.text}


def resume(planner: Planner, state: Any, adapt: bool) -> tuple[Position, list[str]]:
    """Put the planner on a state's plan, and return the position there and what has changed.

    Raises WdsrayError, with the planner as it was, if the run cannot go on from the state.
    """
    (pins, fresh), current = _fresh(planner), cache(partial(Current, planner))
    state, position, old, found = _read(planner, state)
    if found and not adapt:
        raise _foreign(found, position, "pass adapt=True to go on in each source's pass, ")
    with planner.lock:
        if old is None:
            migration = Migration(planner.pipeline, fresh.steps)
            old = migration.history_of_1(state, current()) if found else fresh
        run = adapting.SavedRun(old, position, state["order"], state["finished"])
        new, notes = replace(old, steps=fresh.steps), list[str]()
        order: Order = planner.plan.order
        if (same_plan := old.outline == fresh.outline) and old.start.changes:
            order = Continued(new, current())
        same_values = same_plan and old.outline.has_values_of(fresh.outline)
        if not same_values or probe(order, position.epoch) != run.probe:
            if not adapt or (same_plan and not run.between_epochs):
                raise _foreign(_OTHER_BATCHES, position)
            order, notes = adapting.adapt(run, current(), fresh.steps)
            notes += [_OTHER_BATCHES] if same_plan else []
            new, epoch = order.history, position.epoch
            # If the change takes effect with the next epoch, nothing is left of this one.
            position = replace(
                position, batch=order.length(epoch) if new.start.epoch > epoch else 0
            )
    tables = [_OTHER_ROWS] if state["tables"] != pins["tables"] else []
    if changes := [*adapting.changes(old, new), *tables, *notes]:
        warn("\n  ".join(["The run goes on with another pipeline:", *changes]))
    planner.follow(order)
    return position, changes


def _fresh(planner: Planner) -> tuple[dict[str, Any], History]:
    """The pins and the history of a run that has never changed. `Current` is too large to keep."""
    if planner not in _fresh_runs:
        steps = list(map(SavedStep, planner.pipeline.records(), planner.pipeline.describe()))
        with planner.lock:
            history = History(steps, Current(planner).outline, Start())
            _fresh_runs[planner] = _pins(planner, steps), history
    return _fresh_runs[planner]


def _pins(planner: Planner, steps: list[SavedStep]) -> dict[str, Any]:
    """The data's contents and the steps, but not where the shards lie or how many ranks read."""
    leaves = planner.metadata.leaves
    catalogs = [catalog for leaf in leaves for catalog in leaf.catalogs]
    shown = [step.text[:_LINE_CHARACTERS] for step in steps]
    while len(json.dumps(shown)) > _STEP_BYTES:
        del shown[0]
    return {
        "shards": {
            "count": sum(len(catalog.named) for catalog in catalogs),
            "samples": sum(map(len, catalogs)),
            "digest": digest("".join(catalog.summary.digest for catalog in catalogs), 8),
        },
        "tables": digest("".join(one for leaf in leaves for one in leaf.table_digests), 8),
        "steps": shown,
        "steps_digest": digest("\n".join(step.key for step in steps), 8),
    }


def _read(
    planner: Planner, state: Any
) -> tuple[Mapping[str, Any], Position, History | None, str | None]:
    """The state in today's format, its position and history, and how the planner differs from it.

    A state of version 1 has no history.
    """
    if not isinstance(state, Mapping) or "format" not in state:
        raise WdsrayError(f"This is no loader state: {state!r:.80}. Pass what state_dict() gave")
    if (version := state["format"]) not in range(1, FORMAT + 1):
        raise WdsrayError(
            f"The state has format {version!r}, and this wdsray reads up to {FORMAT}: upgrade it"
        )
    pins, fresh = _fresh(planner)
    try:
        position = Position(state["epoch"], state["step"], state["batch"])
        if not all(type(number) is int and number >= 0 for number in asdict(position).values()):
            raise TypeError(position)
        if version == FORMAT:
            history: History | None = History.from_json(unpacked(state["history"]))
        else:
            migration = Migration(planner.pipeline, fresh.steps)
            state = migration.pins(state, pins)
            history = migration.history_of_2(state) if version == 2 else None
        if type(state["finished"]) is not bool:
            raise TypeError("'finished'")
        ours = {**pins, "order": state["order"]}
        return state, position, history, difference(state, ours, "the state", "this loader")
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
    if not found and a["tables"] != b["tables"]:
        found.append(_OTHER_ROWS)
    if not found and a["order"] != b["order"]:
        found.append(_OTHER_BATCHES)
    return "; ".join(found) or None
