"""A run's files as polars frames."""

from collections.abc import Mapping
from pathlib import Path
from typing import get_args, get_type_hints

import polars as pl

from dagreplay.runs.request_metrics import TIMING_FIELDS, Floats, Mask, play_times_ms, request_metrics
from graphcore.errors import InputError
from graphcore.record import Status
from graphcore.units import NS_PER_MS, NS_PER_S


def schema_of(row_type: type) -> dict[str, type[pl.DataType]]:
    def dtype(hint: object) -> type[pl.DataType]:
        kinds = {hint, *get_args(hint)}
        return (
            pl.Boolean if bool in kinds else pl.Int64 if int in kinds else pl.Float64 if float in kinds else pl.String
        )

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


def _timing(records: pl.DataFrame) -> dict[str, Floats]:
    return {name: records[name].cast(pl.Float64).to_numpy() for name in TIMING_FIELDS}


def _has_status(records: pl.DataFrame, *statuses: Status) -> Mask:
    return records["status"].is_in(statuses).fill_null(False).to_numpy()


def with_metrics(records: pl.DataFrame, origin_ns: int) -> pl.DataFrame:
    """Adds times from the origin, and each request's metrics, which are null unless they are known exactly."""
    measured = request_metrics(
        _timing(records), _has_status(records, "ok"), _has_status(records, "cancelled", "timeout")
    )
    arrays = (*measured.exact_ms.items(), ("cut_short_ms", measured.cut_short_ms))
    return records.with_columns(
        start_s=(pl.col("start_perf_ns") - origin_ns) / NS_PER_S,
        end_s=(pl.col("end_perf_ns") - origin_ns) / NS_PER_S,
        **{name: pl.Series(values, nan_to_null=True) for name, values in arrays},
        lateness_ms=(pl.col("start_perf_ns") - pl.col("due_perf_ns")) / NS_PER_MS,
    )


def plays_frame(records: pl.DataFrame, sizes: Mapping[str, int] | None = None) -> pl.DataFrame:
    """With `sizes`, a play has a time only if it has that many records."""
    first_rows = records.with_row_index().select(pl.col("index").first().over("play_id"))["index"]
    play_number = first_rows.cast(pl.Int64).to_numpy()
    times_ms = play_times_ms(_timing(records), _has_status(records, "ok"), play_number)[play_number]
    plays = (
        records.with_columns(play_time_ms=pl.Series(times_ms, nan_to_null=True))
        .group_by("play_id")
        .agg(
            pl.col("lane").max(),  # A request that primes the cache has none.
            pl.col("start_s").min(),
            pl.col("end_s").max(),
            play_time_ms=pl.col("play_time_ms").first(),
            requests=pl.len(),
            ok=(pl.col("status") == "ok").sum(),
            sessions=pl.col("session_id").n_unique(),
            input_tokens=pl.col("input_length").sum(),
            output_tokens=pl.col("output_length").sum(),
        )
    )
    if sizes is not None:
        is_whole = pl.Series([sizes.get(play_id) for play_id in plays["play_id"]], dtype=pl.Int64) == plays["requests"]
        plays = plays.with_columns(pl.when(is_whole).then("play_time_ms"))
    return plays.sort("start_s", "play_id", nulls_last=True)
