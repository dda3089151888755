"""The commands that look at shards: `inspect`, `verify` and `index`."""

from typing import Annotated

from wdsray.cli.command import Result
from wdsray.cli.options import Pickles, Reading, Shards, option

Columns = Annotated[
    list[str] | None,
    option(
        None, "Such as cls, json.plate or wav.duration. Repeatable.", "COLUMN", "--column", "-c"
    ),
]


def inspect(
    reading: Reading,
    shards: Shards,
    columns: Columns = None,
    top: Annotated[int, option(None, "How many of a column's values to list.", "N")] = 20,
    sheet: Annotated[str | None, option(None, "Draw a contact sheet here.", "FILE.png")] = None,
    allow_pickle: Pickles = False,
) -> Result:
    """Show the samples, their fields and sizes, what is missing, and a column's counts."""
    from wdsray.tools.inspect import inspect

    samples = reading.samples(shards)
    return inspect(samples, columns or (), top=top, sheet=sheet, allow_pickle=allow_pickle)


def verify(reading: Reading, shards: Shards, allow_pickle: Pickles = False) -> Result:
    """Decode everything, and list each bad sample and damaged shard."""
    from wdsray.tools.verify import verify

    return verify(reading.samples(shards), allow_pickle=allow_pickle)


def index(reading: Reading, shards: Shards, columns: Columns = None) -> Result:
    """Build indexes and columns ahead of time."""
    from wdsray.tools.index import index

    return index(reading.samples(shards), columns or ())
