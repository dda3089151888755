"""A loader's saved state: a position, and what pins the order that it is a position in."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict
from itertools import zip_longest
from typing import Any

from wdsray.errors import WdsrayError
from wdsray.pipeline.planner import Planner
from wdsray.plan.ranks import Position
from wdsray.storage.store import digest

FORMAT = 1

# Steps are kept as text only to say what differs; their digest decides.
_STEP_BYTES = 1200
_LINE_CHARACTERS = 100


def identity(planner: Planner) -> dict[str, Any]:
    """The shards' contents and the steps, but not where the shards lie or how many ranks read."""
    catalogs = [leaf.catalog for leaf in planner.facts.leaves]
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


def save(planner: Planner, position: Position) -> dict[str, Any]:
    order = planner.probe(position.epoch)
    return {"format": FORMAT, **asdict(position), **identity(planner), "order": order}


def load(planner: Planner, state: Any) -> Position:
    """The state's position. Raises WdsrayError unless it is one in this planner's plan."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise WdsrayError(f"This is no loader state: {state!r:.80}. Pass what state_dict() gave")
    if state["format"] != FORMAT:
        raise WdsrayError(
            f"The state has format {state['format']!r}, and this wdsray reads {FORMAT}: upgrade it"
        )
    try:
        position = Position(state["epoch"], state["step"], state["batch"])
        if not all(type(number) is int and number >= 0 for number in asdict(position).values()):
            raise TypeError(position)
        found = difference(state, save(planner, position), "the state", "this loader")
    except (KeyError, TypeError) as error:
        raise WdsrayError(f"The state is damaged, at {error}") from None
    if found:
        raise WdsrayError(
            f"The state is from another pipeline: {found}.\nFix: resume with the same shards and "
            f"steps, or start an epoch afresh with loader.set_epoch({position.epoch})"
        )
    return position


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
        found.append("the batches differ, so a sampler, a where() function or a column has changed")
    return "; ".join(found) or None
