"""Reads a CSV table as spreadsheets save it: any delimiter, either decimal mark, title rows and empty rows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal, InvalidOperation
from itertools import islice

import attrs

from dagreplay.traces.files import TraceFile
from dagreplay.traces.reading import RowError
from graphcore.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 30
_MARKS = ".,"
_SPACES = re.compile(r"[\s'\u2019]")  # Each of these groups thousands somewhere.
_COULD_GROUP_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d{1,3})?")
_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-"})


def column_key(name: str) -> str:
    """Letter case, spaces and underscores do not tell columns apart."""
    return re.sub(r"[\W_]", "", name).lower()


def find_header(lines: Iterable[str], required: Sequence[str]) -> tuple[int, str] | None:
    """The number of lines above the one that names all these columns, and its delimiter."""
    for above, line in enumerate(islice(lines, _HEADER_WITHIN_LINES)):
        for delimiter in _DELIMITERS:
            if {*map(column_key, required)} <= {*map(column_key, line.split(delimiter))}:
                return above, delimiter
    return None


@attrs.frozen
class TableRow:
    line: int
    _cells: list[str]
    _table: "Table"

    def text(self, column: str) -> str | None:
        """None for an empty cell, or a column that the table lacks."""
        at = self._table.positions.get(column_key(column))
        return (self._cells[at].strip() or None) if at is not None and at < len(self._cells) else None

    def number(self, column: str) -> Decimal | None:
        text = self.text(column)
        if text is None or text.lower() in _MISSING:
            return None
        digits, decimal_mark = _SPACES.sub("", text), self._table.decimal_mark
        if decimal_mark is None and _COULD_GROUP_THOUSANDS.fullmatch(digits):
            raise RowError(
                f"{column} is {text!r}, and nothing in the file shows whether that mark is a decimal point or groups "
                "thousands. Save the table without thousands separators, as comma-separated values."
            )
        whole, _, fraction = digits.partition(decimal_mark or ".")
        try:
            if not _NUMBER.fullmatch(digits) or not re.fullmatch(r"[^.,]*|[-+]?\d{1,3}([.,]\d{2,3})*[.,]\d{3}", whole):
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
    def __init__(self, file: TraceFile, required: Sequence[str], numeric: Sequence[str]) -> None:
        """The `numeric` columns together decide which mark is the decimal one."""
        lines = file.text().splitlines(keepends=True)
        if (found := find_header(lines, required)) is None:
            raise InputError(f"{file.name}: no row names the columns {', '.join(required)}. Add that header.")
        above, delimiter = found
        reader = csv.reader(io.StringIO("".join(lines[above:]), newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            header = next(reader)
            self._rows = [(above + reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
        except csv.Error as error:
            raise InputError(
                f"{file.place(above + reader.line_num)}: not valid CSV ({error}). Save it again."
            ) from None
        keys = [column_key(name) for name in header]
        if twice := next((name for name in (*required, *numeric) if keys.count(column_key(name)) > 1), None):
            raise InputError(f"{file.place(above + 1)}: two columns are named {twice}. Remove one.")
        if wide := next((line for line, cells in self._rows if any(map(str.strip, cells[len(header) :]))), None):
            raise InputError(
                f"{file.place(wide)}: has more cells than the header. Quote any value with a {delimiter!r}."
            )
        self._rows = [(line, cells) for line, cells in self._rows if cells != header]  # As when files are joined.
        self.positions = {key: at for at, key in enumerate(keys)}
        self.decimal_mark = self._find_decimal_mark(file, numeric) or ("." if delimiter == "," else None)

    def __iter__(self) -> Iterator[TableRow]:
        return (TableRow(line, cells, self) for line, cells in self._rows)

    def _find_decimal_mark(self, file: TraceFile, numeric: Sequence[str]) -> str | None:
        positions = [at for name in numeric if (at := self.positions.get(column_key(name))) is not None]
        seen: dict[str, tuple[int, str]] = {}
        for line, cells in self._rows:
            for text in (cells[at].strip() for at in positions if at < len(cells)):
                marks = [character for character in text if character in _MARKS]
                if marks and _NUMBER.fullmatch(text) and not _COULD_GROUP_THOUSANDS.fullmatch(text):
                    repeated = marks.count(marks[-1]) > 1
                    seen.setdefault(_MARKS.replace(marks[-1], "") if repeated else marks[-1], (line, text))
        if len(seen) > 1:
            (first_line, first), (line, text) = sorted(seen.values())
            raise InputError(
                f"{file.place(line)}: {text!r} has another decimal mark than {first!r} on line {first_line}. Use one."
            )
        return next(iter(seen), None)
