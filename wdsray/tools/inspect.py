"""Describes a set of shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdsray.api.samples import Samples


def inspect(
    samples: Samples,
    columns: Sequence[str] = (),
    *,
    top: int = 20,
    sheet: str | None = None,
    allow_pickle: bool = False,
) -> dict[str, Any]:
    """Show the samples, their fields and sizes, what is missing, and a column's counts.

    The counts come from the index. Each field is decoded once, to show its type.

    Example:
        >>> found = inspect(wdsray.read("shards/"), ["json.plate"], sheet="sheet.png")
        >>> found["samples"], list(found["fields"]), found["columns"]["json.plate"]["distinct"]

    Args:
        samples: What to describe: the samples of one `read`.
        columns: Columns whose values to count, such as cls, json.plate or wav.duration.
        top: How many of each column's commonest values to list.
        sheet: A path for a contact sheet of up to 40 samples, such as sheet.png.
        allow_pickle: Load pickles, which can run any code.

    Returns:
        What `wdsray inspect --json` prints: the numbers of `shards` and `samples`, an entry for
        each of the `fields` and `columns`, and the `problems` that were met.
    """
    from wdsray.common import checks
    from wdsray.tools.inventory import Inventory

    checks.whole("top", top, 0)
    inventory = Inventory(samples, columns)
    fields = inventory.fields(allow_pickle)
    if sheet is not None:
        inventory.draw(sheet)
    return {
        **inventory.totals(),
        "fields": fields,
        "columns": inventory.value_counts(top),
        "sheet": sheet,
        "problems": inventory.problems.listed(),
    }
