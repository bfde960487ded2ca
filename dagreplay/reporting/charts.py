"""The look that all figures share."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl
from plotly.subplots import make_subplots

from dagreplay.display import printable

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#2563eb", "#f59e0b", "#059669", "#dc2626", "#7c3aed", "#9ca3af"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED, "#0891b2", "#be185d", GREY)
_GRID = {"gridcolor": "#eef0f3", "linecolor": "#d1d5db", "zeroline": False, "automargin": True}
_TEMPLATE = {
    "layout": {
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2937"},
        "colorway": PALETTE,
        "margin": {"l": 50, "r": 20, "t": 40, "b": 40},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"},
        "hovermode": "closest",
        "xaxis": _GRID,
        "yaxis": _GRID,
    }
}
_CURVE_POINTS = 200
_LABEL_CHARS = 48


def label(text: object) -> str:
    """Plotly reads some HTML in its labels, so an id is escaped to stay text."""
    shown = printable(str(text))
    return html.escape(shown if len(shown) <= _LABEL_CHARS else f"...{shown[-_LABEL_CHARS:]}", quote=False)


def figure(height: int = 300, columns: int = 1, **layout: Any) -> go.Figure:
    made = make_subplots(cols=columns, horizontal_spacing=0.07) if columns > 1 else go.Figure()
    made.layout.template = _TEMPLATE
    return made.update_layout(height=height, **layout)


def time_unit(span_s: float) -> tuple[str, float]:
    return ("hours", 3600) if span_s > 3 * 3600 else ("minutes", 60) if span_s > 600 else ("seconds", 1)


def distribution(values: pl.Series, name: str, color: str, **options: Any) -> go.Scatter:
    """A cumulative curve, with the same few points whatever the number of values."""
    shares = np.linspace(0, 1, _CURVE_POINTS + 1)
    known = values.drop_nulls().to_numpy()
    return go.Scatter(
        x=np.quantile(known, shares) if known.size else [],
        y=shares,
        name=name,
        mode="lines",
        line_color=color,
        hovertemplate="%{y:.1%} within %{x:,.4~r}",
        **options,
    )


def strokes(starts: Sequence[Any], ends: Sequence[Any]) -> list[Any]:
    """Coordinates for separate line segments in one trace."""
    return [value for pair in zip(starts, ends, strict=True) for value in (*pair, None)]
