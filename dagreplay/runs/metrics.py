"""Counts and metrics, from a tally."""

import numpy as np

from dagreplay.runs.request_metrics import Floats, Mask, RequestMetrics, play_times_ms, request_metrics
from dagreplay.runs.results import Counts, Gap, Metrics, RequestMetric, Spread, Statistic, Throughput
from dagreplay.runs.tally import PROMPT_PARTS, Tally
from graphcore.options import Ending
from graphcore.shape import ideal_cache_reuse
from graphcore.units import NS_PER_MS, NS_PER_S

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


def request_spread(measured: RequestMetrics, metric: RequestMetric, among: Mask | slice = slice(None)) -> Spread | None:
    exact_ms = measured.exact_ms[metric]
    if np.isnan(exact_ms).all() and not np.isnan(measured.exact_ms["time_to_eof_ms"]).all():
        return None  # Even finished requests lack it, so the waits of the others say nothing about it.
    return spread(exact_ms[among], measured.at_least_ms(metric)[among])


def play_ends_ns(tally: Tally) -> Floats:
    return np.fmax.reduceat(tally.columns["end_perf_ns"], tally.first_index)


def _any_in_play(tally: Tally, requests: Mask) -> Mask:
    return np.logical_or.reduceat(requests, tally.first_index)


def per_play_ms(tally: Tally) -> Floats:
    return play_times_ms(tally.columns, tally.has_status("ok"), tally.play_number)


def unfinished_play_times_ms(tally: Tally, ending: Ending) -> Floats:
    """How long each play had run when a cut-off or a timeout stopped it; NaN for the others."""
    cancelled = _any_in_play(tally, tally.has_status("cancelled"))
    stopped = cancelled | _any_in_play(tally, tally.has_status("timeout"))
    spoilt = _any_in_play(tally, tally.has_status("error") | (tally.columns["client_stall_ns"] > 0))
    ends_ns = np.fmax(play_ends_ns(tally), np.where(cancelled, ending.cut_off.at_perf_ns if ending.cut_off else 0, 0))
    return np.where(stopped & ~spoilt, ends_ns - tally.columns["start_perf_ns"][tally.lead_index], np.nan) / NS_PER_MS


def admitted_plays(tally: Tally) -> Mask:
    lead_events = np.fmax(tally.columns["due_perf_ns"], tally.columns["end_perf_ns"])[tally.lead_index]
    return np.asarray(~np.isnan(lead_events))


def busy_until_ns(tally: Tally, lanes: int | None, ending: Ending) -> float | None:
    """When the first lane ran out of plays. None if the lanes were never all busy."""
    admitted = admitted_plays(tally)
    if lanes is None or admitted.sum() < lanes:
        return None
    if ending.cut_off and not admitted.all():
        return ending.cut_off.at_perf_ns
    ends_ns = play_ends_ns(tally)
    if ending.cut_off:
        ends_ns[_any_in_play(tally, tally.has_status("cancelled"))] = ending.cut_off.at_perf_ns
    lane_ends_ns = np.full(lanes, np.nan)
    np.fmax.at(lane_ends_ns, tally.columns["lane"][tally.lead_index][admitted].astype(int), ends_ns[admitted])
    return None if np.isnan(lane_ends_ns).any() else float(lane_ends_ns.min())


def counts(tally: Tally, ending: Ending) -> Counts:
    ok, sent = tally.has_status("ok"), tally.was_sent()
    admitted = admitted_plays(tally)[tally.play_number]

    def children_with(requests: Mask) -> int:
        return int(np.count_nonzero(np.bincount(tally.child_number[requests] + 1)[1:]))

    truncated = children_with(admitted & ~ok)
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
        "children_completed": children_with(admitted) - truncated,
        "truncated_children": truncated,
        "suppressed_joins": int((tally.joins & admitted & ~sent).sum()),
        "early_starts": tally.early_starts,
        "rejected_notices": ending.rejected_notices,
        "length_mismatches": tally.length_mismatches,
    }


def _throughput(tally: Tally, origin_ns: int, until_ns: float) -> Throughput:
    """Tokens count when they arrive: a prompt's with the first token, and a reply's evenly from there to its last."""
    column, ok, duration_s = tally.columns, tally.has_status("ok"), float(until_ns - origin_ns) / NS_PER_S
    answered = ok | (tally.was_cut_short() & ~np.isnan(column["first_token_perf_ns"]))
    first_ns = np.fmin(column["first_token_perf_ns"], column["end_perf_ns"])
    rows = np.flatnonzero(answered & (first_ns <= until_ns))
    first_ns, last_ns = first_ns[rows], np.fmin(column["last_token_perf_ns"], column["end_perf_ns"])[rows]
    output = np.where(ok, column["usage_completion_tokens"], column["streamed_tokens"])[rows]
    late = last_ns > until_ns
    output[late] = 1 + (output[late] - 1) * (until_ns - first_ns[late]) / (last_ns - first_ns)[late]
    prompt = column["usage_prompt_tokens"][rows]
    for at in np.flatnonzero(np.isnan(prompt) & ~ok[rows]):  # Usage comes last, so take the trace's word.
        request = tally.graph.requests[rows[at]]
        prompt[at] = np.nan if request.frozen and request.frozen.lengths_estimated else request.input_length

    def rate(amount: float) -> float | None:
        # Some usage missing would understate the rate, so it is then unknown.
        return float(amount / duration_s) if duration_s and not np.isnan(amount) else None

    return Throughput(
        duration_s=duration_s,
        requests_per_s=rate(int(np.count_nonzero(ok & (column["end_perf_ns"] <= until_ns)))),
        input_tokens_per_s=rate(prompt.sum()),
        output_tokens_per_s=rate(output.sum()),
    )


def metrics(tally: Tally, origin_ns: int, lanes: int | None, ending: Ending) -> Metrics:
    column, ok, sent, cut_short = tally.columns, tally.has_status("ok"), tally.was_sent(), tally.was_cut_short()
    end_ns = np.fmax.reduce(column["end_perf_ns"], initial=ending.cut_off.at_perf_ns if ending.cut_off else origin_ns)
    busy_ns = busy_until_ns(tally, lanes, ending)
    cached, prompt = column["usage_cached_tokens"], column["usage_prompt_tokens"]
    reported = ok & (cached <= prompt) & (prompt > 0)
    released = int((~np.isnan(column["due_perf_ns"])).sum())
    measured, totals = per_request(tally), tally.batching_totals
    has_usage = ~np.isnan(column["usage_completion_tokens"])
    gaps: dict[Gap, Mask] = {
        "no_token_seen": ok & np.isnan(column["first_token_perf_ns"]) & (column["usage_completion_tokens"] != 0),
        "one_delivery": ok & measured.one_delivery,
        "hidden_reasoning": ok & (column["stream_chunks"] > 0) & has_usage & np.isnan(column["streamed_tokens"]),
        "client_stall": (ok | cut_short) & (column["client_stall_ns"] > 0),
        "no_cached_count": ok & ~reported,
    }
    return {
        **_throughput(tally, origin_ns, end_ns),
        "all_lanes_busy": None if busy_ns is None else _throughput(tally, origin_ns, busy_ns),
        "output_rate_is_lower_bound": measured.chunks_are_packed
        and bool((column["stream_chunks"][cut_short] > 0).any()),
        "ttft_ms": request_spread(measured, "ttft_ms"),
        "itl_ms": request_spread(measured, "itl_ms"),
        "latency_ms": request_spread(measured, "latency_ms"),
        "time_to_eof_ms": request_spread(measured, "time_to_eof_ms"),
        "play_time_ms": spread(per_play_ms(tally), unfinished_play_times_ms(tally, ending)),
        "connect_ms": spread(column["connect_ns"] / NS_PER_MS),
        "lateness_ms": spread((column["start_perf_ns"] - column["due_perf_ns"]) / NS_PER_MS),
        "left_out": int((~ok & ~cut_short).sum()),
        "without_usage": int((ok & ~has_usage).sum()),
        "unmeasured": {gap: int(lacking.sum()) for gap, lacking in gaps.items()},
        "floor_gated_share": tally.floor_gated / released if released else None,
        "cache_reuse": float(cached[reported].sum() / prompt[reported].sum()) if reported.any() else None,
        "ideal_cache_reuse": ideal_cache_reuse(tally.graph, sent.tolist()) if sent.any() else None,
        "prompt_tokens": {name: totals[name] for name in PROMPT_PARTS} if totals else None,
        "mean_queued_ms": totals["queued_ns"] / int(ok.sum()) / NS_PER_MS if totals else None,
        "preemptions": totals.get("preemptions"),
    }
