"""A run's files as polars frames."""

from pathlib import Path
from typing import get_args, get_type_hints

import polars as pl

from dagreplay.runs.request_metrics import TIMING_FIELDS, request_metrics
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
    """Adds times from the origin, and each request's metrics, which are null unless they are known exactly."""
    fields = {name: records[name].cast(pl.Float64).to_numpy() for name in TIMING_FIELDS}
    ok, cut_short = records["status"] == "ok", records["status"].is_in(["cancelled", "timeout"])
    measured = request_metrics(fields, ok.fill_null(False).to_numpy(), cut_short.fill_null(False).to_numpy())
    arrays = (*measured.exact_ms.items(), ("cut_short_ms", measured.cut_short_ms))
    return records.with_columns(
        start_s=(pl.col("start_perf_ns") - origin_ns) / NS_PER_S,
        end_s=(pl.col("end_perf_ns") - origin_ns) / NS_PER_S,
        **{name: pl.Series(values, nan_to_null=True) for name, values in arrays},
        lateness_ms=(pl.col("start_perf_ns") - pl.col("due_perf_ns")) / NS_PER_MS,
    )


def plays_frame(records: pl.DataFrame) -> pl.DataFrame:
    whole = ((pl.col("status") == "ok") & pl.col("client_stall_ns").is_null()).all()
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
