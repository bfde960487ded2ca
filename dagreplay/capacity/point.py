"""Simulates one point of a sweep and reduces it to a row. Local cores and Ray both call this."""

import math
import pickle
from functools import lru_cache

import attrs

from dagreplay.capacity import bottleneck
from dagreplay.capacity.reduction import reachable_targets, row_of
from dagreplay.capacity.rows import PointRow, failed_row
from dagreplay.runs.attainment import overruns
from dagreplay.runs.load_range import outside_range
from dagreplay.runs.scope import judged_scope, whole_scope
from dagreplay.runs.tally import RecordBuffer, new_tally, too_many_records
from dagreplay.runs.targets import Targets
from dagreplay.support.collector import collector_paused
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.load import Load
from graphcore.options import ReplayOptions
from graphcore.pace import Timelines
from graphcore.transforms import TraceOptions, apply_options
from sim.config import Batching
from sim.driver import ORIGIN_NS, simulate_load
from sim.pilot import at_servers_pace
from sim.scenario import Scenario

_IDLE_REQUESTS = 10_000


@attrs.frozen
class Point:
    scenario: Scenario
    options: ReplayOptions
    shaping: TraceOptions
    """What is still to be done to the sweep's graph."""
    targets: Targets
    idle: bool = False
    """Some of the plays, one at a time and from their start, whatever the options say."""
    name: str = ""


class Evaluator:
    """Holds a process's one copy of the trace."""

    def __init__(self, pickled_graph: bytes) -> None:
        with collector_paused():
            graph: Graph = pickle.loads(pickled_graph)
        self._shaped = lru_cache(2)(lambda shaping: apply_options(graph, shaping)[0])
        self._timelines = lru_cache(2)(lambda shaping: Timelines(self._shaped(shaping)))

    def __call__(self, point: Point) -> PointRow:
        try:
            with collector_paused():
                timelines = self._timelines(point.shaping) if point.options.steady and not point.idle else None
                return _evaluate(self._shaped(point.shaping), timelines, point)
        except Exception as error:  # A user's model may raise anything, and the other points must go on.
            return failed_row(str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")


def _evaluate(graph: Graph, timelines: Timelines | None, point: Point) -> PointRow:
    scenario, options, targets = point.scenario, point.options, point.targets
    warnings = scenario.check(graph)
    if point.idle:
        plays = math.ceil(len(graph.plays) * _IDLE_REQUESTS / len(graph.requests))
        graph, _ = apply_options(graph, TraceOptions(sample=plays))
        options = ReplayOptions(lanes=1, on_error=options.on_error)
    load = at_servers_pace(Load(graph, options, shared_timelines=timelines), scenario)
    load.check()
    config = scenario.config if isinstance(scenario.config, Batching) else None
    extra_columns = bottleneck.COLUMNS if config and targets else ()
    records = RecordBuffer(new_tally(graph, steady=options.steady, extra_columns=extra_columns))
    simulated = simulate_load(load, scenario, records.add, lambda: too_many_records(records.tally))
    tally, ending, replicas = records.settled(), simulated.ending, config.replicas if config else 1
    row = row_of(tally, ORIGIN_NS, options, targets, ending, replicas)
    row.error = next(iter(warnings), None)
    scope = judged_scope(tally, ORIGIN_NS, options.lanes, ending)
    if point.idle and not row.meets_targets:
        row.reachable = reachable_targets(tally, targets, scope, ending)
    if config:
        row.outside_fit = outside_range(tally, config.fitted)
        whole = whole_scope(tally, ORIGIN_NS, ending)
        if waiting := [s.waiting for s in simulated.samples if whole.from_ns <= s.perf_ns <= whole.until_ns]:
            row.mean_waiting = config.total_replicas * sum(waiting) / len(waiting)
    if config and targets:
        over = overruns(tally, targets, scope)
        found = bottleneck.bottleneck(tally, over, scope, simulated.samples, config)
        row.bottleneck, row.hot_replica = found
    return row
