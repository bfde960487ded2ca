"""The figures of one run. Each holds a bounded number of points, however large the run."""

from collections.abc import Callable, Mapping

import numpy as np
import plotly.graph_objects as go
import polars as pl

from dagreplay.reporting.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    RED,
    distribution,
    figure,
    label,
    time_axis,
    time_unit,
)
from dagreplay.reporting.timeline import timeline_figure
from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from dagreplay.runs.summary import METRIC_LABELS, PROMPT_PART_LABELS
from graphcore.errors import InputError
from graphcore.units import NS_PER_S

_TIME_BINS = 240
_REQUESTS_PER_BIN = 10
_PLAYS_DRAWN = 400
_REPLICAS_DRAWN = 16
_PROMPT_COLORS = (GREEN, BLUE, PURPLE, RED, GREY)


def _over_time(run: Run, **layout: object) -> tuple[go.Figure, float]:
    unit, unit_s = time_unit(run.metrics["duration_s"])
    return figure(xaxis_title=f"{unit} since the origin", showlegend=True).update_layout(**layout), unit_s


def _binned(run: Run, unit_s: float, *aggregates: pl.Expr) -> pl.DataFrame:
    bins = max(1, min(_TIME_BINS // 2, len(run.records) // _REQUESTS_PER_BIN))
    width_s = (run.metrics["duration_s"] or 1) / bins
    middle = ((pl.col("start_s") // width_s + 0.5) * width_s / unit_s).alias("at")
    return run.records.lazy().drop_nulls("start_s").group_by(middle).agg(*aggregates).sort("at").collect()


def _mean_open(spans: pl.DataFrame, edges_s: np.ndarray) -> np.ndarray:
    """How many spans are open, on average, between each pair of edges."""

    def area(column: str) -> np.ndarray:
        times_s = np.sort(spans[column].to_numpy())
        passed = np.searchsorted(times_s, edges_s)
        return np.asarray(passed * edges_s - np.concatenate([[0], np.cumsum(times_s)])[passed])

    return np.asarray(np.diff(area("start_s") - area("end_s")) / np.diff(edges_s))


def load_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, yaxis={"rangemode": "tozero"})
    edges_s = np.linspace(0, run.metrics["duration_s"] or 1, _TIME_BINS + 1)
    for name, frame, color in (("requests in flight", run.records, BLUE), ("plays in progress", run.plays, GREY)):
        mean = _mean_open(frame.select("start_s", "end_s").drop_nulls(), edges_s)
        chart.add_scatter(x=edges_s[:-1] / unit_s, y=mean.round(3), name=name, line={"color": color, "shape": "hv"})
    if not run.replicas.is_empty():
        waiting = run.replicas.group_by("perf_ns").agg(pl.col("waiting").sum()).sort("perf_ns")
        at = (waiting["perf_ns"] - run.manifest.origin_perf_ns) / NS_PER_S / unit_s
        chart.add_scatter(x=at, y=waiting["waiting"], name="waiting in a queue", mode="lines", line_color=ORANGE)
    return chart


def cache_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(
        run,
        legend_traceorder="normal",
        yaxis={"tickformat": ".0%", "range": [0, 1.02], "title": "share of prompt tokens"},
    )
    parts = {"usage_cached_tokens": "reported as cached"}
    if run.metrics["prompt_tokens"]:
        parts = {str(name): text for name, text in PROMPT_PART_LABELS.items()}
    prompt = pl.col("usage_prompt_tokens")
    shares = _binned(
        run,
        unit_s,
        *(
            pl.col(name).filter(prompt.is_not_null()).sum() / prompt.filter(pl.col(name).is_not_null()).sum()
            for name in parts
        ),
    )
    for (name, text), color in zip(parts.items(), _PROMPT_COLORS, strict=False):
        known = shares.filter(pl.col(name).is_finite())
        if known[name].sum():
            chart.add_scatter(
                x=known["at"], y=known[name], name=text, stackgroup="all", line={"color": color, "width": 0.5}
            )
    if run.metrics["cache_reuse"] is None:
        chart.add_annotation(text="The server reported no cached tokens.", showarrow=False, xref="paper", yref="paper")
    span = [0, run.metrics["duration_s"] / unit_s]
    ideal = [run.metrics["ideal_cache_reuse"]] * 2
    return chart.add_scatter(
        x=span, y=ideal, name="what the trace allows", mode="lines", line={"color": "black", "dash": "dot", "width": 1}
    )


def replicas_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, yaxis={"tickformat": ".0%", "rangemode": "tozero", "title": "KV blocks in use"})
    server = run.manifest.server
    first_prefill = server.get("replicas", 1)
    in_pool = pl.col("replica") - first_prefill * (pl.col("replica") >= first_prefill)
    for (number,), samples in run.replicas.filter(in_pool < _REPLICAS_DRAWN).group_by("replica", maintain_order=True):
        pool, kind = (server, "replica") if number < first_prefill else (server["prefill"], "prefill replica")
        at = (samples["perf_ns"] - run.manifest.origin_perf_ns) / NS_PER_S / unit_s
        share = samples["held_blocks"] / pool["kv_blocks"]
        chart.add_scatter(x=at, y=share, name=f"{kind} {number}", mode="lines", line_width=1)
    return chart


def lateness_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, yaxis={"title": "start after deadline (ms)", "rangemode": "tozero"})
    late = pl.col("lateness_ms")
    bins = _binned(run, unit_s, late.median().alias("median"), late.max().alias("worst"))
    for name, color in (("median", BLUE), ("worst", ORANGE)):
        chart.add_scatter(x=bins["at"], y=bins[name], name=name, line_color=color, marker_size=4)
    return chart


def _at_least(run: Run, metric: SpreadMetric) -> pl.Series:
    """Unfinished requests count as at least their wait, as in the summary."""
    if metric == "play_time_ms":
        return run.plays[metric]
    waits_count = (spread := run.metrics[metric]) and spread["unfinished"]
    return run.records[metric].fill_null(run.records["cut_short_ms"]) if waits_count else run.records[metric]


def latency_figure(runs: Mapping[str, Run]) -> go.Figure:
    metrics: tuple[SpreadMetric, ...] = ("ttft_ms", "itl_ms", "latency_ms", "play_time_ms")
    chart = figure(280, len(metrics), showlegend=len(runs) > 1)
    for column, metric in enumerate(metrics, 1):
        series = [_at_least(run, metric) for run in runs.values()]
        for name, values, color in zip(runs, series, PALETTE, strict=False):
            chart.add_trace(distribution(values, name, color, legendgroup=name, showlegend=column == 1), 1, column)
        chart.update_xaxes(time_axis(METRIC_LABELS[metric], *series), col=column)
    return chart.update_yaxes(tickformat=".0%", range=[0, 1.02])


def plays_figure(run: Run) -> go.Figure:
    plays = run.plays.drop_nulls(["start_s", "end_s"]).with_row_index("order")
    laned = run.manifest.replay.lanes is not None
    chart, unit_s = _over_time(
        run, showlegend=False, barmode="overlay", yaxis={"title": "lane" if laned else "play", "autorange": "reversed"}
    )
    if laned:  # Whole lanes, so that no gap is drawn where there was none.
        plays = plays.filter(pl.col("lane").rank("max") <= _PLAYS_DRAWN) if len(plays) > _PLAYS_DRAWN else plays
    plays = plays.gather_every(len(plays) // _PLAYS_DRAWN + 1) if len(plays) > _PLAYS_DRAWN else plays
    return chart.add_bar(
        orientation="h",
        base=plays["start_s"] / unit_s,
        x=(plays["end_s"] - plays["start_s"]) / unit_s,
        y=plays["lane" if laned else "order"],
        marker={
            "color": [BLUE if whole else RED for whole in plays["ok"] == plays["requests"]],
            "line": {"color": "white", "width": 0.5 * laned},
        },
        hovertext=[label(play) for play in plays["play_id"]],
        hoverinfo="text",
    )


RUN_FIGURES: dict[str, Callable[[Run], go.Figure]] = {
    "plays": plays_figure,
    "latency": lambda run: latency_figure({"this run": run}),
    "load": load_figure,
    "cache": cache_figure,
    "replicas": replicas_figure,
    "lateness": lateness_figure,
}


def slowest_plays(run: Run) -> pl.DataFrame:
    return run.plays.sort(pl.col("end_s") - pl.col("start_s"), descending=True, nulls_last=True, maintain_order=True)


def run_figure(run: Run, kind: str, play_id: str | None) -> go.Figure:
    if kind == "timeline":
        return timeline_figure(run, play_id or next(iter(slowest_plays(run)["play_id"]), ""))
    if kind not in RUN_FIGURES:
        raise InputError(f"There is no plot {kind!r}. Choose from: timeline, {', '.join(RUN_FIGURES)}.")
    return RUN_FIGURES[kind](run)
