"""The commands that write shards: `pack` and `reshard`."""

from typing import Annotated, Any

import typer

from wdsray.cli.command import Result
from wdsray.cli.options import Reading, Shards, SkipBad, Writing, option

Out = Annotated[
    str, typer.Argument(metavar="OUT", help="A folder, or a pattern such as out/part-%06d.tar.")
]


def pack(
    writing: Writing,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="The files to pack.")],
    out: Out,
    channels: Annotated[
        str | None,
        option(None, "Finds a channel's label at the end of a file's stem.", "REGEX"),
    ] = None,
    table: Annotated[str | None, option(None, "A table, whose rows go into json.", "FILE")] = None,
    on: Annotated[
        str | None, option(None, "Its column of file names, if that cannot be told.", "COLUMN")
    ] = None,
    separator: Annotated[
        str | None, option(None, "What divides its cells, likewise.", "CHARACTER")
    ] = None,
    decimal: Annotated[str | None, option(None, "Its decimal mark, likewise.", ".|,")] = None,
    table_sheet: Annotated[str | None, option(None, "A workbook's sheet.", "NAME")] = None,
) -> Result:
    """Pack a folder of files into shards: class folders, or files and a table."""
    from wdsray.tools.pack import pack

    rows: dict[str, Any] = {"table": table, "on": on, "separator": separator, "decimal": decimal}
    return pack(folder, out, channels=channels, sheet=table_sheet, **rows, **writing.arguments())


def reshard(
    writing: Writing,
    reading: Reading,
    shards: Shards,
    out: Out,
    group: Annotated[
        list[str] | None,
        option("Writing", "Keep each group together.", "COLUMN", "--group", "--group-by"),
    ] = None,
    resize: Annotated[
        int | None, option("Writing", "Shrink images to this shorter side.", "PIXELS")
    ] = None,
    quality: Annotated[int, option("Writing", "The quality of resized JPEGs.", "1-100")] = 90,
    skip_bad: SkipBad = False,
) -> Result:
    """Write shards anew: of another size, shuffled, grouped, filtered or with smaller images."""
    from wdsray.tools.reshard import reshard

    samples, options = reading.samples(shards, skip_bad), writing.arguments()
    return reshard(samples, out, group_by=group or (), resize=resize, quality=quality, **options)
