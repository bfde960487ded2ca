"""The figure of a sweep."""

from itertools import cycle

import plotly.graph_objects as go
import polars as pl

from dagreplay.capacity.sweep_result import Sweep
from dagreplay.reporting.charts import PALETTE, RED, figure, label, time_axis


def sweep_figure(sweep: Sweep) -> go.Figure:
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
    chart = figure(340, len(panels), showlegend=bool(others), margin_t=30 + 20 * -(-len(lines) // 4))
    for column, (metric, title) in enumerate(panels.items(), 1):
        for (name, points), color in zip(lines.items(), cycle(PALETTE)):
            chart.add_scatter(
                x=[point[along] if along in numeric else label(point[along]) for point in points],
                y=[point[metric] for point in points],
                name=label(name),
                mode="lines+markers",
                line_color=color,
                marker={"size": 7, "symbol": ["circle-open" if point["underloaded"] else "circle" for point in points]},
                legendgroup=name,
                showlegend=column == 1,
                row=1,
                col=column,
            )
        limit = getattr(sweep.targets, metric.replace("_p90", ""), None)
        if limit and lines:
            chart.add_hline(limit, line={"color": RED, "dash": "dot", "width": 1}, row=1, col=column)
        chart.update_xaxes(title=label(along), col=column).update_yaxes(title=title, col=column)
        if metric.endswith("_ms"):
            values_ms = pl.Series([limit, *(row[metric] for row in rows)], dtype=pl.Float64)
            chart.update_yaxes(time_axis(title, values_ms), col=column)
    return chart.update_layout(yaxis4_tickformat=".0%")
