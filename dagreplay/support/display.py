"""Results as tables, shown alike on a terminal, in a notebook and in a report. Cells are always text."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from io import StringIO
from typing import TYPE_CHECKING, Any

import attrs

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMERIC = re.compile(r"([<>]= )?[-+]?[\d,.]+( ?\w{1,3}|%)?|-?")
_PIPED_COLUMNS = 160


def printable(text: str) -> str:
    """Spells out control characters, which in an id or a reply could drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def html_text(text: str) -> str:
    return html.escape(printable(text))


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size_s, from_s in (("h", 3600, 7200), ("min", 60, 300), ("s", 1, 1)):
        if abs(seconds) >= from_s:
            return f"{seconds / size_s:,.2f} {unit}"
    return f"{format_number(seconds * 1000)} ms"


def format_ms(milliseconds: float | None) -> str:
    return format_duration(None if milliseconds is None else milliseconds / 1000)


def format_ns(nanoseconds: int | None) -> str:
    return format_duration(None if nanoseconds is None else nanoseconds / 1e9)


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 0.001 else "0"


def format_share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


@attrs.frozen(kw_only=True)
class Table:
    """Without a header, the first column labels the rows."""

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    optional: Sequence[str] = ()
    """Columns that a narrow terminal may leave out, the least important first."""

    def _right_aligned(self) -> list[bool]:
        columns = zip(*self.rows, strict=True)
        return [bool(self.header) and all(map(_NUMERIC.fullmatch, column)) for column in columns]

    def print(self, console: "Console") -> None:
        from rich.table import Table as Grid
        from rich.text import Text

        def say(text: str, style: str = "") -> None:
            console.print(Text(printable(text), style), soft_wrap=not console.is_terminal)

        if self.title:
            say(self.title, "bold")
        if self.rows:
            grid = Grid(box=None, show_header=bool(self.header), pad_edge=False, header_style="dim")
            shown, numeric = self._columns_within(console.width), self._right_aligned()
            for number in shown:
                name = Text(printable(self.header[number]) if self.header else "")
                grid.add_column(
                    name, justify="right" if numeric[number] else "left", overflow="fold", no_wrap=numeric[number]
                )
            for row in self.rows:
                grid.add_row(*(Text(printable(row[number])) for number in shown))
            console.print(grid)
        for note in self.notes:
            say(note)

    def _columns_within(self, width: int) -> list[int]:
        lines = [self.header, *self.rows] if self.header else self.rows
        widths = {number: 2 + max(map(len, column)) for number, column in enumerate(zip(*lines, strict=True))}
        for name in self.optional:
            if sum(widths.values()) > width + 2 and name in self.header:
                del widths[self.header.index(name)]
        return list(widths)

    def html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            aligned = zip(cells, sides, strict=False)
            return (
                "<tr>" + "".join(f'<{tag} style="text-align:{s}">{html_text(c)}</{tag}>' for c, s in aligned) + "</tr>"
            )

        sides = ["right" if right else "left" for right in self._right_aligned()]
        parts = [f"<h4>{html_text(self.title)}</h4>"] if self.title else []
        if self.rows:
            head = line("th", self.header) if self.header else ""
            parts += ["<table>", head, *(line("td", row) for row in self.rows), "</table>"]
        return "".join([*parts, *(f"<p>{html_text(note)}</p>" for note in self.notes)])


def print_tables(tables: Sequence[Table], file: StringIO | None = None) -> None:
    from rich.console import Console

    console = Console(file=file, force_jupyter=False)
    if not console.is_terminal:
        console.width = _PIPED_COLUMNS
    with console.capture() as captured:
        for number, table in enumerate(tables):
            if number:
                console.print()
            table.print(console)
    print(*(line.rstrip() for line in captured.get().rstrip().split("\n")), sep="\n", file=file)


class Displayable(ABC):
    """A result that prints as tables and also converts to plain data."""

    @abstractmethod
    def tables(self) -> list[Table]: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""

    def __repr__(self) -> str:
        print_tables(self.tables(), text := StringIO())
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())
