"""The figures of one run. Each holds a bounded number of points, however large the run."""

from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
import polars as pl

from dagreplay.analysis.window import measured_values
from dagreplay.reporting.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALETTE,
    PURPLE,
    RED,
    SHARE_AXIS,
    distribution,
    figure,
    hover,
    label,
    over_time,
    shade_outside,
    side_by_side,
    time_axis,
    time_unit,
    whole_axis,
)
from dagreplay.reporting.server_figures import cluster_line, replicas_figure
from dagreplay.reporting.timeline import timeline_figure
from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from dagreplay.runs.summary import METRIC_LABELS, PROMPT_PART_LABELS
from dagreplay.support.display import format_duration, format_ms, format_number, format_share
from graphcore.errors import InputError
from graphcore.wording import counted

FAILED = ~pl.col("status").is_in(["ok", "cancelled", "skipped"])
_TIME_BINS = 240
_REQUESTS_PER_BIN = 10
_PLAYS_DRAWN = 400
_PROMPT_COLORS = (GREEN, BLUE, PURPLE, ORANGE, GREY)
_LATENCY_METRICS: tuple[SpreadMetric, ...] = ("ttft_ms", "itl_ms", "latency_ms", "play_time_ms")


def _span_s(run: Run) -> float:
    return max(run.window_s[1], run.records.select(pl.col("end_s").max()).item() or 0) or 1


def _over_time(run: Run, **layout: object) -> tuple[go.Figure, float]:
    unit, unit_s = time_unit(_span_s(run))
    chart = figure(xaxis_title=f"{unit} since the origin", showlegend=True).update_layout(**layout)
    return shade_outside(chart, run, unit_s), unit_s


def _binned(run: Run, *aggregates: pl.Expr) -> pl.DataFrame:
    bins = max(1, min(_TIME_BINS // 2, len(run.records) // _REQUESTS_PER_BIN))
    width_s = _span_s(run) / bins
    middle = ((pl.col("start_s") // width_s + 0.5) * width_s).alias("at_s")
    return run.records.lazy().drop_nulls("start_s").group_by(middle).agg(*aggregates).sort("at_s").collect()


def _mean_open(spans: pl.DataFrame, edges_s: np.ndarray) -> np.ndarray:
    """How many spans are open, on average, between each pair of edges."""

    def area(column: str) -> np.ndarray:
        times_s = np.sort(spans[column].to_numpy())
        passed = np.searchsorted(times_s, edges_s)
        return np.asarray(passed * edges_s - np.concatenate([[0], np.cumsum(times_s)])[passed])

    return np.asarray(np.diff(area("start_s") - area("end_s")) / np.diff(edges_s))


def load_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, yaxis={"title": "requests or plays", "rangemode": "tozero"})
    edges_s = np.linspace(0, _span_s(run), _TIME_BINS + 1)
    for name, frame, color in (("requests in flight", run.records, BLUE), ("plays in progress", run.plays, GREY)):
        mean = _mean_open(frame.select("start_s", "end_s").drop_nulls(), edges_s)
        line = over_time(edges_s[:-1], mean, unit_s, name, format_number)
        chart.add_trace(line.update(line={"color": color, "shape": "hv"}))
    if len(waiting := cluster_line(run, "waiting")):
        line = over_time(waiting["at_s"], waiting["waiting"], unit_s, "requests in a queue", format_number)
        chart.add_trace(line.update(line_color=ORANGE))
    failures, _ = np.histogram(run.records.filter(FAILED)["end_s"].drop_nulls(), edges_s)
    if failures.any():
        marks = over_time(edges_s[:-1][failures > 0], failures[failures > 0], unit_s, "failed requests", format_number)
        chart.add_trace(marks.update(y=0 * marks.y, mode="markers", marker={"symbol": "x", "color": RED, "size": 8}))
    return chart


def cache_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, legend_traceorder="normal", yaxis={"title": "share of prompt tokens", **SHARE_AXIS})
    parts = {"usage_cached_tokens": "reported as cached"}
    if run.metrics["prompt_tokens"]:
        parts = {str(name): text for name, text in PROMPT_PART_LABELS.items()}
    prompt = pl.col("usage_prompt_tokens")
    shares = _binned(
        run,
        *(
            pl.col(name).filter(prompt.is_not_null()).sum() / prompt.filter(pl.col(name).is_not_null()).sum()
            for name in parts
        ),
    )
    for (name, text), color in zip(parts.items(), cycle(_PROMPT_COLORS)):
        known = shares.filter(pl.col(name).is_finite())
        if known[name].sum():
            area = over_time(known["at_s"], known[name], unit_s, text, format_share)
            chart.add_trace(area.update(stackgroup="all", line={"color": color, "width": 0.5}))
    if run.metrics["cache_reuse"] is None:
        chart.add_annotation(text="The server reported no cached tokens.", showarrow=False, xref="paper", yref="paper")
    ideal = [run.metrics["ideal_cache_reuse"]] * 2
    line = over_time([0, _span_s(run)], ideal, unit_s, "what the trace allows", format_share)
    return chart.add_trace(line.update(line={"color": GREY, "dash": "dot", "width": 1.5}))


def lateness_figure(run: Run) -> go.Figure:
    chart, unit_s = _over_time(run, yaxis={"title": "start after deadline (ms)", "rangemode": "tozero"})
    late = pl.col("lateness_ms")
    bins = _binned(run, late.median().alias("median"), late.max().alias("worst"))
    for name, color in (("median", BLUE), ("worst", ORANGE)):
        chart.add_trace(over_time(bins["at_s"], bins[name], unit_s, name, format_ms).update(line_color=color))
    return chart


def latency_panels(runs: Mapping[str, Run]) -> list[go.Figure]:
    """A panel for each metric that any of the runs has."""
    panels = []
    for metric in _LATENCY_METRICS:
        series = [measured_values(run, metric) for run in runs.values()]
        if any(values.count() for values in series):
            panel = figure(260, showlegend=len(runs) > 1, xaxis=time_axis(METRIC_LABELS[metric], *series))
            for name, values, color in zip(runs, series, cycle(PALETTE)):
                panel.add_trace(distribution(values, name if len(runs) > 1 else METRIC_LABELS[metric], color))
            panels.append(panel.update_yaxes(title="share at or below", **SHARE_AXIS))
    return panels


def play_outcomes(run: Run) -> pl.DataFrame:
    """The plays that began, slowest first, with how many of each one's requests `failed` and were `skipped`."""
    lost = run.records.group_by("play_id").agg(failed=FAILED.sum(), skipped=(pl.col("status") == "skipped").sum())
    plays = run.plays.drop_nulls("end_s").with_columns(pl.coalesce("start_s", "end_s"))
    plays = plays.join(lost, on="play_id", maintain_order="left")
    return plays.sort(pl.col("end_s") - pl.col("start_s"), descending=True, maintain_order=True)


def play_in_words(play: Mapping[str, Any]) -> str:
    lost = "".join(f", {play[name]:,} {name}" for name in ("failed", "skipped") if play[name])
    return f"{format_duration(play['end_s'] - play['start_s'])}, {counted(play['requests'], 'request')}{lost}"


def plays_figure(run: Run) -> go.Figure:
    plays = play_outcomes(run).sort("start_s", "play_id").with_row_index("order")
    row = "lane" if run.manifest.replay.lanes is not None else "order"
    failed = plays.filter(pl.col("failed") > 0)
    if row == "lane" and len(plays) > _PLAYS_DRAWN:  # Whole lanes, so that no gap is drawn where there was none.
        plays = plays.filter((pl.col("lane").rank("max") <= _PLAYS_DRAWN) | (pl.col("lane") == 0))
    groups = {
        ("whole", BLUE): plays.filter(pl.col("ok") == pl.col("requests")),
        ("cut off", GREY): plays.filter(pl.col("ok") < pl.col("requests"), failed=0),
        ("with a failure", RED): failed,
    }
    last = pl.concat(groups.values()).select(pl.col(row).max()).item() or 0
    rows = whole_axis("lane" if row == "lane" else "play", last)
    chart, unit_s = _over_time(run, barmode="overlay", yaxis={**rows, "range": [last + 0.6, -0.6]})
    for (name, color), frame in groups.items():
        # An outline shows a play that failed at once, and parts the plays of a lane.
        outline = {"color": RED, "width": 2} if color == RED else {"color": "white", "width": 0.5 * (row == "lane")}
        if len(drawn := frame.gather_every(len(frame) // (_PLAYS_DRAWN + 1) + 1)):
            chart.add_bar(
                orientation="h",
                name=name,
                base=drawn["start_s"] / unit_s,
                x=(drawn["end_s"] - drawn["start_s"]) / unit_s,
                y=drawn[row],
                width=0.8,
                marker={"color": color, "line": outline},
                **hover(f"{label(play['play_id'])}<br>{play_in_words(play)}" for play in drawn.to_dicts()),
            )
    return chart


RUN_FIGURES: dict[str, Callable[[Run], go.Figure]] = {
    "plays": plays_figure,
    "latency": lambda run: side_by_side(latency_panels({"": run}) or [figure()]),
    "load": load_figure,
    "cache": cache_figure,
    "replicas": replicas_figure,
    "lateness": lateness_figure,
}


def run_figure(run: Run, kind: str, play_id: str | None) -> go.Figure:
    if kind == "timeline":
        return timeline_figure(run, play_id or next(iter([*play_outcomes(run)["play_id"], *run.plays["play_id"]]), ""))
    if kind not in RUN_FIGURES:
        raise InputError(f"There is no plot {kind!r}. Choose from: timeline, {', '.join(RUN_FIGURES)}.")
    return RUN_FIGURES[kind](run)
