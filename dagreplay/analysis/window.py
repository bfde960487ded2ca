"""The part of a run that its figures cover, so that pages and comparisons use the same requests as its summary."""

import polars as pl

from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from graphcore.units import NS_PER_MS


def window_s(run: Run) -> tuple[float, float]:
    """In seconds since the origin."""
    return 0, run.metrics["duration_s"]


def measured_records(run: Run) -> pl.DataFrame:
    return run.records


def measured_values(run: Run, metric: SpreadMetric) -> pl.Series:
    """For each measured record, or each play. Unfinished requests count as at least their wait, as in the summary."""
    if metric == "play_time_ms":
        return run.plays[metric]
    records = measured_records(run)
    if metric == "connect_ms":
        return records["connect_ns"] / NS_PER_MS
    waits_count = (spread := run.metrics[metric]) and spread["unfinished"]
    return records[metric].fill_null(records["cut_short_ms"]) if waits_count else records[metric]
