"""Counts and metrics, from a tally. Latency metrics keep AIPerf's definitions and use `ok` requests."""

from typing import Any

import numpy as np

from dagreplay.runs.tally import PROMPT_PARTS, Floats, Mask, Tally
from graphcore.options import Ending
from graphcore.units import NS_PER_MS, NS_PER_S

METRIC_EVENTS = ("start", "first_token", "last_token", "end")
PERCENTILES = (50, 90, 95, 99)


def spread(values: Floats) -> dict[str, float] | None:
    known = values[~np.isnan(values)]
    if not known.size:
        return None
    percentiles = zip(PERCENTILES, np.percentile(known, PERCENTILES), strict=True)
    return {
        "count": known.size,
        "mean": float(known.mean()),
        **{f"p{rank}": float(value) for rank, value in percentiles},
        "max": float(known.max()),
    }


def define_metrics_ms(start: Any, first_token: Any, last_token: Any, end: Any, token_gaps: Any) -> dict[str, Any]:
    """Only arithmetic, so that it serves numpy arrays and polars expressions alike."""
    return {
        "ttft_ms": (first_token - start) / NS_PER_MS,
        "itl_ms": (last_token - first_token) / token_gaps / NS_PER_MS,
        "latency_ms": (last_token - start) / NS_PER_MS,
        "time_to_eof_ms": (end - start) / NS_PER_MS,
    }


def request_metrics_ms(tally: Tally) -> dict[str, Floats]:
    """For each request; NaN unless it is `ok` and has the events."""
    ok, tokens = tally.has_status("ok"), tally.columns["usage_completion_tokens"]
    start, first, last, end = (np.where(ok, tally.columns[f"{event}_perf_ns"], np.nan) for event in METRIC_EVENTS)
    return define_metrics_ms(start, first, last, end, np.where(tokens > 1, tokens - 1, np.nan))


def play_ends_ns(tally: Tally) -> Floats:
    return np.fmax.reduceat(tally.columns["end_perf_ns"], tally.first_index)


def play_times_ms(tally: Tally) -> Floats:
    """From the lead's dispatch to the play's last completion; NaN unless the play is wholly `ok`."""
    whole = np.logical_and.reduceat(tally.has_status("ok"), tally.first_index)
    return np.where(whole, play_ends_ns(tally) - tally.columns["start_perf_ns"][tally.lead_index], np.nan) / NS_PER_MS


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
        ends_ns[np.logical_or.reduceat(tally.has_status("cancelled"), tally.first_index)] = ending.cut_off.at_perf_ns
    lane_ends_ns = np.full(lanes, np.nan)
    np.fmax.at(lane_ends_ns, tally.columns["lane"][tally.lead_index][admitted].astype(int), ends_ns[admitted])
    return None if np.isnan(lane_ends_ns).any() else float(lane_ends_ns.min())


def counts(tally: Tally, ending: Ending) -> dict[str, int]:
    ok, sent = tally.has_status("ok"), ~np.isnan(tally.columns["start_perf_ns"])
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


def _throughput(tally: Tally, done: Mask, duration_s: float) -> dict[str, float | None]:
    def rate(amounts: Floats) -> float | None:
        # Some usage missing would understate the rate, so it is then unknown.
        return float(amounts.sum() / duration_s) if duration_s and not np.isnan(amounts).any() else None

    return {
        "duration_s": duration_s,
        "requests_per_s": rate(np.ones(done.sum())),
        "input_tokens_per_s": rate(tally.columns["usage_prompt_tokens"][done]),
        "output_tokens_per_s": rate(tally.columns["usage_completion_tokens"][done]),
    }


def metrics(tally: Tally, origin_ns: int, lanes: int | None, ending: Ending) -> dict[str, Any]:
    column, ok = tally.columns, tally.has_status("ok")
    end_ns = np.fmax.reduce(column["end_perf_ns"], initial=ending.cut_off.at_perf_ns if ending.cut_off else origin_ns)
    busy_ns = busy_until_ns(tally, lanes, ending)
    busy = busy_ns and _throughput(tally, ok & (column["end_perf_ns"] <= busy_ns), (busy_ns - origin_ns) / NS_PER_S)
    cached, prompt = column["usage_cached_tokens"], column["usage_prompt_tokens"]
    reported = ok & ~np.isnan(cached) & (prompt > 0)
    released = int((~np.isnan(column["due_perf_ns"])).sum())
    totals = tally.batching_totals
    return {
        **_throughput(tally, ok, float(end_ns - origin_ns) / NS_PER_S),
        "all_lanes_busy": busy,
        **{name: spread(values) for name, values in request_metrics_ms(tally).items()},
        "play_time_ms": spread(play_times_ms(tally)),
        "lateness_ms": spread((column["start_perf_ns"] - column["due_perf_ns"]) / NS_PER_MS),
        "left_out": int((~ok).sum()),
        "without_usage": int((ok & np.isnan(column["usage_completion_tokens"])).sum()),
        "floor_gated_share": tally.floor_gated / released if released else None,
        "cache_reuse": float(cached[reported].sum() / prompt[reported].sum()) if reported.any() else None,
        "ideal_cache_reuse": tally.ideal_cache_reuse,
        "prompt_tokens": {name: totals[name] for name in PROMPT_PARTS} if totals else None,
        "mean_queued_ms": totals["queued_ns"] / int(ok.sum()) / NS_PER_MS if totals else None,
        "preemptions": totals.get("preemptions"),
    }
