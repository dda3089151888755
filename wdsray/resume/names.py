"""Which earlier read each of today's continues. Names may change, as when a list grows shorter."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeVar

from wdsray.resume.ledger import BLANK, Ledger
from wdsray.resume.survey import Supply

T = TypeVar("T")


def renamings(
    known: Collection[str], ledgers: Mapping[str, Ledger], supplies: Mapping[str, Supply]
) -> dict[str, str]:
    """For each read whose name has changed, its old one. Shards tell more than names do.

    A read that has gone, and whose name another now bears, gets a spare name in case it comes back.
    """

    def shares_shards(name: str, old: str) -> bool:
        return ledgers.get(old, BLANK).knows_any(supplies[name].shards)

    was = {name: name for name in supplies if shares_shards(name, name)}
    free = [old for old in known if old not in was]
    for name in (name for name in supplies if name not in was):
        if alike := [old for old in free if shares_shards(name, old)]:
            was[name] = alike[0]
    for depth in (0, -1):  # The same name; or the same in another mix.
        for name in (name for name in supplies if name not in was):
            free = [old for old in free if old not in was.values()]
            if alike := [old for old in free if old.split("/")[depth:] == name.split("/")[depth:]]:
                was[name] = alike[0]
    for old in (old for old in known if old in supplies and old not in was.values()):
        spare = f"{old}'"
        while spare in known or spare in supplies or spare in was:
            spare += "'"
        was[spare] = old
    return {name: old for name, old in was.items() if name != old}


def renamed(entries: Mapping[str, T], names: Mapping[str, str]) -> dict[str, T]:
    kept = {n: entry for n, entry in entries.items() if n not in names and n not in names.values()}
    return kept | {name: entries[old] for name, old in names.items() if old in entries}
