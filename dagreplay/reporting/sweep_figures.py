"""The figure of a sweep."""

from itertools import cycle
from typing import Any

import plotly.graph_objects as go
import polars as pl

from dagreplay.capacity.sweep_result import Sweep
from dagreplay.reporting.charts import PALETTE, RED, figure, hover, label, side_by_side, time_axis, whole_axis
from dagreplay.support.display import format_ms, format_number, format_share


def _shown(metric: str, value: Any) -> str:
    return (format_ms if metric.endswith("_ms") else format_share if metric == "cache_reuse" else format_number)(value)


def sweep_panels(sweep: Sweep) -> list[go.Figure]:
    """Metrics against one varied key, with a line for each combination of the others. Hollow points are underloaded."""
    rows = [row for row in sweep.rows if row["status"] != "failed"]
    numeric = [key for key in sweep.keys if all(isinstance(row[key], int | float) for row in rows)]
    along: str = sweep.axis or (numeric or sweep.keys)[0]
    others = [key for key in sweep.keys if key != along]
    rate = ("goodput_per_s", "goodput (requests/s)") if sweep.targets else ("requests_per_s", "requests/s")
    panels = dict([rate, ("ttft_p90_ms", "TTFT p90"), ("itl_p90_ms", "ITL p90"), ("cache_reuse", "cache reuse")])
    lines: dict[str, list[dict[str, object]]] = {}
    for row in sorted(rows, key=lambda row: row[along]) if along in numeric else rows:
        lines.setdefault(", ".join(f"{key}={row[key]}" for key in others), []).append(row)
    made = []
    for metric, title in panels.items():
        chart = figure(300, showlegend=bool(others), xaxis_title=label(along), yaxis_title=title)
        for (name, points), color in zip(lines.items(), cycle(PALETTE)):
            chart.add_scatter(
                x=[point[along] if along in numeric else label(point[along]) for point in points],
                y=[point[metric] for point in points],
                name=label(name),
                mode="lines+markers",
                line_color=color,
                **hover(f"{label(along)} {label(p[along])}<br>{title}: {_shown(metric, p[metric])}" for p in points),
                marker={"size": 7, "symbol": ["circle-open" if point["underloaded"] else "circle" for point in points]},
            )
        if along == "lanes":
            chart.update_xaxes(whole_axis(along, max((row[along] for row in rows), default=0)))
        limit = getattr(sweep.targets, metric.replace("_p90", ""), None)
        if limit and lines:
            ends = [chart.data[0].x[0], chart.data[0].x[-1]]
            chart.add_scatter(
                x=ends, y=[limit] * 2, name="target", mode="lines", line={"color": RED, "dash": "dot"}, hoverinfo="skip"
            )
        if metric.endswith("_ms"):
            chart.update_yaxes(time_axis(title, pl.Series([limit, *(row[metric] for row in rows)], dtype=pl.Float64)))
        made.append(chart.update_yaxes(tickformat=".0%") if metric == "cache_reuse" else chart)
    return made


def sweep_figure(sweep: Sweep) -> go.Figure:
    return side_by_side(sweep_panels(sweep))
