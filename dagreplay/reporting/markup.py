"""The pieces of a report page. Each escapes the text that it is given."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from string import Template
from typing import Literal

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from dagreplay.support.display import Table, html_text

Tone = Literal["good", "mixed", "bad"]


def page(title: str, parts: Iterable[str]) -> bytes:
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(title=html_text(title), body="\n".join(parts), plotly=get_plotlyjs()).encode()


def verdict(text: str, tone: Tone) -> str:
    return f'<div class="verdict {tone}">{html_text(text)}</div>'


def paragraph(text: str) -> str:
    return f"<p>{html_text(text)}</p>"


def cards(values: Mapping[str, str]) -> str:
    inner = "".join(
        f'<div class="card">{html_text(name)}<b>{html_text(value)}</b></div>' for name, value in values.items()
    )
    return f'<div class="cards">{inner}</div>'


def section(title: str, *parts: str | Table) -> str:
    inner = "".join(part.html() if isinstance(part, Table) else part for part in parts)
    return f"<section><h2>{html_text(title)}</h2>{inner}</section>"


def facts(values: Mapping[str, str]) -> Table:
    return Table(rows=list(values.items()))


def highlighted(table: Table, tones: Mapping[str, Tone]) -> str:
    """Colours each of these words where it ends a cell, or only remarks in brackets follow it."""
    words = "|".join(map(re.escape, tones))
    return re.sub(
        rf"\b({words})(?=( \([a-z ]+\))*</td>)",
        lambda found: f'<mark class="{tones[found[0]]}">{found[0]}</mark>',
        table.html(),
    )


def in_pairs(sections: Sequence[str]) -> Iterator[str]:
    """Side by side, where there is room."""
    for at in range(0, len(sections), 2):
        yield f'<div class="halves">{"".join(sections[at : at + 2])}</div>'


def panels(figures: Iterable[go.Figure]) -> str:
    """Separate charts, and not one of several columns, so that a narrow window can stack them."""
    return f'<div class="panels">{"".join(map(chart, figures))}</div>'


def chart(figure: go.Figure) -> str:
    return _chart([figure], "")


def chart_with_picker(groups: Mapping[str, Mapping[str, go.Figure]]) -> str:
    """Figures to choose from by name, under headings."""
    options = "".join(
        f'<optgroup label="{html_text(heading)}">'
        + "".join(f"<option>{html_text(name)}</option>" for name in named)
        + "</optgroup>"
        for heading, named in groups.items()
        if named
    )
    figures = [figure for named in groups.values() for figure in named.values()]
    return _chart(figures, f'<select aria-label="play" autocomplete="off">{options}</select>')


def _chart(figures: Sequence[go.Figure], picker: str) -> str:
    data = ",".join(figure.to_json() for figure in figures).replace("<", "\\u003c")
    return f'<div class="chart">{picker}<div class="plot"></div><script type="application/json">[{data}]</script></div>'
