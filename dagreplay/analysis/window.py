"""The part of a run that its figures cover, so that pages and comparisons use the same requests as its summary."""

import polars as pl

from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from graphcore.units import NS_PER_MS


def measured_records(run: Run) -> pl.DataFrame:
    return run.records.filter(phase="measured") if run.manifest.replay.steady else run.records


def measured_plays(run: Run) -> pl.DataFrame:
    """In a steady run, those that began in the window."""
    if not run.manifest.replay.steady:
        return run.plays
    began_earlier = run.records.filter(phase="warmup").select("play_id")
    plays = run.plays.join(measured_records(run), on="play_id", how="semi", maintain_order="left")
    return plays.join(began_earlier, on="play_id", how="anti", maintain_order="left")


def measured_values(run: Run, metric: SpreadMetric) -> pl.Series:
    """For each measured record, or each play. Unfinished requests count as at least their wait, as in the summary."""
    if metric == "play_time_ms":
        return measured_plays(run)[metric]
    records = measured_records(run)
    if metric == "connect_ms":
        return records["connect_ns"] / NS_PER_MS
    waits_count = (spread := run.metrics[metric]) and spread["unfinished"]
    return records[metric].fill_null(records["cut_short_ms"]) if waits_count else records[metric]
