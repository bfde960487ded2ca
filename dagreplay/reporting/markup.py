"""The pieces of a report page. Each escapes the text that it is given."""

from collections.abc import Iterable, Mapping
from importlib.resources import files
from string import Template

import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from dagreplay.support.display import Table, html_text


def page(title: str, parts: Iterable[str]) -> bytes:
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(title=html_text(title), body="\n".join(parts), plotly=get_plotlyjs()).encode()


def verdict(text: str, tone: str) -> str:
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


def halves(*sections: str) -> str:
    return f'<div class="halves">{"".join(sections)}</div>'


def chart(figures: go.Figure | Mapping[str, go.Figure]) -> str:
    """One figure, or several to choose from by name."""
    named = figures if isinstance(figures, Mapping) else {"": figures}
    options = "".join(f"<option>{html_text(name)}</option>" for name in named)
    choice = f'<select aria-label="play">{options}</select>' if any(named) else ""
    data = ",".join(figure.to_json() for figure in named.values()).replace("<", "\\u003c")
    return f'<div class="chart">{choice}<div class="plot"></div><script type="application/json">[{data}]</script></div>'
