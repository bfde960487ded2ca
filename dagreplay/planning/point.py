"""Simulates one point of a sweep and reduces it to a row. Local cores and Ray both call this."""

import pickle
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from dagreplay.runs.metrics import (
    admitted_plays,
    busy_until_ns,
    counts,
    metrics,
    per_request,
    play_times_ms,
    request_spread,
    spread,
    unfinished_play_times_ms,
)
from dagreplay.runs.request_metrics import Mask
from dagreplay.runs.results import Statistic
from dagreplay.runs.tally import RecordBuffer, Tally
from dagreplay.runs.verdict import failures
from graphcore.bulk import collector_paused
from graphcore.errors import InputError, require_amount
from graphcore.graph import Graph
from graphcore.options import Ending, ReplayOptions
from graphcore.transforms import TraceOptions, apply_options
from graphcore.units import NS_PER_MS, NS_PER_S
from sim.driver import ORIGIN_NS, simulate_graph
from sim.scenario import Scenario

Row = dict[str, Any]
_STATISTICS: tuple[Statistic, ...] = ("mean", "p50", "p90", "p99")
PLAYS_PER_LANE = 2
"""With fewer, most of a run is its start and its drain."""


@attrs.frozen(kw_only=True)
class Targets:
    """Limits that requests and plays should keep to.

    Parameters
    ----------
    ttft_ms
        Target for the time to first token.
    itl_ms
        Target for the time between tokens.
    play_time_s
        Target for a whole play.
    attainment
        The share of requests, and of plays, that must meet the targets.
    """

    ttft_ms: float | None = None
    itl_ms: float | None = None
    play_time_s: float | None = None
    attainment: float = 0.9

    def __attrs_post_init__(self) -> None:
        require_amount("--ttft-ms", self.ttft_ms)
        require_amount("--itl-ms", self.itl_ms)
        require_amount("--play-time-s", self.play_time_s)
        if not 0 < self.attainment <= 1:
            raise InputError(f"--attainment is a share above 0 and up to 1, such as 0.99, not {self.attainment}.")

    def __bool__(self) -> bool:
        return bool(self.ttft_ms or self.itl_ms or self.play_time_s)


@attrs.frozen
class Point:
    scenario: Scenario
    options: ReplayOptions
    time_scale: float | None
    targets: Targets


class Evaluator:
    """Holds a process's one copy of the trace."""

    def __init__(self, pickled_graph: bytes) -> None:
        with collector_paused():
            graph: Graph = pickle.loads(pickled_graph)
        self._scaled = lru_cache(2)(lambda scale: apply_options(graph, TraceOptions(time_scale=scale))[0])

    def __call__(self, point: Point) -> Row:
        try:
            with collector_paused():
                graph = self._scaled(point.time_scale)
                warnings = point.scenario.check(graph)
                records = RecordBuffer(Tally(graph))
                ending = simulate_graph(graph, point.scenario, point.options, records.add).ending
                records.flush()
                return _row(records.tally, point, ending) | {"error": next(iter(warnings), None)}
        except Exception as error:  # A user's model may raise anything, and the other points must go on.
            return failed_row(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


def failed_row(error: str) -> Row:
    return {"status": "failed", "error": error}


def _row(tally: Tally, point: Point, ending: Ending) -> Row:
    lanes, targets = point.options.lanes, point.targets
    counted, measured = counts(tally, ending), metrics(tally, ORIGIN_NS, lanes, ending)
    window = measured["all_lanes_busy"] or measured
    until_ns = busy_until_ns(tally, lanes, ending) or np.inf
    start_ns = tally.columns["start_perf_ns"]
    # Judged by their start, since leaving out what ends after the window would leave out the slowest.
    plays = admitted_plays(tally) & (start_ns[tally.lead_index] <= until_ns)
    requests = (start_ns <= until_ns) | (tally.has_status("skipped") & plays[tally.play_number])
    each, play_s = per_request(tally), play_times_ms(tally) / 1000
    failed = counted["errors"] + counted["timeouts"] + counted["skipped"] + counted["unreplayable"]
    row: Row = {
        "status": "errors" if failures(counted) else "ok",
        "underloaded": lanes is not None and len(tally.graph.plays) < PLAYS_PER_LANE * lanes,
        "duration_s": measured["duration_s"],
        "window_s": window["duration_s"],
        "requests_ok": counted["ok"],
        "requests_failed": failed,
        "requests_per_s": window["requests_per_s"],
        "output_tokens_per_s": window["output_tokens_per_s"],
        "cache_reuse": measured["cache_reuse"],
        "floor_gated_share": measured["floor_gated_share"],
        "mean_queued_ms": measured["mean_queued_ms"],
        "preemptions": measured["preemptions"],
    }
    spreads = {
        "ttft_{}_ms": request_spread(each, "ttft_ms", requests),
        "itl_{}_ms": request_spread(each, "itl_ms", requests),
        "latency_{}_ms": request_spread(each, "latency_ms", requests),
        "play_time_{}_s": spread(play_s[plays], unfinished_play_times_ms(tally, ending)[plays] / 1000),
    }
    bounds = []
    for column, found in spreads.items():
        for statistic in _STATISTICS:
            row[column.format(statistic)] = found[statistic] if found else None
            bounds += [column.format(statistic)] if found and statistic in found["lower_bounds"] else []
    row["lower_bounds"] = " ".join(bounds)
    if not targets:
        return row
    # Goodput is AIPerf's: a metric that a request lacks fails.
    good = tally.has_status("ok") & (tally.columns["end_perf_ns"] <= until_ns)
    for limit, values in (
        (targets.ttft_ms, each.exact_ms["ttft_ms"]),
        (targets.itl_ms, each.exact_ms["itl_ms"]),
        (targets.play_time_s, play_s[tally.play_number]),
    ):
        good &= values <= limit if limit else True
    attainment = _attainment(tally, targets, ending, requests, plays)
    return row | {
        "goodput_per_s": int(good.sum()) / window["duration_s"] if window["duration_s"] else None,
        "attainment": attainment,
        "meets_targets": attainment >= targets.attainment,
    }


def _attainment(tally: Tally, targets: Targets, ending: Ending, requests: Mask, plays: Mask) -> float:
    """A reply too short to have a metric is excused from it, and so is what a cut-off left no time to judge."""
    column, cancelled = tally.columns, tally.has_status("cancelled")
    start_ns, tokens = column["start_perf_ns"], column["usage_completion_tokens"]
    end_ns = ending.cut_off.at_perf_ns if ending.cut_off else np.inf
    met = tally.has_status("ok") | cancelled
    if targets.ttft_ms:
        met &= (column["first_token_perf_ns"] - start_ns <= targets.ttft_ms * NS_PER_MS) | (tokens == 0)
        requests = requests & ~(start_ns > end_ns - targets.ttft_ms * NS_PER_MS)
    else:
        requests = requests & ~cancelled
    if targets.itl_ms:
        itl_ms = per_request(tally).exact_ms["itl_ms"]
        met &= (itl_ms <= targets.itl_ms) | (tokens < 2) | (cancelled & np.isnan(itl_ms))
    if not targets.play_time_s:
        return _share(met, requests)
    plays = plays & (start_ns[tally.lead_index] <= end_ns - targets.play_time_s * NS_PER_S)
    return min(_share(met, requests), _share(play_times_ms(tally) <= 1000 * targets.play_time_s, plays))


def _share(met: Mask, among: Mask) -> float:
    return float(met[among].mean()) if among.any() else 0.0
