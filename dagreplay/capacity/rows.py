"""A sweep's result for one point: the columns of sweep.csv after the values that were varied."""

from typing import Literal

from msgspec import Struct


class PointRow(Struct, kw_only=True):
    """A point that could not be simulated has only its status and error."""

    status: Literal["ok", "errors", "failed"]
    underloaded: bool | None = None
    duration_s: float | None = None
    window_s: float | None = None
    requests_ok: int | None = None
    requests_failed: int | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    cache_reuse: float | None = None
    floor_gated_share: float | None = None
    mean_queued_ms: float | None = None
    preemptions: int | None = None
    ttft_mean_ms: float | None = None
    ttft_p50_ms: float | None = None
    ttft_p90_ms: float | None = None
    ttft_p99_ms: float | None = None
    itl_mean_ms: float | None = None
    itl_p50_ms: float | None = None
    itl_p90_ms: float | None = None
    itl_p99_ms: float | None = None
    latency_mean_ms: float | None = None
    latency_p50_ms: float | None = None
    latency_p90_ms: float | None = None
    latency_p99_ms: float | None = None
    play_time_mean_s: float | None = None
    play_time_p50_s: float | None = None
    play_time_p90_s: float | None = None
    play_time_p99_s: float | None = None
    lower_bounds: str = ""
    """The columns above that are only lower bounds, with spaces between."""
    outside_fit: str | None = None
    """How the load lies outside the range that the server was fitted on, if it does."""
    goodput_per_s: float | None = None
    attainment: float | None = None
    meets_targets: bool | None = None
    error: str | None = None


TARGET_COLUMNS = ("goodput_per_s", "attainment", "meets_targets")


def failed_row(error: str) -> PointRow:
    return PointRow(status="failed", error=error)
