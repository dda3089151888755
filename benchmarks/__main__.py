"""Runs the benchmarks, and prints the median and range of each figure and of each ratio."""

from __future__ import annotations

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report
from benchmarks.groups import GROUPS, Call
from benchmarks.measure import Absent, measure, wait_for_no_ray


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parts = {"nargs": "+", "metavar": "TEXT"}
    parser.add_argument("--only", default=[""], help="just the names with one of these", **parts)
    parser.add_argument("--skip", default=[], help="not the names with one of these", **parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--json", type=Path, help="write every run's figures here")
    parser.add_argument("--chart", type=Path, help="draw the rates here")
    parser.add_argument("--load", type=Path, nargs="+", help="run nothing; report on --json files")
    args = parser.parse_args()
    if unknown := set(args.groups) - GROUPS.keys():
        parser.error(f"no such group: {', '.join(unknown)}")
    return args


def _turns(args: argparse.Namespace) -> Iterator[tuple[str, Call]]:
    """The sides take turns, so that a slow minute on the machine hits all alike."""
    for group in map(GROUPS.__getitem__, args.groups or GROUPS):
        chosen = [
            (name, call)
            for name, call in group.calls.items()
            if any(text in name for text in args.only) and not any(t in name for t in args.skip)
        ]
        for generate in group.workloads if chosen else ():
            generate()
        yield from chosen * args.runs


def _run(args: argparse.Namespace) -> tuple[report.Results, dict[str, Exception]]:
    """The figures, and why some measurements have none."""
    results: report.Results = {}
    left_out: dict[str, Exception] = {}
    for name, call in _turns(args):
        if name in left_out:
            continue
        began = time.monotonic()
        try:
            wait_for_no_ray()
            figures = measure(*call)
        except (Absent, RuntimeError) as error:
            left_out[name] = error
            results.pop(name, None)
            print(f"{name}: {error}", file=sys.stderr)
        else:
            shown = {figure: round(value, 3) for figure, value in figures.items()}
            print(f"{name} ({time.monotonic() - began:.0f} s) {shown}", file=sys.stderr)
            for figure, value in figures.items():
                results.setdefault(name, {}).setdefault(figure, []).append(value)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return results, left_out


def main() -> None:
    args = _arguments()
    if args.load:
        runs, left_out = [json.loads(path.read_text()) for path in args.load], {}
    else:
        results, left_out = _run(args)
        runs = [results]
    for results in runs:
        print(report.figures(results), report.ratios(results), sep="\n\n", end="\n\n")
    if args.chart:
        report.chart(runs, args.chart)
    failed = [name for name, error in left_out.items() if not isinstance(error, Absent)]
    for name, error in left_out.items():
        if name not in failed:
            print(f"{name} is left out: {error}.")
    if failed:
        sys.exit(f"These failed: {'; '.join(failed)}")


main()
