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


class UserSpeed(TypedDict):
    """Of 1000 / ITL. The slowest tenth lie below `p10`."""

    mean: float
    p50: float
    p10: float


class ReplicaBalance(TypedDict):
    requests: list[int]
    busiest: int
    busiest_over_mean: float
    """By the time that requests spent on each."""


class Steadiness(TypedDict):
    priming_s: float
    window_start_s: float
    """After the origin."""
    measured: int
    unfinished: int
    """The measured requests that had not ended when the run did."""
    mean_plays: float | None
    mean_in_flight: float | None
    mean_prompt_tokens: float | None
    halves_differ: dict[str, list[float]]
    """For each figure on which the window's halves disagree, its value in each."""
    growing_queue: list[float] | None
    """If they grew throughout: the mean requests that waited for a first token, in each quarter."""
    expected_requests_per_s: float | None
    """What the rate sends in the long run, if the window's load was clearly another."""


class Attainment(TypedDict):
    met: bool
    attainment: float
    """The lesser of the two shares below."""
    plain_attainment: float
    """Without the omitted requests."""
    goodput_per_s: float | None
    requests_met: int
    requests_judged: int
    requests_omitted: float
    requests_unknown: int
    """Of those judged, how many missed only because a figure could not be measured."""
    plays_met: int | None
    plays_judged: int | None
    overloaded: bool
    """A steady rate brought more plays than the server finished, so the attainment is 0."""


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
    user_tokens_per_s: UserSpeed | None
    left_out: int
    without_usage: int
    unmeasured: dict[Gap, int]
    floor_gated_share: float | None
    cache_reuse: float | None
    ideal_cache_reuse: float | None
    prompt_tokens: dict[PromptPart, int] | None
    mean_queued_ms: float | None
    preemptions: int | None
    replica_balance: ReplicaBalance | None
    steady: Steadiness | None
    targets: Attainment | None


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
