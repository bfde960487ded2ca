"""The figure of a comparison."""

import plotly.graph_objects as go

from dagreplay.analysis.comparison import Comparison
from dagreplay.reporting.charts import BLUE, GREY, PALETTE, distribution, figure, label, time_axis
from dagreplay.runs.results import RequestMetric
from dagreplay.runs.summary import METRIC_LABELS

_METRICS: tuple[RequestMetric, ...] = ("latency_ms", "ttft_ms", "itl_ms")
_POINTS_DRAWN = 3000
_ERROR_RANGE = (-1, 3)


def agreement_figure(comparison: Comparison) -> go.Figure:
    """Each request's latency in B against A, and the distribution of the changes."""
    assert comparison.joined is not None
    pairs = comparison.joined.select("request_id", "latency_ms_a", "latency_ms_b").drop_nulls()
    pairs = pairs.gather_every(len(pairs) // _POINTS_DRAWN + 1)
    chart = figure(340, 2)
    ends = [pairs["latency_ms_a"].min(), pairs["latency_ms_a"].max()]
    chart.add_scatter(
        x=ends, y=ends, mode="lines", line={"color": GREY, "width": 1}, showlegend=False, hoverinfo="skip"
    )
    chart.add_scatter(
        x=pairs["latency_ms_a"],
        y=pairs["latency_ms_b"],
        mode="markers",
        marker={"color": BLUE, "size": 5, "opacity": 0.55},
        hovertext=[label(request_id) for request_id in pairs["request_id"]],
        name="request",
        showlegend=False,
    )
    for metric, color in zip(_METRICS, PALETTE, strict=False):
        errors = comparison.relative_errors(metric).clip(*_ERROR_RANGE)
        curve = distribution(errors, METRIC_LABELS[metric], color).update(hovertemplate="%{y:.1%} up to %{x:+.1%}")
        chart.add_trace(curve, row=1, col=2)
    return chart.update_layout(
        xaxis=time_axis("latency in A", pairs["latency_ms_a"], pairs["latency_ms_b"]),
        yaxis=time_axis("latency in B", pairs["latency_ms_a"], pairs["latency_ms_b"]),
        xaxis2={"title": "change from A to B (shown up to +300%)", "tickformat": "+.0%"},
        yaxis2={"title": "share of requests", "tickformat": ".0%"},
        legend_x=0.55,
    )
