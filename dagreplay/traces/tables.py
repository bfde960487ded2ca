"""Reads a CSV table as spreadsheets save it: any delimiter, either decimal mark, title rows and empty rows."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from itertools import islice
from typing import TypeVar

from msgspec import Struct

from dagreplay.traces.files import DamagedFileError, TraceFile
from dagreplay.traces.invalid import Invalid
from dagreplay.traces.reading import RowError
from graphcore.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_MARKS = ".,"
_SPACES = re.compile(r"[\s'\u2019]")  # Each of these groups thousands somewhere.
_COULD_GROUP_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]*([eE][-+]?\d{1,3})?")
_PLAIN_DECIMAL = re.compile(r"\d+\.\d+")
_WHOLE_PART = re.compile(r"[^.,]*|[-+]?\d{1,3}([.,]\d{2,3})*[.,]\d{3}")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-"})
_LONGEST_NUMBER = 64

_Parsed = TypeVar("_Parsed")


@lru_cache(maxsize=256)
def column_key(name: str) -> str:
    """Letter case, spaces and underscores do not tell columns apart."""
    return re.sub(r"[\W_]", "", name).lower()


def find_header(lines: Iterable[str], required: Sequence[str]) -> tuple[int, str] | None:
    """The number of lines above the one that names all these columns, and its delimiter."""
    for above, line in enumerate(islice(lines, _HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            if delimiter in line and {*map(column_key, required)} <= {*map(column_key, line.split(delimiter))}:
                return above, delimiter
    return None


class TableRow(Struct, gc=False):
    line: int
    cells: list[str]
    _table: "Table"

    def text(self, column: str) -> str | None:
        """None for an empty cell, or a column that the table lacks."""
        at = self._table.positions.get(column_key(column))
        return (self.cells[at].strip() or None) if at is not None and at < len(self.cells) else None

    def label(self, column: str) -> str | None:
        text = self.text(column)
        return text and text.removesuffix(".0")  # A data frame saves the label 7 as 7.0 in a column with gaps.

    def number(self, column: str) -> Decimal | int | None:
        text = self.text(column)
        if text is None:
            return None
        if text.isdecimal() and len(text) <= _LONGEST_NUMBER:
            return int(text)
        if self._table.is_plain(text):
            return Decimal(text)
        if text.lower() in _MISSING:
            return None
        digits = _SPACES.sub("", text).replace("\u2212", "-")
        try:
            if len(digits) > _LONGEST_NUMBER or not _NUMBER.fullmatch(digits):
                raise InvalidOperation
            whole, _, fraction = digits.partition(self._table.decimal_mark_in(digits, column))
            if not _WHOLE_PART.fullmatch(whole):
                raise InvalidOperation
            return Decimal(re.sub(r"[.,]", "", whole) + (f".{fraction}" if fraction else ""))
        except InvalidOperation:
            raise RowError(
                f"{column} is {text[:40]!r}, which is not a number. Correct it, or remove the row."
            ) from None

    def count(self, column: str, least: int, most: int) -> int | None:
        value = self.number(column)
        if value is not None and not (least <= value <= most and value == int(value)):
            raise RowError(f"{column} is {self.text(column)!r}. Make it a whole number from {least} to {most:,}.")
        return None if value is None else int(value)


class Table:
    """It holds no rows, since the public traces have millions."""

    def __init__(self, file: TraceFile, required: Sequence[str], numeric: Sequence[str]) -> None:
        """The `numeric` columns together decide which mark is the decimal one."""
        if (found := find_header(file.lines(), required)) is None:
            raise InputError(f"{file.name}: no row names the columns {', '.join(required)}. Add that header.")
        self.file, self._numeric, (self._above, self._delimiter) = file, numeric, found
        self._header = next(self._cells())[1]
        keys = [column_key(name) for name in self._header]
        if twice := next((name for name in (*required, *numeric) if keys.count(column_key(name)) > 1), None):
            raise InputError(f"{file.place(self._above + 1)}: two columns are named {twice}. Remove one.")
        self.positions = {key: at for at, key in enumerate(keys)}

    def has(self, column: str) -> bool:
        return column_key(column) in self.positions

    def each(self, parse: Callable[[TableRow], _Parsed], invalid: Invalid, *play_columns: str) -> Iterator[_Parsed]:
        """What `parse` makes of each row. A bad row spoils the play that the first of its `play_columns` names."""
        width = len(self._header)
        for row in self.rows():
            try:
                if len(row.cells) > width and any(map(str.strip, row.cells[width:])):
                    raise RowError(f"has more cells than the header. Quote any value with a {self._delimiter!r}.")
                yield parse(row)
            except RowError as error:
                names = [f"{column} {name}" for column in play_columns if (name := row.label(column))]
                invalid.add_row(f"{self.file.place(row.line)}: {error}", names[:1])
        invalid.refuse()

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        lines = islice(self.file.lines(), self._above, None)
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield self._above + reader.line_num, cells
        except csv.Error as error:
            place = self.file.place(self._above + reader.line_num)
            raise DamagedFileError(f"{place}: not valid CSV ({error}). Save it again.") from None

    def rows(self) -> Iterator[TableRow]:
        for line, cells in self._cells():
            if cells != self._header and any(map(str.strip, cells)):  # The header recurs where files were joined.
                yield TableRow(line, cells, self)

    def is_plain(self, text: str) -> bool:
        """Whether this is digits around the decimal point, as nearly every cell is that has a mark."""
        return bool(_PLAIN_DECIMAL.fullmatch(text)) and len(text) <= _LONGEST_NUMBER and self._decimal_mark[0] == "."

    def decimal_mark_in(self, number: str, column: str) -> str:
        mark, evidence = self._decimal_mark
        if mark is None and _COULD_GROUP_THOUSANDS.fullmatch(number):
            raise InputError(
                f"{self.file.name}: {column} has {number!r}, and nothing in the file shows whether that mark is a "
                "decimal point or groups thousands. Save the table without thousands separators, as comma-separated "
                "values."
            )
        if _decimal_mark_shown_by(number) not in (None, mark):
            raise RowError(f"{column} is {number!r}, which has another decimal mark than {evidence}. Use one.")
        return mark or "."

    @cached_property
    def _decimal_mark(self) -> tuple[str | None, str]:
        """By the first cell that shows it, with that cell."""
        for row in self.rows():
            for text in (_SPACES.sub("", text) for name in self._numeric if (text := row.text(name))):
                if len(text) <= _LONGEST_NUMBER and (mark := _decimal_mark_shown_by(text)):
                    return mark, f"{text!r} on line {row.line}"
        return "." if self._delimiter == "," else None, "the rest"


def _decimal_mark_shown_by(text: str) -> str | None:
    marks = [character for character in text if character in _MARKS]
    if not marks or not _NUMBER.fullmatch(text) or _COULD_GROUP_THOUSANDS.fullmatch(text):
        return None
    return _MARKS.replace(marks[-1], "") if marks.count(marks[-1]) > 1 else marks[-1]
