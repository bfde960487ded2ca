"""A run as AIPerf's result files, for tools that already read those."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, BinaryIO

import msgspec
import polars as pl

from dagreplay.analysis.window import measured_records
from dagreplay.runs.run import Run
from dagreplay.support.basics import log
from dagreplay.support.version import VERSION
from graphcore.copies import prefix_of, split_name
from graphcore.record import FAILURES
from graphcore.units import NS_PER_S, s_to_ns

_SCHEMA_VERSION = "1.4"
_PERCENTILES = (1, 5, 10, 25, 50, 75, 90, 95, 99)
_ROWS_PER_WRITE = 10_000
_OK = pl.col("status") == "ok"
_METRICS = {
    "time_to_first_token": (pl.when(_OK).then("ttft_ms"), "ms"),
    "request_latency": (pl.col("latency_ms"), "ms"),
    "inter_token_latency": (pl.when(_OK).then("itl_ms"), "ms"),
    "output_token_throughput_per_user": (
        pl.when(_OK & (pl.col("itl_ms") > 0)).then(1000 / pl.col("itl_ms")),
        "tokens/sec/user",
    ),
    "input_sequence_length": (pl.when(_OK).then(pl.coalesce("usage_prompt_tokens", "input_length")), "tokens"),
    "output_sequence_length": (pl.when(_OK).then("usage_completion_tokens"), "tokens"),
    "usage_prompt_tokens": (pl.when(_OK).then("usage_prompt_tokens"), "tokens"),
    "usage_completion_tokens": (pl.when(_OK).then("usage_completion_tokens"), "tokens"),
}


def _sent(records: pl.DataFrame) -> pl.DataFrame:
    sent = records.drop_nulls(["start_perf_ns", "end_perf_ns"]).sort("start_perf_ns")
    return sent.with_columns(**{name: value for name, (value, _) in _METRICS.items()})


def _lineage(run: Run, play: str, session: str) -> list[str]:
    """A session, its parent, and so on up."""
    copy, own_play = split_name(run.graph, play) if run.manifest.replay.steady else (0, play)
    prefix = prefix_of(run.graph, copy)
    line = [session.removeprefix(prefix)]
    while (parent := run.graph.parent_sessions.get((own_play, line[-1]))) and parent not in line:
        line.append(parent)
    return [prefix + name for name in line]


def _session_ids(sent: pl.DataFrame) -> Callable[[str, str], str]:
    """A session's id is its own only within its play, and AIPerf's must be so in the whole run."""
    sessions = sent.select("play_id", "session_id").unique()
    if sessions["session_id"].is_unique().all():
        return lambda _, session: session
    return lambda play, session: f"{play.replace('%', '%25').replace('/', '%2F')}/{session}"


def _write_requests(run: Run, file: BinaryIO) -> None:
    to_unix_ns = s_to_ns(datetime.fromisoformat(run.manifest.started_at).timestamp()) - run.manifest.origin_perf_ns
    sent = _sent(run.records.filter(pl.col("phase").ne_missing("drain"))).with_columns(
        # Despite its name, AIPerf's session_num numbers the requests, in the order that their credits were issued.
        number=pl.col("due_perf_ns").rank("ordinal").over("phase") - 1,
        turn=pl.int_range(pl.len()).over("play_id", "session_id"),
    )
    session_ids = _session_ids(sent)

    def line(row: dict[str, Any]) -> dict[str, object]:
        lineage = [session_ids(row["play_id"], name) for name in _lineage(run, row["play_id"], row["session_id"])]
        metadata = {
            "session_num": row["number"],
            "x_request_id": row["request_id"],
            "x_correlation_id": lineage[0],
            "conversation_id": lineage[0],
            "turn_index": row["turn"],
            "credit_issued_ns": row["due_perf_ns"] + to_unix_ns,
            "request_start_ns": row["start_perf_ns"] + to_unix_ns,
            "request_end_ns": (row["last_event_perf_ns"] or row["end_perf_ns"]) + to_unix_ns,
            "worker_id": "dagreplay",
            "record_processor_id": "dagreplay",
            "benchmark_phase": "warmup" if row["phase"] == "warmup" else "profiling",
            "was_cancelled": row["status"] == "cancelled",
            "agent_depth": len(lineage) - 1,
            "root_correlation_id": lineage[-1],
            **({"parent_correlation_id": lineage[1]} if len(lineage) > 1 else {}),
        }
        metrics = {
            name: {"value": row[name], "unit": unit} for name, (_, unit) in _METRICS.items() if row[name] is not None
        }
        error = {"error": {"code": row["http_status"], "type": row["status"], "message": row["error"]}}
        return {"metadata": metadata, "metrics": metrics, **({} if row["status"] == "ok" else error)}

    for rows in sent.iter_slices(_ROWS_PER_WRITE):
        file.write(msgspec.json.Encoder().encode_lines(map(line, rows.to_dicts())))


def _write_totals(run: Run, file: BinaryIO) -> None:
    sent = _sent(measured_records(run))
    good = sent.filter(_OK)
    series = {name: good[name] for name in _METRICS}
    if unfinished := sent["cut_short_ms"].count():
        log.warning(
            f"AIPerf's summary has no mark for a lower bound. Its TTFT and latency count {unfinished:,} unfinished "
            "requests as the time that they had waited, so they may really be higher."
        )
        series |= {
            "time_to_first_token": sent["ttft_ms"].fill_null(sent["cut_short_ms"]),
            "request_latency": sent["latency_ms"].fill_null(sent["cut_short_ms"]),
        }
    started = datetime.fromisoformat(run.manifest.started_at) + timedelta(seconds=run.window_s[0])
    totals: dict[str, object] = {"schema_version": _SCHEMA_VERSION, "exported_by": f"dagreplay {VERSION}"}
    for name, (_, unit) in _METRICS.items():
        if len(values := series[name].drop_nulls().cast(pl.Float64)):
            totals[name] = {
                "unit": unit,
                "avg": values.mean(),
                **{f"p{rank}": values.quantile(rank / 100, "linear") for rank in _PERCENTILES},
                "min": values.min(),
                "max": values.max(),
                "std": values.std(ddof=0),
                "count": len(values),
                "sum": values.sum(),
            }
    duration_s = (
        good.select(pl.col("last_token_perf_ns").max() - pl.col("start_perf_ns").min()).item() or 0
    ) / NS_PER_S
    duration_s = run.metrics["duration_s"] if unfinished or run.manifest.replay.steady else duration_s
    output_tokens = None if good["output_sequence_length"].has_nulls() else float(good["output_sequence_length"].sum())
    for name, unit, value in (
        ("request_count", "requests", len(good)),
        ("error_request_count", "requests", measured_records(run)["status"].is_in(FAILURES).sum() or None),
        ("benchmark_duration", "sec", duration_s),
        ("request_throughput", "requests/sec", len(good) / duration_s if duration_s else None),
        ("output_token_throughput", "tokens/sec", output_tokens / duration_s if duration_s and output_tokens else None),
        ("total_isl", "tokens", float(good["input_sequence_length"].sum())),
        ("total_osl", "tokens", output_tokens),
    ):
        if value is not None:
            totals[name] = {"unit": unit, "avg": float(value)}
    totals |= {
        "was_cancelled": bool(
            (cut_off := run.manifest.cut_off) and not (cut_off.planned and run.manifest.replay.steady)
        ),
        "is_complete": run.manifest.complete,
        "start_time": started,
        "end_time": started + timedelta(seconds=run.metrics["duration_s"]),
    }
    file.write(msgspec.json.format(msgspec.json.encode(totals)))


AIPERF_FILES: dict[str, Callable[[Run, BinaryIO], None]] = {
    "profile_export.jsonl": _write_requests,
    "profile_export_aiperf.json": _write_totals,
}
