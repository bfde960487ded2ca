"""Invented coding-agent plays, for the demo, the notebooks and first experiments."""

import attrs
from msgspec.structs import replace

from dagreplay.traces.generating.building import generated_graph
from dagreplay.traces.generating.profile import Profile
from dagreplay.traces.inputs import Source
from dagreplay.traces.trace import Trace
from graphcore.deadline import timeline
from graphcore.errors import require_count
from graphcore.graph import Play, Request
from graphcore.units import NS_PER_MS

_RECORDED_TTFT_MS, _RECORDED_ITL_MS = 1500, 20
_SMALL_AGENT = Profile(
    model="example",
    arrival_gap_s=5,
    system_prompt_tokens=7680,
    task_tokens="p50=1600 p90=3800",
    output_tokens="p50=200 p90=490",
    growth_tokens="p50=1300 p90=3400",
    tool_s="p50=1.2 p90=3",
    think_chance=0.15,
    think_s="p50=90 p90=220",
    subagent_chance=0.25,
    background_chance=1 / 3,
    fan_out="p25=1 p75=2.2 max=3",
    subagent_system_prompt_tokens=2560,
    subagent_task_tokens="p50=1600 p90=3800",
    subagent_turns="2..4",
    compact_at_tokens=0,
)


def example_trace(plays: int = 8, *, turns: int = 12, seed: int = 0) -> Trace:
    """Invented plays shaped like a coding agent's: growing histories, joined and background subagents, and pauses."""
    require_count("plays", plays)
    require_count("turns", turns)
    graph, pauses = generated_graph(attrs.evolve(_SMALL_AGENT, plays=plays, turns=turns, seed=abs(seed)))
    source = Source(f"example_trace({plays}, turns={turns}, seed={seed})", "built-in example")
    return Trace(attrs.evolve(graph, plays=tuple(map(_as_recorded, graph.plays))), [source], pauses=pauses)


def _as_recorded(play: Play) -> Play:
    """With the floors and durations that a recording would have, which some examples are about."""

    def duration_ns(request: Request) -> int:
        return (_RECORDED_TTFT_MS + _RECORDED_ITL_MS * request.output_length) * NS_PER_MS

    anchors, arrival_ns = timeline(play, duration_ns), play.lead.not_before_ns
    requests = (
        replace(request, not_before_ns=arrival_ns + anchors[request.id].dispatch_ns, recorded_ns=duration_ns(request))
        for request in play.requests
    )
    return replace(play, requests=tuple(requests))
