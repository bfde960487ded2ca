"""A run's files as polars frames."""

from pathlib import Path
from typing import get_args, get_type_hints

import polars as pl

from dagreplay.runs.metrics import METRIC_EVENTS, define_metrics_ms
from graphcore.errors import InputError
from graphcore.units import NS_PER_MS, NS_PER_S


def schema_of(row_type: type) -> dict[str, type[pl.DataType]]:
    def dtype(hint: object) -> type[pl.DataType]:
        kinds = {hint, *get_args(hint)}
        return pl.Boolean if bool in kinds else pl.Int64 if int in kinds else pl.String

    return {name: dtype(hint) for name, hint in get_type_hints(row_type).items()}


def read_lines(path: Path, row_type: type, *, torn_end_allowed: bool = False) -> pl.DataFrame:
    schema = schema_of(row_type)
    content = path.read_bytes()
    if torn_end_allowed:
        content = content[: content.rfind(b"\n") + 1]
    try:
        return pl.read_ndjson(content, schema=schema) if content else pl.DataFrame(schema=schema)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path}: is damaged ({error}). dagreplay verify names the line.") from None


def with_metrics(records: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    """Adds times from the origin, and each request's metrics, which are null unless it is `ok`."""
    ok, tokens = pl.col("status") == "ok", pl.col("usage_completion_tokens")
    start, first, last, end = (pl.when(ok).then(f"{event}_perf_ns") for event in METRIC_EVENTS)
    return records.with_columns(
        start_s=(pl.col("start_perf_ns") - origin_ns) / NS_PER_S,
        end_s=(pl.col("end_perf_ns") - origin_ns) / NS_PER_S,
        **define_metrics_ms(start, first, last, end, pl.when(tokens > 1).then(tokens - 1)),
        lateness_ms=(pl.col("start_perf_ns") - pl.col("due_perf_ns")) / NS_PER_MS,
    )


def plays_frame(records: pl.DataFrame) -> pl.DataFrame:
    whole = (pl.col("status") == "ok").all()
    span_ns = pl.col("end_perf_ns").max() - pl.col("start_perf_ns").min()
    plays = records.group_by("play_id").agg(
        pl.col("lane").first(),
        pl.col("start_s").min(),
        pl.col("end_s").max(),
        play_time_ms=pl.when(whole).then(span_ns / NS_PER_MS),
        requests=pl.len(),
        ok=(pl.col("status") == "ok").sum(),
        sessions=pl.col("session_id").n_unique(),
        input_tokens=pl.col("input_length").sum(),
        output_tokens=pl.col("output_length").sum(),
    )
    return plays.sort("start_s", "play_id", nulls_last=True)
