"""Simulates one point of a sweep and reduces it to a row. Local cores and Ray both call this."""

import pickle
from functools import lru_cache

import attrs
import numpy as np

from dagreplay.capacity.options import Targets
from dagreplay.capacity.rows import PointRow, failed_row
from dagreplay.runs.load_range import outside_range
from dagreplay.runs.metrics import (
    admitted_plays,
    busy_until_ns,
    counts,
    metrics,
    per_play_ms,
    per_request,
    request_spread,
    spread,
    unfinished_play_times_ms,
)
from dagreplay.runs.request_metrics import Mask
from dagreplay.runs.results import Statistic
from dagreplay.runs.tally import RecordBuffer, Tally
from dagreplay.runs.verdict import failures
from dagreplay.support.collector import collector_paused
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.options import Ending, ReplayOptions
from graphcore.transforms import TraceOptions, apply_options
from graphcore.units import NS_PER_MS, NS_PER_S
from sim.config import Batching
from sim.driver import ORIGIN_NS, simulate_graph
from sim.scenario import Scenario

_STATISTICS: tuple[Statistic, ...] = ("mean", "p50", "p90", "p99")
PLAYS_PER_LANE = 2
"""With fewer, most of a run is its start and its drain."""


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

    def __call__(self, point: Point) -> PointRow:
        try:
            with collector_paused():
                graph = self._scaled(point.time_scale)
                warnings = point.scenario.check(graph)
                records = RecordBuffer(Tally(graph))
                ending = simulate_graph(graph, point.scenario, point.options, records.add).ending
                records.flush()
                row = _row(records.tally, point, ending)
                row.error = next(iter(warnings), None)
                if isinstance(config := point.scenario.config, Batching):
                    row.outside_fit = outside_range(records.tally, config.fitted)
                return row
        except Exception as error:  # A user's model may raise anything, and the other points must go on.
            return failed_row(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


def _row(tally: Tally, point: Point, ending: Ending) -> PointRow:
    lanes, targets = point.options.lanes, point.targets
    counted, measured = counts(tally, ending), metrics(tally, ORIGIN_NS, lanes, ending)
    window = measured["all_lanes_busy"] or measured
    until_ns = busy_until_ns(tally, lanes, ending) or np.inf
    start_ns = tally.columns["start_perf_ns"]
    # Judged by their start, since leaving out what ends after the window would leave out the slowest.
    plays = admitted_plays(tally) & (start_ns[tally.lead_index] <= until_ns)
    requests = (start_ns <= until_ns) | (tally.has_status("skipped") & plays[tally.play_number])
    each, play_s = per_request(tally), per_play_ms(tally) / 1000
    failed = counted["errors"] + counted["timeouts"] + counted["skipped"] + counted["unreplayable"]
    row = PointRow(
        status="errors" if failures(counted) else "ok",
        underloaded=lanes is not None and len(tally.graph.plays) < PLAYS_PER_LANE * lanes,
        duration_s=measured["duration_s"],
        window_s=window["duration_s"],
        requests_ok=counted["ok"],
        requests_failed=failed,
        requests_per_s=window["requests_per_s"],
        output_tokens_per_s=window["output_tokens_per_s"],
        cache_reuse=measured["cache_reuse"],
        floor_gated_share=measured["floor_gated_share"],
        mean_queued_ms=measured["mean_queued_ms"],
        preemptions=measured["preemptions"],
    )
    spreads = {
        "ttft_{}_ms": request_spread(each, "ttft_ms", requests),
        "itl_{}_ms": request_spread(each, "itl_ms", requests),
        "latency_{}_ms": request_spread(each, "latency_ms", requests),
        "play_time_{}_s": spread(play_s[plays], unfinished_play_times_ms(tally, ending)[plays] / 1000),
    }
    bounds = []
    for column, found in spreads.items():
        for statistic in _STATISTICS:
            setattr(row, column.format(statistic), found[statistic] if found else None)
            bounds += [column.format(statistic)] if found and statistic in found["lower_bounds"] else []
    row.lower_bounds = " ".join(bounds)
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
    row.goodput_per_s = int(good.sum()) / window["duration_s"] if window["duration_s"] else None
    row.attainment = _attainment(tally, targets, ending, requests, plays)
    row.meets_targets = row.attainment >= targets.attainment
    return row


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
    return min(_share(met, requests), _share(per_play_ms(tally) <= 1000 * targets.play_time_s, plays))


def _share(met: Mask, among: Mask) -> float:
    return float(met[among].mean()) if among.any() else 0.0
