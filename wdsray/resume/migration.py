"""Reads states of versions 1 and 2, which held their steps as text. Nothing else knows that text.

Version 1 has the texts and a digest of them. Version 2 adds a history that is made of such texts.
"""

from __future__ import annotations

import ast
import json
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from wdsray.common.hashing import digest
from wdsray.pipeline.pipeline import Pipeline
from wdsray.plan.mix import MixStep
from wdsray.plan.order import UNMIXED, CannotAdapt
from wdsray.plan.step import Record, from_record
from wdsray.plan.tree import Start, full_name
from wdsray.resume.history import History, SavedStep, unpacked
from wdsray.resume.outline import Current, Outline

# For the steps whose text showed only fields: those that it showed by position, and by name.
_FIELDS = {
    "shuffle": ("", "seed"),
    "window": ("samples", "run"),
    "resample": ("", "seed balance missing"),
    "repeat": ("", "n"),
    "take": ("count", ""),
    "with_epoch": ("count", ""),
    "batch": ("size", "drop_last"),
    "batch_by_length": ("column", "budget max_size"),
    "batch_packed": ("column", "length rows split"),
    "chunk": ("column size", "overlap"),
    "with_column": ("name", ""),
    "weigh_by": ("column", ""),
    "map_batches": ("", ""),
}

_FILTERS_IN_1 = ("where", "split", "join")
_FIX_FOR_1 = (
    "load it into the pipeline that saved it, and adapt the state that this loader then gives "
    "with state_dict()"
)


class Migration:
    """Reads an old state beside the pipeline that is to take it.

    A text did not always hold all of its step, as that of `where` with a function. So where it is
    the text that a step of today's pipeline would have had, it means that step.

    Args:
        pipeline: Today's.
        steps: All of its steps, as a state now holds them.
    """

    def __init__(self, pipeline: Pipeline, steps: list[SavedStep]) -> None:
        texts = [(names, _text(step)) for names, step in pipeline.all_steps()]
        self._lines = [": ".join([*names, text]) for names, text in texts]
        self._steps = dict(zip(self._lines, steps, strict=True))
        self._records = {text: step.data[1] for (_, text), step in zip(texts, steps, strict=True)}

    def pins(self, state: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
        """The state with its steps pinned as `ours` are, if they are the same."""
        same = state["steps_digest"] == digest("\n".join(self._lines), 8)
        names = ("tables", "steps", "steps_digest") if same else ("tables",)  # A text pinned those.
        return {**state, **{name: ours[name] for name in names}, "finished": False}

    def history_of_2(self, state: Mapping[str, Any]) -> History:
        phases, outline, start, lines = unpacked(state["history"])
        phases = [[self._converted(old), *rest] for old, *rest in phases]
        return History.from_json([phases, self._converted(outline), start, self._saved(lines)])

    def history_of_1(self, state: Mapping[str, Any], current: Current) -> History:
        """Raises CannotAdapt unless its reads are still there, with their shards and filters."""
        lines = list(state["steps"])
        if digest("\n".join(lines), 8) != state["steps_digest"]:
            reason = "it has version 1, and its steps were too long to be kept whole"
            raise CannotAdapt(reason, _FIX_FOR_1)
        outline = self._outline_of_1(lines, "", current)
        leaves = dict(zip(current.reads, current.metadata.leaves, strict=True))
        digests = (leaves[name].catalog.summary.digest for name in outline.reads())
        if digest("".join(digests), 8) != state["shards"]["digest"]:
            raise CannotAdapt(
                "it has version 1, which does not say which shards it had", _FIX_FOR_1
            )
        return History(self._saved(lines), outline, Start())

    def _saved(self, lines: list[str]) -> list[SavedStep]:
        return [self._steps.get(line, SavedStep(line, line)) for line in lines]

    def _record(self, text: str) -> Record:
        return self._records.get(text) or _parsed(text)

    def _converted(self, outline: dict[str, Any]) -> dict[str, Any]:
        return outline | {
            "steps": list(map(self._record, outline["steps"])),
            "mix": self._record(outline["mix"]) if outline["mix"] else None,
            "sources": {name: self._converted(old) for name, old in outline["sources"].items()},
        }

    def _outline_of_1(self, lines: list[str], path: str, current: Current) -> Outline:
        ordering = {*_FIELDS, *_FILTERS_IN_1, "batch_by", "batch_with"} - {"map_batches"}
        steps = [line for line in lines if _name(line) in ordering]
        if mix := next((line for line in lines if _name(line) == "mix"), None):
            record, sources = self._record(mix), {}
            for name in record["names"]:
                own = [s.removeprefix(f"{name}: ") for s in lines if s.startswith(f"{name}: ")]
                sources[name] = self._outline_of_1(own, full_name(path, name), current)
            return Outline(list(map(self._record, steps)), mix=record, sources=sources)
        name = path or UNMIXED
        if name not in current.reads:
            reason = f"it has version 1, which does not say how large {name!r} was"
            raise CannotAdapt(reason, _FIX_FOR_1)
        filters = list(takewhile(lambda text: _name(text) in (*_FILTERS_IN_1, "take"), steps))
        if filters != list(map(_text, current.plan.reads[name].filters)):
            reason = f"it has version 1, and the filters of {name!r} have changed"
            raise CannotAdapt(reason, _FIX_FOR_1)
        return Outline(list(map(self._record, steps[len(filters) :])), current.reads[name].shards)


def _name(text: str) -> str:
    return text.partition("(")[0]


def _call(name: str, *values: Any, **options: Any) -> str:
    shown = [json.dumps(value, default=str) for value in values]
    shown += [f"{k}={json.dumps(v)}" for k, v in options.items() if v or type(v) is int]
    return f"{name}({', '.join(shown)})"


def _text(step: Any) -> str:
    """The text that one of today's steps had. One that did not exist gets a text that none had."""
    name = getattr(step, "method", type(step).__name__)
    if name in _FIELDS:
        values, options = (names.split() for names in _FIELDS[name])
        named = {option: getattr(step, option) for option in options}
        return _call(name, *(getattr(step, value) for value in values), **named)
    match name:
        case "Decode" | "Map" | "Filter":
            return f"{name.lower()}()"
        case "Select" | "ToTuple":
            method = "select" if name == "Select" else "to_tuple"
            return f"{method}({', '.join(field.text for field in step.wanted)})"
        case "Rename":
            return f"rename({', '.join(f'{new}={was.text}' for new, was in step.wanted.items())})"
        case "AddColumns" | "AddComputed":
            return f"joined({', '.join(step.columns)})"
        case "Slice":
            return f"slice({', '.join(step.fields)})"
        case "where":
            test = "function" if callable(step.test) else step.record()["test"]
            return _call(name, *step.columns, test)
        case "split":
            bounds = round(step.low, 9), round(step.high, 9)
            return _call(name, *bounds, by=step.columns, seed=step.seed)
        case "join":
            on = None if step.reads == ("__key__",) else step.reads
            expand = step.join.starts is not None
            return _call(name, table=step.join.digest, missing=step.missing, on=on, expand=expand)
        case "attach":
            return _call(name, *map(_text, step.attach.other.recipe.steps), missing=step.missing)
        case "batch_by":
            shown = ("size", "drop_last", "missing", "quota", "groups", "even", "together")
            named = {option: getattr(step, option) for option in shown}
            if step.quota:
                wanted, counts = zip(*step.quota, strict=True)
                named["quota"] = {"column": step.quota_column, "values": wanted, "counts": counts}
            return _call(name, *step.columns, **named)
        case "batch_with":
            keys = None if step.sampler.keys is None else len(step.sampler.keys)
            return _call(name, columns=step.columns, seed=step.seed, keys=keys)
        case "MixStep":
            first, *later = (dict(zip(step.names, row, strict=True)) for row in step.weights)
            named = {"stop": step.stop, "max_passes": step.max_passes, "seed": step.seed}
            then = dict(zip(step.positions[1:], later, strict=True))
            return _call("mix", first, **named, then=then, ramp=step.ramp)
    return f"<{name}>"


def _parsed(text: str) -> Record:
    """The record of a step of the plan. For one that cannot be replayed, it keeps the text."""
    name = _name(text)
    if name not in (*_FIELDS, "batch_by", "mix"):
        return {"step": name, "text": text}
    values, options = _arguments(text)
    if name == "mix":
        rows = {"0": values[0], **options.get("then", {})}
        positions, weights = tuple(map(int, rows)), tuple(tuple(r.values()) for r in rows.values())
        rule = options["stop"], options.get("max_passes", {}), options["seed"]
        ramp = options.get("ramp", False)
        return MixStep(tuple(values[0]), positions, weights, ramp, *rule).record()
    if name == "batch_by":
        options["columns"] = values
        if quota := options.get("quota"):
            options["quota_column"] = quota["column"]
            options["quota"] = list(map(list, zip(quota["values"], quota["counts"], strict=True)))
    else:
        options |= zip(_FIELDS[name][0].split(), values, strict=True)
    step = from_record({"step": name, **options})  # Its own record leaves the defaults out.
    assert step is not None
    return step.record()


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Undoes `_call`. Nothing in the text is run."""
    call = ast.parse(text, mode="eval").body
    assert isinstance(call, ast.Call)

    def value(node: ast.expr) -> Any:
        return json.loads(text[node.col_offset : node.end_col_offset])

    return list(map(value, call.args)), {str(k.arg): value(k.value) for k in call.keywords}
