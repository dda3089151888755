"""However a table was saved, it gives the same values or a message that names the cause."""

import gzip
import io
import json
import re
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsray.columns.tables.table import Table
from wdsray.errors import WdsrayError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLEAN = 'key,dose,cells,note\n000123,0.25,1520,café\nNA,1250.5,,"edge, dry"\n'
GERMAN = "key;dose;cells;note\n000123;0,25;1520;café\nNA;1.250,5;;edge, dry\n"
EXPECTED = pa.table(
    {
        "key": ["000123", "NA"],
        "dose": [0.25, 1250.5],
        "cells": [1520, None],
        "note": ["café", "edge, dry"],
    }
)
SAVED = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "title": "Plate é7,,,\n,,,\n# exported; today\n" + CLEAN,
    "title like the header": "Key,,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,,\n"),
    "stray spaces": CLEAN.replace("key,", " Key , ").replace("123,", "123 , ").replace(',"', ', "'),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator on one row": CLEAN.replace("é", "é,"),
    "repeated header": CLEAN.replace("NA", "key,dose,cells,note\nNA"),
    "missing marker": CLEAN.replace(",,", ",#N/A,"),
    "thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "tabs": re.sub(",(?! )", "\t", CLEAN),
    "decimal commas": GERMAN,
    "separator line": "sep=;\n" + GERMAN.replace(".", "\xa0"),
    "parquet": EXPECTED.to_pandas(types_mapper=pd.ArrowDtype).set_index("key").to_parquet(),
}


def opened(source, on=("key",), **options):
    if not isinstance(source, str | bytes):
        return Table(source, on, **options)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "wells")).write_bytes(
            source.encode() if isinstance(source, str) else source
        )
        return Table(path, on, **options)


def read(source, decimal=None, **options):
    return opened(source, **options).typed(["key"], decimal)


def workbook(**sheets):
    with pd.ExcelWriter(file := io.BytesIO()) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2)
    return file.getvalue()


def column(*cells, separator=",", **options):
    rows = [f'k{at}{separator}"{cell}"\n' for at, cell in enumerate(cells)]
    return read(f"key{separator}x\n" + "".join(rows), **options)["x"].to_pylist()


FRAME = EXPECTED.to_pandas(types_mapper=pd.ArrowDtype)
SAVED |= {
    "utf-32": CLEAN.encode("utf-32"),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json lines with NaN": FRAME.astype(object)
    .to_json(orient="records", lines=True)
    .replace("null", "NaN"),
    "json records": FRAME.to_json(orient="records"),
    "json by id": FRAME.astype(object).set_index("key").to_json(orient="index"),
    "json by row number": FRAME.astype(object).to_json(orient="index"),
    "json columns": json.dumps(EXPECTED.to_pydict()),
    "pandas' default json": FRAME.astype(object).to_json(),
    "excel": workbook(about=pd.DataFrame({"made by": ["x"]}), wells=FRAME),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_way_of_saving_gives_the_same_table(how):
    table = read(SAVED[how])
    assert sorted(table.column_names) == sorted(EXPECTED.column_names)
    assert table.select(EXPECTED.column_names).equals(EXPECTED)


@given(
    st.lists(st.text('ab,;\t"\n é', max_size=6).map("<{}>".format)),
    st.sampled_from(",;\t"),
    st.sampled_from(["", " \n"]),
)
def test_any_text_written_by_pandas_reads_back(values, separator, ending):
    frame = pd.DataFrame({"key": values, "x": values}, dtype=object)
    table = read(frame.to_csv(index=False, sep=separator) + ending)
    assert table.to_pydict() == {"key": values, "x": values}


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["7", "", "NA", "\u22122", "+3"], [7, None, None, -2, 3]),
        (["9007199254740993", ""], [9007199254740993, None]),
        (["1", "1.0", "2.5e-1", ".5", "-inf"], [1.0, 1.0, 0.25, 0.5, float("-inf")]),
        (["\uff10\uff0e\uff15", "2"], [0.5, 2.0]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["TRUE", "false", ""], [True, False, None]),
    ],
)
def test_numbers_and_booleans_are_typed(cells, values):
    assert repr(column(*cells)) == repr(values)


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "8"],
        ["NA", "DE"],
        ["NA"],
        ["1E5", "2E3"],
        ["9" * 20],
        ["9" * 17, "0.5"],
        ["1e999"],
        ["01/02/2024"],
        ["10.100.200.101"],
    ],
)
def test_text_that_a_number_would_change_stays_text(cells):
    assert column(*cells) == cells


@pytest.mark.parametrize(
    ("cell", "separator", "as_point", "as_comma"),
    [("1,234", ",", 1234, 1.234), ("1.234", ";", 1.234, 1234), ("1,2", "\t", "1,2", 1.2)],
)
def test_an_ambiguous_number_needs_the_decimal_option(cell, separator, as_point, as_comma):
    with pytest.raises(WdsrayError, match=f"line 3, column 'x': '{cell}'.*decimal=','"):
        column("", cell, separator=separator)
    assert column(cell, separator=separator, decimal=".") == [as_point]
    assert column(cell, separator=separator, decimal=",") == [as_comma]


@pytest.mark.parametrize("text", ["key;x;version\na;1,250;2.1", "key;x;wells\na;2.500;1,2"])
def test_one_column_never_settles_the_numbers_of_another(text):
    with pytest.raises(WdsrayError, match=r"column 'x'.*decimal=','"):
        read(text)


@pytest.mark.parametrize("how", SAVED)
def test_the_header_is_found_without_knowing_a_column(how):
    cells = opened(SAVED[how], on=(), sheet="wells").cells
    assert sorted(map(str.lower, cells.column_names)) == sorted(EXPECTED.column_names)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["€5", "é", "°C", "Müller", "ß", "!!@#$", "“q”"]), min_size=1),
    st.sampled_from(["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
)
def test_short_tables_of_symbols_keep_their_text(cells, encoding):
    text = "key\n" + "\n".join(cells)
    with warnings.catch_warnings(action="ignore"):
        assert read(text.encode(encoding))["key"].to_pylist() == cells


@pytest.mark.parametrize(
    "text",
    [
        '"","key","x"\n"1","a",0.5\n"2","b",NA\n',
        '"";"key";"x"\n"1";"a";0,5\n"2";"b";NA\n',
        '"key" "x"\n"1" "a" 0.5\n"2" "b" NA\n',
        ",key,x\n0,a,0.5\n1,b,\n",
        "key x\n1 a 0.5\n2 b NA\n",
        '"key" "x"\n"r7" "a" 0.5\n"r2" "b" NA\n',
        "key\tx\nr7\ta\t0.5\nr2\tb\tNA\n",
        "key,x\na,0.5,\nb,NA,\n",
        *(f'"key"{s}"x"\n"1"{s}"a"{s}0.5\n"2"{s}"b"{s}NA\n' for s in "\t,;|"),
    ],
)
def test_row_names_as_r_and_pandas_write_them(text):
    assert read(text).select(["key", "x"]).to_pydict() == {"key": ["a", "b"], "x": [0.5, None]}


def test_json_keeps_dates_as_written_and_a_sheet_is_chosen_by_name():
    assert read('{"key": "a", "day": "2024-01-02"}')["day"].to_pylist() == ["2024-01-02"]
    book = workbook(p1=pd.DataFrame({"key": [7], "x": [1.234]}), p2=FRAME)
    assert read(book, sheet="p1").to_pylist() == [{"key": "7", "x": 1.234}]
    with pytest.raises(WdsrayError, match="sheet=, one of 'p1', 'p2'"):
        read(book)


def test_a_workbook_and_a_csv_file_may_differ_in_their_decimal_marks(tmp_path):
    (tmp_path / "0.xlsx").write_bytes(workbook(p1=pd.DataFrame({"key": ["a"], "x": [1.234]})))
    (tmp_path / "1.csv").write_text("key;x\nb;1.234\n")
    with pytest.raises(WdsrayError, match="files of several formats"):
        Table(tmp_path, ["key"])


def test_a_table_in_many_files_is_typed_as_one(tmp_path):
    files = {"0.csv": "key,x\na,7\n", "1.csv": "Key;x\nb;007\n", "0_stats.json": "{}", "0.tar": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for source in (tmp_path, tmp_path / "*.csv", [tmp_path / "0.csv", tmp_path / "1.csv"]):
        assert read(source).to_pydict() == {"key": ["a", "b"], "x": ["7", "007"]}
    with pytest.raises(WdsrayError, match="does not exist"):
        read(tmp_path / "2.csv")


@pytest.mark.parametrize("pattern", ["*/part-*", "*/", "p{1,2}", "**/*.csv"])
def test_globs_find_tables_as_they_find_shards(tmp_path, pattern):
    for folder, row in {"p1": "a,1", "p2": "b,2"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "part-0.csv").write_text(f"key,x\n{row}\n")
        (tmp_path / folder / "part-0.csv.tmp").write_text("key,x\nc,3\n")
    assert read([f"{tmp_path}/{pattern}"]).to_pydict() == {"key": ["a", "b"], "x": [1, 2]}


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1", "2", "about 3"], "line 4.*'about 3' is not a number"),
        (["1.1", "1.10"], "line 3.*would become one number"),
        ([".5", "0.5", "0.50"], "line 4.*would become one number"),
        (["HeLa", "Hela"], "line 3.*count as different"),
    ],
)
def test_doubtful_cells_stay_as_written_with_a_warning(cells, words):
    with pytest.warns(UserWarning, match=words):
        assert column(*cells) == cells


def test_thousands_beside_decimal_points_are_read_with_a_warning():
    with pytest.warns(UserWarning, match="'1,520'.*decimal=','.*thousands"):
        assert read(CLEAN.replace("1520", '"1,520"')).equals(EXPECTED)


def test_a_row_of_units_and_a_windows_encoding_are_reported():
    with pytest.warns(UserWarning, match="left out 1 row.*'mM'"):
        assert read(CLEAN.replace("000123", ",mM,,\n000123")).equals(EXPECTED)
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(CLEAN.encode("cp1252")).equals(EXPECTED)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("", "is empty"),
        ("id,x\n1,2\n", "no column 'key'; it has 'id', 'x'"),
        ("title\nkey,x\na,1\nb,1,5\n", "line 4.*3 cell"),
        ("key,x,y\na,1,2\nb,1", "line 3.*2 cell"),
        ('key,x\na,"open\nb,2\nc,3\n', "line 2.*quote"),
        ("key,x,x\na,1,2\n", "two columns named 'x'"),
        ("<!DOCTYPE html>\n<p>Sign in", "HTML page"),
        (b"PK\x03\x04\x14\0", "damaged Excel"),
        ("key\n、あい\n\n".encode("shift_jis"), "not UTF-8, UTF-16"),
        (SAVED["gzip"][:-9], "damaged gzip"),
        (SAVED["parquet"][:-9], "damaged Parquet"),
        (SAVED["utf-16"][:-1], "not UTF-8, UTF-16"),
        (pd.DataFrame({"id": [1]}), "no column 'key'; it has 'id'"),
        ('{"key": "a", "x": 1}\n{"key": "b", "x": "n/a"}', "column 'x' holds 'int', 'str'"),
        ('{"key": "a"}\n{"key": "b",}', "damaged JSON.*line 2"),
        (pd.DataFrame({"key": ["a", "b"], "x": [1, "b"]}), "column 'x' holds 'int', 'str'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_table_is_refused_with_its_cause(source, words):
    with pytest.raises(WdsrayError, match=f"table '.*'.*{words}"):
        read(source)


@pytest.mark.parametrize("ending", ["", ","])
def test_a_cell_may_be_a_long_document(ending):
    document = "word " * 40_000 + "end"
    assert read(f"key,x\na,{document}\nb,short{ending}\n")["x"].to_pylist() == [document, "short"]


def test_separators_and_plain_lists_of_keys():
    assert read("key:x\na:1\n", separator=":").to_pylist() == [{"key": "a", "x": 1}]
    assert read("key\n01\n01").to_pydict() == {"key": ["01", "01"]}
    assert read("key,x").to_pydict() == {"key": [], "x": []}


def test_parquet_keeps_a_named_index_and_drops_an_unnamed_one():
    named = pd.DataFrame({"x": [5, 6]}, index=pd.RangeIndex(2, name="key"))
    for frame in (named, named.reset_index().set_axis([9, 3]).rename(index=str)):
        assert read(frame.to_parquet()).to_pydict() == {"key": [0, 1], "x": [5, 6]}


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," she said.', "It rained."],
        ['"It opens here', "goes on", 'and closes here."'],
        ['"Never closed', "It rained."],
        ['"All of it is quoted."', "It rained."],
        ['He said "no".', '"Yes, then."'],
    ],
)
def test_quotes_that_no_csv_writer_added_are_text(texts, separator):
    rows = "".join(f"k{at}{separator}{text}{separator}2\n" for at, text in enumerate(texts))
    assert read(separator.join(["key", "x", "votes\n"]) + rows)["x"].to_pylist() == texts
    assert opened(rows, ["column_1"]).cells["column_2"].to_pylist()[1:] == texts[1:]


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("a|It rained, hard.\nb|Then, it stopped.\n", ["It rained, hard.", "Then, it stopped."]),
        ('\na,"x; y"\nb,"z; w"', ["x; y", "z; w"]),
        ("a\t\nb\tcat\n", [None, "cat"]),
        (",x\na,1\nb,2\n", ["1", "2"]),
        ('"x"\t"y"\n"a"\t1\t3\n"b"\t2\t4\n', ["1", "2"]),
        ("column_1,x\na,1\nb,2\n", ["1", "2"]),
    ],
)
def test_a_column_without_a_name_is_asked_for_by_its_place(text, others):
    cells = opened(text, ["column_1"]).cells
    assert (cells["column_1"].to_pylist(), cells[1].to_pylist()) == (["a", "b"], others)


def test_an_error_in_a_table_without_a_header_names_the_right_line():
    with pytest.raises(WdsrayError, match=r"line 3.*3 cell"):
        opened("a|1\nb|2\nc|3|4\n", ["column_1"])


def test_one_json_object_from_ids_to_values():
    assert read('{"a": 1, "b": 2}').to_pydict() == {"key": ["a", "b"], "value": [1, 2]}
    assert read('{"a": {"x": 1}, "b": {}}').to_pydict() == {"key": ["a", "b"], "x": [1, None]}
