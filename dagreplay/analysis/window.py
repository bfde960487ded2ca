"""The part of a run that its figures cover, so that pages and comparisons use the same requests as its summary."""

import polars as pl

from dagreplay.runs.results import SpreadMetric
from dagreplay.runs.run import Run
from graphcore.units import NS_PER_MS, NS_PER_S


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
        return _play_times_ms(run)
    records = measured_records(run)
    if metric == "connect_ms":
        return records["connect_ns"] / NS_PER_MS
    waits_count = (spread := run.metrics[metric]) and spread["unfinished"]
    return records[metric].fill_null(records["cut_short_ms"]) if waits_count else records[metric]


def _play_times_ms(run: Run) -> pl.Series:
    plays = measured_plays(run)
    if not ((spread := run.metrics["play_time_ms"]) and spread["unfinished"]):
        return plays["play_time_ms"]
    status, cut_off = pl.col("status"), run.manifest.cut_off
    cut_off_s = (cut_off.at_perf_ns - run.manifest.origin_perf_ns) / NS_PER_S if cut_off else 0
    was_stopped = status.is_in(["cancelled", "timeout"]).any() & (status != "error").all()
    last_s = pl.when(status == "cancelled").then(cut_off_s).otherwise("end_s").max()
    stops = run.records.group_by("play_id").agg(stop_s=pl.when(was_stopped).then(last_s))
    waited_ms = 1000 * (pl.col("stop_s") - pl.col("start_s"))
    return (
        plays.join(stops, on="play_id", maintain_order="left")
        .select(pl.coalesce("play_time_ms", waited_ms))
        .to_series()
    )
