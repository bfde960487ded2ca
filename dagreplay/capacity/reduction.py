"""From a run's tally to its row in a sweep."""

import math

import attrs
import numpy as np

from dagreplay.capacity.rows import PointRow
from dagreplay.runs.attainment import attainment
from dagreplay.runs.metrics import counts, metrics, per_play_ms, per_request, play_spread_ms, request_spread
from dagreplay.runs.results import Spread, Statistic
from dagreplay.runs.scope import Scope, judged_scope
from dagreplay.runs.tally import Tally
from dagreplay.runs.targets import Targets
from dagreplay.runs.verdict import failures
from graphcore.options import Ending, ReplayOptions

_STATISTICS: tuple[Statistic, ...] = ("mean", "p50", "p90", "p99")
_LOOSENING_STEPS = 21
PLAYS_PER_LANE = 2
"""With fewer, most of a finite run is its start and its drain."""


def row_of(
    tally: Tally, origin_ns: int, options: ReplayOptions, targets: Targets, ending: Ending, replicas: int
) -> PointRow:
    counted, measured = counts(tally, ending), metrics(tally, origin_ns, options, targets, ending, replicas)
    window, speed = measured["all_lanes_busy"] or measured, measured["user_tokens_per_s"]
    row = PointRow(
        status="errors" if failures(counted) else "ok",
        underloaded=not options.steady and len(tally.graph.plays) < PLAYS_PER_LANE * (options.lanes or 0),
        duration_s=measured["duration_s"],
        window_s=window["duration_s"],
        requests_ok=int((tally.has_status("ok") & tally.measured).sum()),
        requests_failed=counted["errors"] + counted["timeouts"] + counted["skipped"] + counted["unreplayable"],
        requests_per_s=window["requests_per_s"],
        input_tokens_per_s=window["input_tokens_per_s"],
        output_tokens_per_s=window["output_tokens_per_s"],
        user_tokens_per_s=speed["p50"] if speed else None,
        cache_reuse=measured["cache_reuse"],
        floor_gated_share=measured["floor_gated_share"],
        mean_queued_ms=measured["mean_queued_ms"],
        preemptions=measured["preemptions"],
        records=tally.count,
    )
    scope, each = judged_scope(tally, origin_ns, options.lanes, ending), per_request(tally)
    _set_statistics(row, "ttft_{}_ms", request_spread(each, "ttft_ms", scope.requests))
    _set_statistics(row, "itl_{}_ms", request_spread(each, "itl_ms", scope.requests))
    _set_statistics(row, "latency_{}_ms", request_spread(each, "latency_ms", scope.requests))
    _set_statistics(row, "play_time_{}_s", play_spread_ms(tally, ending, scope.plays), unit_ms=1000)
    if steady := measured["steady"]:
        row.mean_plays, row.mean_in_flight = steady["mean_plays"], steady["mean_in_flight"]
        row.not_steady = bool(steady["growing_queue"] or steady["halves_differ"])
    if found := measured["targets"]:
        row.goodput_per_s, row.meets_targets = found["goodput_per_s"], found["met"]
        row.attainment, row.plain_attainment = found["attainment"], found["plain_attainment"]
        requests = found["requests_judged"] + found["requests_omitted"]
        met = 0 if found["overloaded"] else found["requests_met"]
        row.tallies = met, requests, found["plays_met"], found["plays_judged"]
    return row


def _set_statistics(row: PointRow, column: str, found: Spread | None, unit_ms: int = 1) -> None:
    for statistic in _STATISTICS if found else ():
        assert found
        setattr(row, column.format(statistic), found[statistic] / unit_ms)
        if statistic in found["lower_bounds"]:
            row.lower_bounds = f"{row.lower_bounds} {column.format(statistic)}".strip()


def reachable_targets(tally: Tally, targets: Targets, scope: Scope, ending: Ending) -> dict[str, float] | None:
    """Loosens each target to the same quantile of its figure, until the run meets them. None if failures prevent it."""
    each, play_ms = per_request(tally), per_play_ms(tally)
    figures = {"ttft_ms": each.exact_ms["ttft_ms"], "itl_ms": each.exact_ms["itl_ms"], "play_time_s": play_ms / 1000}
    given = {name: limit for name, values in figures.items() if (limit := getattr(targets, name))}
    known = {name: figures[name][figures[name] > 0] for name in given}
    for share in np.linspace(targets.attainment, 1, _LOOSENING_STEPS):
        looser = {
            name: max(limit, _rounded_up(np.quantile(known[name], share, method="higher")))
            if known[name].size
            else limit
            for name, limit in given.items()
        }
        if attainment(tally, each, play_ms, attrs.evolve(targets, **looser), scope, ending)["met"]:
            return looser
    return None


def _rounded_up(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / unit) * unit:.2g}")
