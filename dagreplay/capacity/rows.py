"""A sweep's result for one point: the columns of sweep.csv after the values that were varied."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dagreplay.runs.attainment import share_met

Bottleneck = Literal["prefill", "decode", "KV memory"]


class PointRow(Struct, kw_only=True):
    """A point that could not be simulated has only its status and error."""

    status: Literal["ok", "errors", "failed"]
    underloaded: bool | None = None
    duration_s: float | None = None
    window_s: float | None = None
    windows: int | None = None
    """How many steady runs a search pooled."""
    requests_ok: int | None = None
    requests_failed: int | None = None
    requests_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    user_tokens_per_s: float | None = None
    """The median."""
    mean_plays: float | None = None
    mean_in_flight: float | None = None
    not_steady: bool | None = None
    cache_reuse: float | None = None
    floor_gated_share: float | None = None
    mean_queued_ms: float | None = None
    mean_waiting: float | None = None
    """Requests in the server's queues."""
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
    plain_attainment: float | None = None
    meets_targets: bool | None = None
    bottleneck: Bottleneck | None = None
    """What most of the misses waited for."""
    hot_replica: bool | None = None
    """Whether most of them were on one replica."""
    lateness_p99_ms: float | None = None
    run: str | None = None
    """Its run folders, within the sweep's, with spaces between."""
    error: str | None = None
    # These are not columns.
    tallies: tuple[float, float, float | None, float | None] | None = None
    """The arguments of `share_met`, so that windows can be pooled."""
    records: int | None = None
    reachable: dict[str, float] | None = None
    """For an idle server that missed the targets, the nearest that it meets."""


COLUMNS = PointRow.__struct_fields__[: PointRow.__struct_fields__.index("tallies")]
TARGET_COLUMNS = ("goodput_per_s", "attainment", "plain_attainment", "meets_targets", "bottleneck", "hot_replica")
LIVE_COLUMNS = ("lateness_p99_ms", "run")
_SUMS = ("requests_ok", "requests_failed", "preemptions", "records")
_MEANS = [name for name, kind in PointRow.__annotations__.items() if kind == float | None]


def failed_row(error: str) -> PointRow:
    return PointRow(status="failed", error=error)


def pooled_share(rows: Sequence[PointRow]) -> float:
    requests_met, requests, *plays = zip(*(row.tallies for row in rows if row.tallies), strict=True)
    return share_met(sum(requests_met), sum(requests), *(None if None in each else sum(each) for each in plays))


def pooled(rows: Sequence[PointRow], wanted_attainment: float) -> PointRow:
    """Several windows of one point as one row. Counts add up, and other figures are the mean of the windows'."""
    if failed := next((row for row in rows if row.status == "failed"), None):
        return failed
    known = {name: [v for row in rows if (v := getattr(row, name)) is not None] for name in PointRow.__struct_fields__}
    causes: Counter[Bottleneck | None] = Counter()
    hot: Counter[bool | None] = Counter()
    for row in rows:  # Each window votes with its misses.
        missed = round(row.tallies[1] - row.tallies[0]) if row.tallies and row.bottleneck else 0
        causes[row.bottleneck] += missed
        hot[row.hot_replica] += missed
    return replace(
        rows[0],
        **{name: sum(known[name]) if known[name] else None for name in _SUMS},
        **{name: fmean(known[name]) if known[name] else None for name in _MEANS if name != "attainment"},
        status="errors" if "errors" in known["status"] else "ok",
        windows=len(rows),
        not_steady=2 * sum(known["not_steady"]) > len(rows),
        lower_bounds=" ".join(dict.fromkeys(" ".join(known["lower_bounds"]).split())),
        run=" ".join(known["run"]) or None,
        error=next(iter(known["error"]), None),
        outside_fit=next(iter(known["outside_fit"]), None),
        tallies=None,
        attainment=pooled_share(rows),
        meets_targets=pooled_share(rows) >= wanted_attainment,
        bottleneck=causes.most_common(1)[0][0],
        hot_replica=hot.most_common(1)[0][0],
    )
