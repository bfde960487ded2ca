"""Reads a table's column of dates and times, which a spreadsheet rewrites in the form of its user's country."""

import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property

from dagreplay.traces.reading import RowError
from dagreplay.traces.tables import Table
from graphcore.errors import InputError

_YEAR_FIRST = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d")
_YEAR_LAST = re.compile(r"(\d\d?)([-/. ])(\d\d?|[A-Za-z]{3})\2(\d{4}),? (\d\d?):(\d\d:\d\d\S*?) ?([AP]M)?")
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


class DateColumn:
    def __init__(self, table: Table, column: str) -> None:
        self._table, self._column = table, column

    def read(self, text: str) -> datetime:
        iso = text.replace("/", "-") if _YEAR_FIRST.match(text) else self._as_iso(text)
        with suppress(ValueError):
            return datetime.fromisoformat(iso)
        raise RowError(
            f"{self._column} is {text[:40]!r}, which is not a date with a time to the second. A spreadsheet may have "
            "cut it short. Write it as 2024-05-31 18:17:03.97."
        )

    def _as_iso(self, text: str) -> str:
        if not (found := _YEAR_LAST.fullmatch(text)):
            return ""
        first, separator, second, year, hour, rest, half = found.groups()
        if second.lower() in _MONTHS:
            day, month = first, str(_MONTHS.index(second.lower()) + 1)
        elif separator == "." or self._is_day_first:  # With dots, the day always comes first.
            day, month = first, second
        elif self._is_day_first is None:
            raise InputError(
                f"{self._table.file.name}: {self._column} has {text!r}, and nothing in the file shows the order of "
                "day and month. Write the times as 2024-05-31 18:17:03.97."
            )
        else:
            day, month = second, first
        hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
        return f"{year}-{month:0>2}-{day:0>2} {hours:02}:{rest}"

    @cached_property
    def _is_day_first(self) -> bool | None:
        for row in self._table.rows():
            if (found := _YEAR_LAST.fullmatch(row.text(self._column) or "")) and found[3].isdecimal():
                first, second = int(found[1]), int(found[3])
                if max(first, second) > len(_MONTHS):
                    return first > second
        return None
