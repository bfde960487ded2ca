"""Each play's critical path, followed back from its last request through `gate` and `gated_by`."""

import numpy as np
import polars as pl

from dagreplay.runs.run import Run
from graphcore.record import LEAD_GATES

PARTS = {
    "connect": "connection set-up",
    "queueing": "queueing",
    "prefill": "prefill",
    "transfer": "KV transfer",
    "decode": "decode",
    "stream_tail": "stream tail",
    "unsplit": "server time with no token stamps",
    "tool_delay": "tool delay",
    "floor_wait": "floor wait",
    "client_lateness": "client lateness",
}


def part_labels(run: Run) -> dict[str, str]:
    if run.manifest.mode == "sim":
        absent = ("connect",) if run.manifest.server.get("prefill") else ("connect", "transfer")
        return {part: label for part, label in PARTS.items() if part not in absent}
    return {
        part: "queueing and prefill" if part == "prefill" else label
        for part, label in PARTS.items()
        if part not in ("queueing", "transfer")
    }


def critical_steps(records: pl.DataFrame) -> pl.DataFrame:
    """The requests on each play's path, in order, with the nanoseconds that each adds to each part.

    A play's parts add up to the time from its lead's dispatch to its last end. A play is left out if a
    record on its path was lost.
    """
    names = [
        "request_id",
        "play_id",
        "session_id",
        "status",
        "gate",
        "gated_by",
        "output_length",
        "queued_ns",
        "requeued_ns",
        "connect_ns",
        "transfer_ns",
    ]
    ended = records.select(*names, "^.*_perf_ns$").filter(pl.col("end_perf_ns").is_not_null()).with_row_index("row")
    # A request that failed unsent, or is unreplayable, has its end for both events.
    ended = ended.with_columns(pl.coalesce("start_perf_ns", "end_perf_ns"))
    parents = ended.select(gated_by="request_id", parent="row")
    parent = ended.select("gated_by").join(
        parents.unique("gated_by"), on="gated_by", how="left", maintain_order="left"
    )["parent"]
    last = ended.group_by("play_id", maintain_order=True).agg(pl.col("row").get(pl.col("end_perf_ns").arg_max()))["row"]
    rows, served = _walk(last.to_list(), parent.to_list(), ended["gate"].to_list())
    steps = ended[rows].with_columns(served=pl.Series(served, dtype=pl.Boolean))
    return steps.with_columns(**{f"{part}_ns": value.fill_null(0) for part, value in _parts().items()}).drop("row")


def _walk(last_rows: list[int], parents: list[int | None], gates: list[str | None]) -> tuple[np.ndarray, list[bool]]:
    """Also says, for each row, whether the path runs through its completion or leaves at its dispatch."""
    rows: list[int] = []
    served: list[bool] = []
    for last in last_rows:
        path: list[int] = []
        row: int | None = last
        while row is not None and len(path) <= len(gates):  # Bounded, since an edited file could loop.
            path.append(row)
            if gates[row] in LEAD_GATES:
                path.reverse()
                rows += path
                served += [*(gates[step] == "completion" for step in path[1:]), True]
                break
            row = parents[row]
    return np.array(rows, np.int64), served


def _parts() -> dict[str, pl.Expr]:
    due, start, first, last, end = (
        pl.col(f"{e}_perf_ns") for e in ("due", "start", "first_token", "last_token", "end")
    )
    gate, served = pl.col("gate"), pl.col("served")
    queued, requeued = pl.col("queued_ns").fill_null(0), pl.col("requeued_ns").fill_null(0)
    first = (
        pl.when(first.is_null() & (pl.col("output_length") == 0) & (pl.col("status") == "ok"))
        .then(end)
        .otherwise(first)
    )
    last = pl.when(pl.col("status") == "ok").then(pl.coalesce(last, first)).otherwise(end)  # A cut stream has no tail.
    wait = due - pl.when(gate == "completion").then(end.shift()).otherwise(start.shift())
    connect, transfer = pl.col("connect_ns").fill_null(0), pl.col("transfer_ns").fill_null(0)
    return {
        "connect": pl.when(served).then(connect),
        "queueing": pl.when(served & first.is_not_null()).then(queued),
        "prefill": pl.when(served).then(first - start - connect - (queued - requeued) - transfer),
        "transfer": pl.when(served & first.is_not_null()).then(transfer),
        "decode": pl.when(served).then(last - first - requeued),
        "stream_tail": pl.when(served & first.is_not_null()).then(end - last),
        "unsplit": pl.when(served & first.is_null()).then(end - start - connect),
        "tool_delay": pl.when(gate.is_in(["completion", "dispatch"])).then(wait),
        "floor_wait": pl.when(gate == "floor").then(wait),
        "client_lateness": pl.when(~gate.is_in(LEAD_GATES)).then(start - due),
    }


def play_parts(steps: pl.DataFrame) -> pl.DataFrame:
    """A row for each play, slowest first."""
    return (
        steps.group_by("play_id")
        .agg(
            *(pl.col(f"{part}_ns").sum() for part in PARTS),
            duration_ns=pl.col("end_perf_ns").last() - pl.col("start_perf_ns").first(),
        )
        .sort("duration_ns", "play_id", descending=[True, False])
    )
