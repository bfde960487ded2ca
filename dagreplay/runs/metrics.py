"""Counts and metrics, from a tally."""

import numpy as np

from dagreplay.runs.attainment import attainment
from dagreplay.runs.request_metrics import Floats, Mask, RequestMetrics, play_times_ms, request_metrics
from dagreplay.runs.results import (
    Counts,
    Gap,
    Metrics,
    ReplicaBalance,
    RequestMetric,
    Spread,
    Statistic,
    Throughput,
    UserSpeed,
)
from dagreplay.runs.scope import Scope, admitted_plays, any_in_play, busy_scope, judged_scope, play_ends_ns, whole_scope
from dagreplay.runs.steadiness import is_overloaded, steadiness
from dagreplay.runs.tally import PROMPT_PARTS, Tally
from dagreplay.runs.targets import Targets
from graphcore.options import Ending, ReplayOptions
from graphcore.shape import ideal_cache_reuse
from graphcore.units import NS_PER_MS

_PERCENTILES: dict[Statistic, int] = {"p50": 50, "p90": 90, "p95": 95, "p99": 99}
_ENDLESS = 1e18
_SETTLED_WITHIN = 0.01


def spread(values: Floats, at_least: Floats | None = None) -> Spread | None:
    """`at_least` holds lower bounds on further values. A statistic that they leave open by over 1% is marked."""
    known = values[~np.isnan(values)]
    bounds = known[:0] if at_least is None else at_least[~np.isnan(at_least)]
    if not (known.size or bounds.size):
        return None
    lowest, ranks = np.concatenate([known, bounds]), list(_PERCENTILES.values())
    p50, p90, p95, p99 = least = np.percentile(lowest, ranks).tolist()
    lower_bounds: list[Statistic] = []
    if bounds.size:
        most = np.percentile(np.concatenate([known, np.full(bounds.size, _ENDLESS)]), ranks)
        is_open = most > np.multiply(least, 1 + _SETTLED_WITHIN)
        lower_bounds = ["mean", *(name for name, opened in zip(_PERCENTILES, is_open, strict=True) if opened), "max"]
    return Spread(
        count=lowest.size,
        mean=float(lowest.mean()),
        p50=p50,
        p90=p90,
        p95=p95,
        p99=p99,
        max=float(lowest.max()),
        unfinished=bounds.size,
        lower_bounds=lower_bounds,
    )


def per_request(tally: Tally) -> RequestMetrics:
    return request_metrics(tally.columns, tally.has_status("ok"), tally.was_cut_short())


def request_spread(measured: RequestMetrics, metric: RequestMetric, among: Mask) -> Spread | None:
    exact_ms = measured.exact_ms[metric]
    if np.isnan(exact_ms).all() and not np.isnan(measured.exact_ms["time_to_eof_ms"]).all():
        return None  # Even finished requests lack it, so the waits of the others say nothing about it.
    return spread(exact_ms[among], measured.at_least_ms(metric)[among])


def per_play_ms(tally: Tally) -> Floats:
    return play_times_ms(tally.columns, tally.has_status("ok"), tally.play_number)


def unfinished_play_times_ms(tally: Tally, ending: Ending) -> Floats:
    """How long each play had run when a cut-off or a timeout stopped it; NaN for the others."""
    cancelled = any_in_play(tally, tally.has_status("cancelled"))
    stopped = cancelled | any_in_play(tally, tally.has_status("timeout"))
    spoilt = any_in_play(tally, tally.has_status("error") | (tally.columns["client_stall_ns"] > 0))
    ends_ns = np.fmax(play_ends_ns(tally), np.where(cancelled, ending.cut_off.at_perf_ns if ending.cut_off else 0, 0))
    return np.where(stopped & ~spoilt, ends_ns - tally.columns["start_perf_ns"][tally.lead_index], np.nan) / NS_PER_MS


def counts(tally: Tally, ending: Ending) -> Counts:
    ok, sent = tally.has_status("ok"), tally.was_sent()
    admitted = admitted_plays(tally)[tally.play_number]

    def children_with(requests: Mask) -> int:
        return np.unique(tally.child_number[requests & (tally.child_number >= 0)]).size

    # Every steady run ends in the middle of its plays, which loses nothing.
    lost = admitted & ~ok & ~(tally.is_steady & tally.has_status("cancelled"))
    return {
        "requests": len(ok),
        "ok": int(ok.sum()),
        "errors": int(tally.has_status("error").sum()),
        "timeouts": int(tally.has_status("timeout").sum()),
        "cancellations": int(tally.has_status("cancelled").sum()),
        "never_sent": int((tally.has_status("cancelled") & ~sent).sum()),
        "skipped": int(tally.has_status("skipped").sum()),
        "unreplayable": int(tally.has_status("unreplayable").sum()),
        "children_spawned": children_with(sent),
        "children_completed": children_with(admitted) - children_with(admitted & ~ok),
        "truncated_children": children_with(lost),
        "suppressed_joins": int((tally.joins & lost & ~sent).sum()),
        "early_starts": tally.early_starts,
        "rejected_notices": ending.rejected_notices,
        "length_mismatches": tally.length_mismatches,
    }


def throughput(tally: Tally, scope: Scope) -> Throughput:
    """Tokens count when they arrive: a prompt's with the first token, and a reply's evenly from there to its last."""
    column, ok, duration_s = tally.columns, tally.has_status("ok"), scope.duration_s
    answered = ok | (tally.was_cut_short() & ~np.isnan(column["first_token_perf_ns"]))
    first_ns = np.fmin(column["first_token_perf_ns"], column["end_perf_ns"])
    last_ns = np.fmin(column["last_token_perf_ns"], column["end_perf_ns"])
    rows = np.flatnonzero(answered & (first_ns <= scope.until_ns) & (scope.opens_the_run | (last_ns > scope.from_ns)))
    first_ns, last_ns = first_ns[rows], last_ns[rows]
    output, begun = (
        np.where(ok, column["usage_completion_tokens"], column["streamed_tokens"])[rows],
        scope.holds(first_ns),
    )
    cut = ~begun | (last_ns > scope.until_ns)
    inside = scope.overlap_ns(first_ns[cut], last_ns[cut])
    output[cut] = begun[cut] + (output[cut] - 1) * inside / (last_ns - first_ns)[cut]
    rows = rows[begun]
    prompt = column["usage_prompt_tokens"][rows]
    for at in np.flatnonzero(np.isnan(prompt) & ~ok[rows]):  # Usage comes last, so take the trace's word.
        request = tally.graph.requests[tally.serials[rows[at]] % len(tally.graph.requests)]
        prompt[at] = np.nan if request.frozen and request.frozen.lengths_estimated else request.input_length

    def rate(amount: float) -> float | None:
        # Some usage missing would understate the rate, so it is then unknown.
        return float(amount / duration_s) if duration_s and not np.isnan(amount) else None

    return Throughput(
        duration_s=duration_s,
        requests_per_s=rate(int(np.count_nonzero(ok & scope.holds(column["end_perf_ns"])))),
        input_tokens_per_s=rate(prompt.sum()),
        output_tokens_per_s=rate(output.sum()),
    )


def play_spread_ms(tally: Tally, ending: Ending, among: Mask) -> Spread | None:
    return spread(per_play_ms(tally)[among], unfinished_play_times_ms(tally, ending)[among])


def _user_speed(itl_ms: Floats) -> UserSpeed | None:
    if not (speeds := 1000 / itl_ms[itl_ms > 0]).size:
        return None
    p10, p50 = np.percentile(speeds, [10, 50]).tolist()
    return UserSpeed(mean=float(speeds.mean()), p50=p50, p10=p10)


def _replica_balance(tally: Tally, served: Mask, replicas: int) -> ReplicaBalance | None:
    column = tally.columns
    served = served & ~np.isnan(column["replica"])
    if replicas < 2 or not served.any():
        return None
    numbers = column["replica"][served].astype(int)
    requests = np.bincount(numbers, minlength=replicas)
    busy_ns = np.bincount(numbers, (column["end_perf_ns"] - column["start_perf_ns"])[served], replicas)
    return ReplicaBalance(
        requests=requests.tolist(),
        busiest=int(busy_ns.argmax()),
        busiest_over_mean=float(busy_ns.max() / busy_ns.mean()) if busy_ns.any() else 1.0,
    )


def metrics(
    tally: Tally, origin_ns: int, replay: ReplayOptions, targets: Targets, ending: Ending, replicas: int
) -> Metrics:
    column, scope = tally.columns, whole_scope(tally, origin_ns, ending)
    among, was_sent = scope.requests, tally.was_sent()
    ok, sent, cut_short = (among & mask for mask in (tally.has_status("ok"), was_sent, tally.was_cut_short()))
    busy = busy_scope(tally, origin_ns, replay.lanes, ending)
    cached, prompt = column["usage_cached_tokens"], column["usage_prompt_tokens"]
    reported = ok & (cached <= prompt) & (prompt > 0)
    released = int((among & ~np.isnan(column["due_perf_ns"])).sum())
    measured, totals = per_request(tally), tally.batching_totals
    has_usage = ~np.isnan(column["usage_completion_tokens"])
    gaps: dict[Gap, Mask] = {
        "no_token_seen": ok & np.isnan(column["first_token_perf_ns"]) & (column["usage_completion_tokens"] != 0),
        "one_delivery": ok & measured.one_delivery,
        "hidden_reasoning": ok & (column["stream_chunks"] > 0) & has_usage & np.isnan(column["streamed_tokens"]),
        "client_stall": (ok | cut_short) & (column["client_stall_ns"] > 0),
        "no_cached_count": ok & ~reported,
    }
    served = ~tally.has_status("error")  # A prompt that was refused is neither computed nor cached.
    earlier = tally.serials[served & (column["start_perf_ns"] < scope.from_ns)].tolist()
    prompts = tally.serials[served & sent].tolist()
    attained = None
    if targets:
        judged, overloaded = (
            judged_scope(tally, origin_ns, replay.lanes, ending),
            is_overloaded(tally, scope, replay.rate),
        )
        attained = attainment(tally, measured, per_play_ms(tally), targets, judged, ending, overloaded=overloaded)
    return {
        **throughput(tally, scope),
        "all_lanes_busy": throughput(tally, busy) if busy else None,
        "output_rate_is_lower_bound": measured.chunks_are_packed
        and bool((column["stream_chunks"][tally.was_cut_short()] > 0).any()),
        "ttft_ms": request_spread(measured, "ttft_ms", among),
        "itl_ms": request_spread(measured, "itl_ms", among),
        "latency_ms": request_spread(measured, "latency_ms", among),
        "time_to_eof_ms": request_spread(measured, "time_to_eof_ms", among),
        "play_time_ms": play_spread_ms(tally, ending, scope.plays),
        "connect_ms": spread(column["connect_ns"][among] / NS_PER_MS),
        "lateness_ms": spread((column["start_perf_ns"] - column["due_perf_ns"])[among] / NS_PER_MS),
        "user_tokens_per_s": _user_speed(measured.exact_ms["itl_ms"][among]),
        "left_out": int((among & ~ok & ~cut_short).sum()),
        "without_usage": int((ok & ~has_usage).sum()),
        "unmeasured": {gap: int(lacking.sum()) for gap, lacking in gaps.items()},
        "floor_gated_share": tally.floor_gated / released if released else None,
        "cache_reuse": float(cached[reported].sum() / prompt[reported].sum()) if reported.any() else None,
        "ideal_cache_reuse": ideal_cache_reuse(tally.graph, prompts, earlier) if prompts else None,
        "prompt_tokens": {name: totals[name] for name in PROMPT_PARTS} if totals else None,
        "mean_queued_ms": totals["queued_ns"] / int(ok.sum()) / NS_PER_MS if totals else None,
        "preemptions": totals.get("preemptions"),
        "replica_balance": _replica_balance(tally, sent, replicas),
        "steady": steadiness(tally, scope, origin_ns, replay, ending) if tally.is_steady else None,
        "targets": attained,
    }
