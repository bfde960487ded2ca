"""The load as the server saw it, for one run or for several on the same axes."""

from collections.abc import Callable, Mapping
from itertools import cycle

import plotly.graph_objects as go
import polars as pl

from dagreplay.reporting.charts import PALETTE, figure, over_time, shade_outside, time_unit
from dagreplay.runs.run import Run
from dagreplay.support.display import format_number, format_share

_TIME_BINS = 120
_REPLICAS_DRAWN = 16
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "waiting": ("requests waiting", format_number),
    "running": ("requests running", format_number),
    "kv_used": ("KV cache in use", format_share),
}


def _by_replica(run: Run, name: str) -> pl.DataFrame:
    """Means over bins of time, each wide enough to hold a sample of every replica."""
    load = run.server_load.filter(pl.col("at_s") >= 0).drop_nulls(name)
    bins = max(1, min(_TIME_BINS, len(load) // (2 * max(1, load["replica"].n_unique()))))
    width_s = (load.select(pl.col("at_s").max()).item() or 1) / bins
    middle_s = ((pl.col("at_s") // width_s).clip(upper_bound=bins - 1) + 0.5) * width_s
    return load.group_by("replica", middle_s).agg(pl.col(name).mean()).sort("at_s", "replica")


def cluster_line(run: Run, name: str) -> pl.DataFrame:
    """`at_s`, and `name` over all replicas: requests are added up, and shares averaged."""
    over_replicas = pl.col(name).mean() if name == "kv_used" else pl.col(name).sum()
    return _by_replica(run, name).group_by("at_s", maintain_order=True).agg(over_replicas)


def server_panels(runs: Mapping[str, Run]) -> list[go.Figure]:
    """A panel for each figure that any of the runs has."""
    unit, unit_s = time_unit(max(run.window_s[1] for run in runs.values()))
    panels = []
    for name, (title, show) in _FIGURES.items():
        axis = {"title": title, "rangemode": "tozero", "tickformat": ".3~%" if name == "kv_used" else ""}
        panel = figure(260, showlegend=len(runs) > 1, xaxis_title=f"{unit} since the origin", yaxis=axis)
        for (run_name, run), color in zip(runs.items(), cycle(PALETTE)):
            if len(line := cluster_line(run, name)):
                drawn = over_time(line["at_s"], line[name], unit_s, f"{title} in {run_name}", show)
                panel.add_trace(drawn.update(name=run_name, line_color=color))
        panels += [panel] * bool(panel.data)
    return panels


def replicas_figure(run: Run) -> go.Figure:
    unit, unit_s = time_unit(run.window_s[1])
    chart = figure(
        showlegend=True,
        xaxis_title=f"{unit} since the origin",
        yaxis={"tickformat": ".3~%", "rangemode": "tozero", "title": "KV cache in use"},
    )
    # A simulated server numbers its prefill replicas after the others.
    first_prefill = run.manifest.server["replicas"] if run.manifest.server.get("prefill") else float("inf")
    for (number,), samples in (
        _by_replica(run, "kv_used").sort("replica", "at_s").group_by("replica", maintain_order=True)
    ):
        is_prefill = number >= first_prefill
        if (number - first_prefill if is_prefill else number) < _REPLICAS_DRAWN:
            name = f"{'prefill ' * is_prefill}replica {number}"
            chart.add_trace(over_time(samples["at_s"], samples["kv_used"], unit_s, name, format_share))
    return shade_outside(chart.update_traces(line_width=1), run, unit_s)
