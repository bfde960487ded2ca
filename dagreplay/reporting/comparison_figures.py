"""The figures of a comparison."""

import plotly.graph_objects as go

from dagreplay.analysis.comparison import Comparison
from dagreplay.analysis.headlines import signed
from dagreplay.reporting.charts import (
    BLUE,
    GREY,
    PALETTE,
    SHARE_AXIS,
    distribution,
    figure,
    hover,
    label,
    side_by_side,
    time_axis,
)
from dagreplay.runs.results import RequestMetric
from dagreplay.runs.summary import METRIC_LABELS
from dagreplay.support.display import format_ms

_METRICS: tuple[RequestMetric, ...] = ("latency_ms", "ttft_ms", "itl_ms")
_POINTS_DRAWN = 2000
_ERROR_RANGE = (-1, 3)


def agreement_panels(comparison: Comparison, name: str = "B") -> list[go.Figure]:
    """Each request's latency in the second run against A, and the distribution of the changes."""
    assert comparison.joined is not None
    pairs = comparison.joined.select("request_id", "latency_ms_a", "latency_ms_b").drop_nulls()
    pairs = pairs.gather_every(len(pairs) // _POINTS_DRAWN + 1)
    _, first, second = pairs.get_columns()
    points = figure(
        340,
        showlegend=False,
        xaxis=time_axis("latency in A", first, second),
        yaxis=time_axis(f"latency in {name}", first, second),
    )
    ends = [first.min(), first.max()]
    points.add_scatter(x=ends, y=ends, mode="lines", line={"color": GREY, "width": 1}, hoverinfo="skip")
    points.add_scatter(
        x=first.to_numpy(),
        y=second.to_numpy(),
        mode="markers",
        marker={"color": BLUE, "size": 5, "opacity": 0.55},
        **hover(f"{label(key)}<br>{format_ms(a)} in A, {format_ms(b)} in {name}" for key, a, b in pairs.rows()),
    )
    changes = figure(
        340,
        showlegend=True,
        xaxis={"title": f"change from A to {name}, up to +300%", "tickformat": "+.3~%"},
        yaxis={"title": "share of requests", **SHARE_AXIS},
    )
    for metric, color in zip(_METRICS, PALETTE, strict=False):
        errors = comparison.relative_errors(metric).clip(*_ERROR_RANGE)
        changes.add_trace(distribution(errors, METRIC_LABELS[metric], color, signed))
    return [points, changes]


def agreement_figure(comparison: Comparison) -> go.Figure:
    return side_by_side(agreement_panels(comparison))
