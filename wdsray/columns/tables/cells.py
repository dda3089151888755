"""Turn columns of text into numbers and booleans, where that loses nothing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from wdsray.columns.tables.delimited import Delimited, Sheet
from wdsray.errors import WdsrayError, warn

# These mean "no value" only among numbers or booleans: as text, NA is Namibia.
_MISSING = r"(?i)^(na|n/a|nan|null|none|-|#n/a|#div/0!|#value!|#ref!|#num!|#name\?|#null!)$"
_STAYS_TEXT = "the column stays text, so if it should hold numbers, correct that cell"
_MOST_LABELS = 10_000  # distinct values that are compared for slips of spelling
_STRAIGHT = str.maketrans("\u2018\u2019\u2013\u2014", "''--")
_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_SPACERS = "\xa0\u202f\u2009'\u2019"
_THOUSANDS = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}
# Leading zeros, and a bare capital E as in well 1E5, mark a label and not a number.
_NUMBER = {
    mark: rf"^[-+\x{{2212}}]?((0|[1-9][0-9]*|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)"
    rf"((\{mark}[0-9]+([eE][-+]?[0-9]+)?)|e[-+]?[0-9]+|E[-+][0-9]+)?|\{mark}[0-9]+"
    r"|(?i:inf|infinity))$"
    for mark, thousands in _THOUSANDS.items()
}


def _all_match(values: pa.Array, pattern: str) -> bool:
    parts = (values[:64], values)  # most columns are ruled out by their first values
    return all(pc.match_substring_regex(part, pattern).false_count == 0 for part in parts)


def _first(values: pa.Array, pattern: str, matching: bool = True) -> str | None:
    at = pc.index(pc.match_substring_regex(values, pattern), matching).as_py()
    return values[at].as_py() if at >= 0 else None


class Cells:
    """One column of text cells. Its type is found from its distinct values."""

    def __init__(self, cells: pa.ChunkedArray, label: str, files: Sequence[Delimited]) -> None:
        self.label, self.files = label, files
        encoded = cells.combine_chunks().dictionary_encode()
        self.texts, self.codes = encoded.dictionary, encoded.indices
        self.values = pc.if_else(pc.match_substring_regex(self.texts, _MISSING), None, self.texts)
        if pc.match_substring_regex(
            self.values, "[\uff10-\uff19]"
        ).true_count:  # Full-width digits.
            self.values = pc.utf8_normalize(self.values, "NFKC")
        self.marks = [mark for mark in _NUMBER if _all_match(self.values, _NUMBER[mark])]

    def typed(self, decimal: str | None, others: Iterable[Cells]) -> pa.Array:
        """The column as booleans, numbers or text. `others` are the table's other columns."""
        result = None
        if self.values.null_count < len(self.values):
            if _all_match(self.values, "(?i)^(true|false)$"):
                result = pc.equal(pc.utf8_lower(self.values), "true")
            elif not self.marks:
                self._warn_if_mostly_numbers()
            elif mark := self._mark("." if isinstance(self.files[0], Sheet) else decimal, others):
                result = self._numbers(mark)
        return (self._text() if result is None else result).take(self.codes)

    def _mark(self, decimal: str | None, others: Iterable[Cells]) -> str | None:
        """The decimal mark to read this column with, or None to leave it as text."""
        if (value := _first(self.values, "[.,]")) is None:
            return "."
        if decimal is not None:
            if decimal == "," and self.marks == ["."]:
                self._warn(value, "does not fit decimal=','")
            return decimal if decimal in self.marks else None
        semicolons = any(file.separator == ";" for file in self.files)
        if self.marks == [","] and not _first(self.values, ","):  # 10.100.200.101 is an address.
            return "," if semicolons and not _all_match(self.values, r"(\..*){3}") else None
        if self.marks == ["."] or ("." in self.marks and "." in value and not semicolons):
            return "."
        if self.marks == [","] and semicolons:  # Elsewhere, 1,2 is as likely a list as a number.
            return ","
        doubt = (
            f"{self._place(value)}: {value!r} can be read in two ways; pass "
            "join(..., decimal=',') if this table's decimal mark is a comma, or else decimal='.'"
        )
        points = any(other.marks == ["."] and _first(other.values, "[.]") for other in others)
        if semicolons or not points or "." not in self.marks:
            raise WdsrayError(doubt)
        warn(f"{doubt}. Beside decimal points, its comma is taken to mark thousands")
        return "."

    def _numbers(self, mark: str) -> pa.Array | None:
        plain = self.values
        if not _all_match(plain, "^[-0-9]*$" if mark == "," else "^[-0-9.]*$"):
            plain = pc.replace_substring_regex(plain, rf"^\+|{_THOUSANDS[mark]}", "")
            plain = pc.replace_substring(pc.replace_substring(plain, "\u2212", "-"), ",", ".")
        if _all_match(plain, _INTEGER):
            try:
                return plain.cast(pa.int64())
            except pa.ArrowInvalid:
                return None
        numbers = plain.cast(pa.float64())
        overflow = pc.and_(pc.is_inf(numbers), pc.match_substring_regex(plain, "[0-9]"))
        if overflow.true_count or _first(plain, "^-?[0-9]{16,}$"):
            return None
        if pc.count_distinct(numbers).as_py() < len(numbers) - numbers.null_count:
            # Versions 1.1 and 1.10 are two groups, and would become one.
            seen: dict[str, tuple[str, str]] = {}
            for digits, text in zip(plain.to_pylist(), self.texts.to_pylist(), strict=True):
                if fraction := re.fullmatch(r"(.*\.[0-9]*[1-9])0*", digits or ""):
                    earlier, shown = seen.setdefault(fraction[1], (digits, text))
                    if earlier != digits:
                        self._warn(text, f"and {shown!r} would become one number")
                        return None
        return numbers

    def _text(self) -> pa.Array:
        """Composed accents, so that a name typed on macOS and on Windows is one group."""
        texts = self.texts
        if pc.string_is_ascii(texts).false_count:
            texts = pa.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()])
        seen: dict[str, str] = {}
        for at, text in enumerate(texts[:_MOST_LABELS].to_pylist()):
            folded = unicodedata.normalize("NFKC", text).casefold().rstrip(".").translate(_STRAIGHT)
            if (twin := seen.setdefault(folded, text)) != text:
                fix = "if they mean the same, spell them alike"
                self._warn(self.texts[at].as_py(), f"and {twin!r} count as different values", fix)
                break
        return texts

    def _warn_if_mostly_numbers(self) -> None:
        for number in _NUMBER.values():
            pattern = rf"{number}|^[0-9]+$"
            matches = pc.match_substring_regex(self.values, pattern).take(self.codes)
            if matches.true_count > matches.false_count:
                if odd := _first(self.values, pattern, matching=False):
                    self._warn(odd, "is not a number like the others")
                return

    def _warn(self, value: str, problem: str, fix: str = _STAYS_TEXT) -> None:
        warn(f"{self._place(value)}: {value!r} {problem}; {fix}")

    def _place(self, value: str) -> str:
        return next((place for f in self.files for place in f.places(self.label, value)), "a cell")
