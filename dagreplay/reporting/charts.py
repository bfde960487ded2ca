"""The look that all figures share. Its colours show on a light page and on a dark one."""

import html
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl
from plotly.subplots import make_subplots

from dagreplay.runs.run import Run
from dagreplay.support.display import format_duration, format_ms, printable

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#3b82f6", "#f59e0b", "#10a674", "#ef4444", "#a068f5", "#8b94a3"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#06a6c7", "#db5a9b", "#a3762c", GREY)  # Red is kept for failures.
SHARE_AXIS = {"tickformat": ".0%", "range": [0, 1.02]}
_GRID = {"gridcolor": "#eef0f3", "linecolor": "#d1d5db", "zeroline": False, "automargin": True, "title_standoff": 8}
_TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#1f2937"},
        "colorway": PALETTE,
        "margin": {"l": 40, "r": 20, "t": 28, "b": 40},
        "legend": {"orientation": "h", "x": 0, "xref": "container", "y": 0, "yref": "container", "yanchor": "bottom"},
        "hovermode": "closest",
        "modebar": {"remove": ["sendChartToCloud", "select2d", "lasso2d"]},  # The first would upload ids and all.
        "xaxis": {**_GRID, "ticklabelstandoff": 4},
        "yaxis": {**_GRID, "ticklabelstandoff": 4},
    }
)
_LOG_FROM_RATIO = 12
_MOST_TICKS = 6
_MARGIN_SHARE = 0.08
_DECADES = [10.0**power for power in range(-4, 13)]
_MINUTE_MS, _HOUR_MS = 6e4, 3.6e6
_TIME_DECADES_MS = [*_DECADES[:9], _MINUTE_MS, 10 * _MINUTE_MS, *(_HOUR_MS * decade for decade in _DECADES[4:9])]
_CURVE_POINTS = 200
_LABEL_CHARS = 36
_NOTE_LINES = 5


def label(text: object, chars: int = _LABEL_CHARS) -> str:
    """Plotly reads some HTML in its labels, so an id is escaped to stay text."""
    shown = printable(str(text))
    return html.escape(shown if len(shown) <= chars else f"...{shown[3 - chars :]}", quote=False)


def note(text: str) -> str:
    """A longer text for a hover, in lines that fit a phone."""
    lines = textwrap.wrap(printable(text), _LABEL_CHARS, max_lines=_NOTE_LINES, placeholder="...")
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def hover(texts: Iterable[str]) -> dict[str, Any]:
    return {"hovertext": list(texts), "hoverinfo": "text"}


def figure(height: int = 300, **layout: Any) -> go.Figure:
    return go.Figure(layout={"template": _TEMPLATE, "height": height}).update_layout(**layout)


def side_by_side(panels: Sequence[go.Figure], columns: int = 4) -> go.Figure:
    """As one figure, for a notebook."""
    rows = -(-len(panels) // columns)
    made = make_subplots(rows, min(columns, len(panels)), horizontal_spacing=0.08)
    made.layout.template, made.layout.height = _TEMPLATE, rows * panels[0].layout.height
    listed: set[str] = set()
    for number, panel in enumerate(panels):
        place = {"row": number // columns + 1, "col": number % columns + 1}
        for trace in panel.data:
            is_listed = bool(panel.layout.showlegend) and trace.showlegend is not False and trace.name not in listed
            listed |= {trace.name} if is_listed else set()
            made.add_trace(trace.update(legendgroup=trace.name, showlegend=is_listed), **place)
        made.update_xaxes(panel.layout.xaxis, **place).update_yaxes(panel.layout.yaxis, **place)
    return made


def shade_outside(chart: go.Figure, run: Run, unit_s: float) -> go.Figure:
    """Greys the warm-up and the drain of a steady run, which no figure covers."""
    if run.manifest.replay.steady:
        start_s, end_s = run.window_s
        last_s = max(end_s, run.records.select(pl.col("end_s").max()).item() or 0)
        look = {"yref": "paper", "y0": 0, "y1": 1, "fillcolor": GREY, "opacity": 0.2, "line_width": 0, "layer": "below"}
        chart.add_shape(x0=0, x1=start_s / unit_s, name="not measured", showlegend=True, **look)
        chart.add_shape(x0=end_s / unit_s, x1=last_s / unit_s, **look)
    return chart


def time_unit(span_s: float) -> tuple[str, float]:
    return ("hours", 3600) if span_s > 3 * 3600 else ("minutes", 60) if span_s > 600 else ("seconds", 1)


def _time_tick(milliseconds: float) -> str:
    units = (("h", _HOUR_MS), ("min", _MINUTE_MS), ("s", 1000), ("ms", 0.1))
    unit, size = next(((unit, max(1, size)) for unit, size in units if milliseconds >= size), ("µs", 0.001))
    return f"{milliseconds / size:g} {unit}"


def _count_tick(count: float) -> str:
    unit, size = next(((unit, size) for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if count >= size), ("", 1))
    return f"{count / size:g}{unit}"


def _log_axis(low: float, high: float, decades: list[float], show: Callable[[float], str]) -> dict[str, Any]:
    """With the roundest ticks that leave room for their labels on a phone."""
    ticks: list[float] = []
    least_ratio = (high / low) ** (1 / (_MOST_TICKS - 1))
    for tick in (decade * step for step in (1, 3, 2, 5) for decade in decades):
        if low <= tick <= high and all(max(tick / taken, taken / tick) > least_ratio for taken in ticks):
            ticks.append(tick)
    ticks = sorted(ticks if len(ticks) > 1 else {low, high})
    return {"type": "log", "tickvals": ticks, "ticktext": list(map(show, ticks)), "tickangle": 0}


def count_axis(title: str, low: float, high: float) -> dict[str, Any]:
    """Logarithmic, for whole numbers from 1."""
    return {"title": title, **_log_axis(max(1, round(low)), max(1, round(high)), _DECADES, _count_tick)}


def whole_axis(title: str, high: float) -> dict[str, Any]:
    """Plotly would put ticks between the numbers of a short axis."""
    return {"title": title, "tickformat": ",d", **({"tick0": 0, "dtick": 1} if high <= _MOST_TICKS else {})}


def time_axis(title: str, *values_ms: pl.Series) -> dict[str, Any]:
    """For milliseconds. Agents' times often span orders of magnitude, and then the axis is logarithmic."""
    known = np.concatenate([values.cast(pl.Float64).drop_nulls().to_numpy() for values in values_ms])
    if not (positive := known[known > 0]).size:
        return {"title": title, "tickvals": [0], "ticktext": ["0 ms"]}
    if positive.max() >= _LOG_FROM_RATIO * positive.min():
        return {"title": title, **_log_axis(positive.min(), positive.max(), _TIME_DECADES_MS, _time_tick)}
    named = {format_ms(tick): tick for tick in np.linspace(known.min(), known.max(), 3)}
    margin = _MARGIN_SHARE * (np.ptp(known) or known.max())  # Or the outer ticks would be left off.
    span = [known.min() - margin, known.max() + margin]
    return {"title": title, "tickvals": list(named.values()), "ticktext": list(named), "range": span}


def distribution(values: pl.Series, name: str, color: str, show: Callable[[float], str] = format_ms) -> go.Scatter:
    """A cumulative curve, with the same few points whatever the number of values."""
    shares = np.linspace(0, 1, _CURVE_POINTS + 1)
    known = values.drop_nulls().to_numpy()
    points = np.quantile(known, shares) if known.size else shares[:0]
    texts = (f"{name}<br>{share:.1%} at or below {show(point)}" for share, point in zip(shares, points, strict=False))
    return go.Scatter(x=points, y=shares, name=name, mode="lines", line_color=color, **hover(texts))


def over_time(
    at_s: Iterable[float], values: Iterable[float | None], unit_s: float, name: str, show: Callable[[float], str]
) -> go.Scatter:
    """A line whose hover says what it is, with its unit, and when."""
    known = [(when_s, value) for when_s, value in zip(at_s, values, strict=True) if value is not None]
    return go.Scatter(
        x=np.array([when_s / unit_s for when_s, _ in known], np.float32),
        y=np.array([value for _, value in known], np.float32),
        name=name,
        mode="lines" if len(known) > 1 else "markers",
        **hover(f"{name}: {show(value)}<br>at {format_duration(when_s)}" for when_s, value in known),
    )


def strokes(starts: Sequence[Any], ends: Sequence[Any]) -> list[Any]:
    """Coordinates for separate line segments in one trace."""
    return [value for pair in zip(starts, ends, strict=True) for value in (*pair, None)]
