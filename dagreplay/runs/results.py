"""The counts and metrics of run.json. docs/records.md defines each."""

from typing import Literal, TypedDict

Statistic = Literal["mean", "p50", "p90", "p95", "p99", "max"]
RequestMetric = Literal["ttft_ms", "itl_ms", "latency_ms", "time_to_eof_ms"]
SpreadMetric = Literal[RequestMetric, "play_time_ms", "connect_ms", "lateness_ms"]
PromptPart = Literal["device_hit_tokens", "host_hit_tokens", "other_replica_tokens", "evicted_tokens", "unseen_tokens"]
Gap = Literal["no_token_seen", "one_delivery", "hidden_reasoning", "client_stall", "no_cached_count"]
"""Why a request that succeeded lacks a figure."""


class Spread(TypedDict):
    count: int
    mean: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float
    unfinished: int
    """How many of the values are only the time waited before a cut-off or a timeout."""
    lower_bounds: list[Statistic]
    """The statistics that those leave open."""


class Throughput(TypedDict):
    duration_s: float
    requests_per_s: float | None
    input_tokens_per_s: float | None
    output_tokens_per_s: float | None


class Metrics(Throughput):
    all_lanes_busy: Throughput | None
    output_rate_is_lower_bound: bool
    ttft_ms: Spread | None
    itl_ms: Spread | None
    latency_ms: Spread | None
    time_to_eof_ms: Spread | None
    play_time_ms: Spread | None
    connect_ms: Spread | None
    lateness_ms: Spread | None
    left_out: int
    without_usage: int
    unmeasured: dict[Gap, int]
    floor_gated_share: float | None
    cache_reuse: float | None
    ideal_cache_reuse: float | None
    prompt_tokens: dict[PromptPart, int] | None
    mean_queued_ms: float | None
    preemptions: int | None


class Counts(TypedDict):
    requests: int
    ok: int
    errors: int
    timeouts: int
    cancellations: int
    never_sent: int
    skipped: int
    unreplayable: int
    children_spawned: int
    children_completed: int
    truncated_children: int
    suppressed_joins: int
    early_starts: int
    rejected_notices: int
    length_mismatches: int
