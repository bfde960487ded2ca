"""The look that all figures share."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl
from plotly.subplots import make_subplots

from dagreplay.support.display import format_ms, printable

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
        "modebar": {"remove": ["sendChartToCloud"]},  # It would upload the chart, ids and all.
        "xaxis": _GRID,
        "yaxis": _GRID,
    }
}
_LOG_FROM_RATIO = 12
_LOG_TICKS_MS = {0.01: "10 µs", 0.1: "0.1 ms", 1: "1 ms", 10: "10 ms", 100: "0.1 s", 1e3: "1 s", 1e4: "10 s"}
_LOG_TICKS_MS |= {6e4: "1 min", 6e5: "10 min", 3.6e6: "1 h", 3.6e7: "10 h"}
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


def time_axis(title: str, *values_ms: pl.Series) -> dict[str, Any]:
    """For milliseconds. Agents' times often span orders of magnitude, and then the axis is logarithmic."""
    positive = pl.concat(values_ms).cast(pl.Float64).drop_nulls().to_numpy()
    positive = positive[positive > 0]
    if not positive.size:
        return {"title": f"{title} (ms)"}
    low, high = positive.min(), positive.max()
    if high < _LOG_FROM_RATIO * low:
        ticks = np.linspace(low, high, 3 if high > low else 1)
        return {"title": title, "tickvals": ticks, "ticktext": [format_ms(tick) for tick in ticks]}
    return {"title": title, "type": "log", "tickvals": list(_LOG_TICKS_MS), "ticktext": list(_LOG_TICKS_MS.values())}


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
        hovertemplate="%{y:.1%} within %{x:,.4~r} ms",
        **options,
    )


def strokes(starts: Sequence[Any], ends: Sequence[Any]) -> list[Any]:
    """Coordinates for separate line segments in one trace."""
    return [value for pair in zip(starts, ends, strict=True) for value in (*pair, None)]
