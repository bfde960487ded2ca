"""A trace's requests as columns of numbers: what `inspect` summarises and plots."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from heapq import heapreplace

import attrs
import numpy as np
from numpy.typing import NDArray

from dagreplay.analysis.reuse_curve import ReuseCurve
from dagreplay.traces.pace import assumed_duration_ns, pause_before
from dagreplay.traces.reading import Pause
from graphcore.deadline import timeline
from graphcore.graph import Graph
from graphcore.units import NS_PER_MS, NS_PER_S

Column = NDArray[np.float64]


@attrs.frozen(eq=False, repr=False)
class Workload:
    samples: dict[str, Column]
    """The values behind each spread. One that the trace says nothing of is absent."""
    start_s: Column
    turn: Column
    """Like `start_s` and the `prompt_tokens` sample, for each request: its number in its session, from 1."""
    reuse: ReuseCurve


def measure_workload(graph: Graph, pauses: Mapping[str, Pause], lanes: int | None) -> Workload:
    requests = graph.requests
    start_s = _starts_s(graph, lanes)
    order = np.argsort(start_s, kind="stable")
    sessions = array("q")
    sessions_in_play = []
    for play in graph.plays:
        numbers: dict[str, int] = {}
        first = len(sessions)
        sessions.extend([numbers.setdefault(r.session_id, first + len(numbers)) for r in play.requests])
        sessions_in_play.append(len(numbers))
    by_session = order[np.argsort(np.array(sessions)[order], kind="stable")]
    _, firsts, turns = np.unique(np.array(sessions)[by_session], return_index=True, return_counts=True)
    turn = np.empty(len(requests))
    turn[by_session] = np.arange(1, len(requests) + 1) - np.repeat(firsts, turns)
    reuse = ReuseCurve(graph, order)
    gaps_ms, fan_outs = _gaps_and_fan_outs(graph, pauses)
    samples = {
        "requests_per_play": np.diff(graph.first_index),
        "sessions_per_play": sessions_in_play,
        "turns_per_session": turns,
        "fan_out": fan_outs,
        "prompt_tokens": [request.input_length for request in requests],
        "new_prompt_tokens": reuse.new_tokens,
        "output_tokens": [request.output_length for request in requests],
        "recorded_latency_ms": [r.recorded_ns / NS_PER_MS for r in requests if r.recorded_ns is not None],
        **{name: gaps_ms[name] for name in ("tool_ms", "think_ms", "other_pause_ms", "start_to_start_ms")},
    }
    columns = {name: column for name, values in samples.items() if (column := np.asarray(values, float)).size}
    return Workload(columns, start_s, turn, reuse)


def _starts_s(graph: Graph, lanes: int | None) -> Column:
    """When each request starts, if it takes as long as it did when it was recorded."""
    starts_s = array("d")
    free_at_ns = [0] * min(lanes or 0, len(graph.plays))
    for play in graph.plays:
        anchors = timeline(play, assumed_duration_ns)
        admitted_ns = free_at_ns[0] if lanes else play.lead.not_before_ns
        starts_s.extend([(admitted_ns + anchors[request.id].dispatch_ns) / NS_PER_S for request in play.requests])
        if lanes:
            heapreplace(free_at_ns, admitted_ns + max(anchor.completion_ns for anchor in anchors.values()))
    return np.subtract(starts_s, min(starts_s))


def _gaps_and_fan_outs(graph: Graph, pauses: Mapping[str, Pause]) -> tuple[dict[str, list[float]], list[int]]:
    """The pauses before requests by kind, and for each request that spawns, how many children."""
    gaps_ms: dict[str, list[float]] = defaultdict(list)
    children: Counter[str] = Counter()
    for play in graph.plays:
        floors_ns: dict[str, int] = {}
        for request in play.requests:
            gap_ns = previous = None
            for edge in request.edges:
                if edge.relation == "spawn":
                    children[edge.parent] += 1
                elif edge.relation != "replay_barrier":
                    # The wait for a child is no pause, so only the time after the last predecessor counts.
                    gap_ns, previous = edge.delay_ns if gap_ns is None else min(gap_ns, edge.delay_ns), edge.parent
            if gap_ns is None or previous is None:
                continue
            if not gap_ns and request.not_before_ns and request.recorded_ns is None:
                floors_ns = floors_ns or {other.id: other.not_before_ns for other in play.requests}
                if request.not_before_ns > floors_ns[previous]:  # Such a format has only the times of the starts.
                    gaps_ms["start_to_start_ms"].append((request.not_before_ns - floors_ns[previous]) / NS_PER_MS)
                    continue
            pause = pause_before(request, pauses)
            gaps_ms[f"{pause or 'other_pause'}_ms"].append(gap_ns / NS_PER_MS)
    return gaps_ms, list(children.values())
