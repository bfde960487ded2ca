"""How many plays a rate keeps in progress depends on how fast the server is. A short simulation finds that out."""

import math

import attrs

from graphcore.load import Load
from graphcore.pace import Pace, usual_prefill_ns, usual_token_ns
from graphcore.record import Record
from sim.driver import simulate_load
from sim.scenario import Scenario

_ROUNDS = 2
_LONGEST_WINDOW_S = 60
_SLOWEST, _FASTEST = 10, 1e-6  # A slower server is overloaded, and has no steady state to start from.
_STEP = 1.05  # Paces are rounded to steps, so that the runs of a search share the plays' lengths.


def at_servers_pace(load: Load, scenario: Scenario) -> Load:
    options = load.options
    if not (options.steady and options.rate):
        return load
    window_s = min(_LONGEST_WINDOW_S, (options.duration_s or 0) / 4)
    brief = attrs.evolve(options, duration_s=window_s, warmup_s=window_s / 2, grace_s=0, on_error="continue")
    pace = None
    for _ in range(_ROUNDS):
        # From below, since too many plays could bring down a server that the real load would not.
        pace = _measured(Load(load.graph, brief, pace or Pace(0, 0), load.timelines), scenario) or pace
    return Load(load.graph, options, pace or Pace(), load.timelines)


def _measured(load: Load, scenario: Scenario) -> Pace | None:
    requests, new_tokens = load.graph.requests, load.timelines.new_tokens
    real_ns, usual_ns = [0.0, 0.0], [0.0, 0.0]

    def count(serial: int, record: Record) -> None:
        if record.phase == "measured" and record.start_perf_ns and record.end_perf_ns:
            index, first_ns = serial % len(requests), record.first_token_perf_ns or record.end_perf_ns
            if record.first_token_perf_ns or record.status == "ok":
                real_ns[0] += first_ns - record.start_perf_ns
                usual_ns[0] += usual_prefill_ns(requests[index], new_tokens[index])
                real_ns[1] += record.end_perf_ns - first_ns
                usual_ns[1] += usual_token_ns(requests[index]) * (record.streamed_tokens or 0)

    simulate_load(load, scenario, count)
    if not usual_ns[0]:
        return None
    factors = (min(_SLOWEST, max(_FASTEST, real / (usual or 1))) for real, usual in zip(real_ns, usual_ns, strict=True))
    return Pace(*(_STEP ** round(math.log(factor, _STEP)) for factor in factors))
