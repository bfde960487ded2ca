"""The size and shape of a trace."""

from collections import Counter
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from dagreplay.analysis.reuse_curve import ReuseCurve
from dagreplay.analysis.workload import Column, Workload, measure_workload
from dagreplay.support.display import Displayable, Table, format_duration, format_ms, format_number, format_share
from dagreplay.traces.trace import Trace
from graphcore.admission import PlayQueue
from graphcore.shape import ideal_cache_reuse, shortest_duration_ns
from graphcore.units import NS_PER_S
from graphcore.wording import counted, option

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

SPREAD_LABELS = {
    "requests_per_play": "requests in a play",
    "sessions_per_play": "sessions in a play",
    "turns_per_session": "turns in a session",
    "fan_out": "fan-out",
    "prompt_tokens": "prompt tokens",
    "new_prompt_tokens": "new prompt tokens",
    "output_tokens": "output tokens",
    "recorded_latency_ms": "recorded latency",
    "tool_ms": "tool time",
    "think_ms": "think time",
    "other_pause_ms": "unexplained pause",
    "start_to_start_ms": "turn start to start",
}
_SHARES_OF_IDEAL = (0.5, 0.9, 0.99)
_MOST_CACHE_SIZES = 10


@attrs.frozen
class Spread:
    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@attrs.frozen
class CacheReuse:
    cache_tokens: int
    reuse: float


@attrs.frozen(repr=False)
class Overview(Displayable):
    formats: list[str]
    requests: int
    plays: int
    sessions: int
    children: int
    edges: dict[str, int]
    inferred_edges: int
    models: dict[str, int]
    block_size: int
    input_tokens: int
    output_tokens: int
    longest_request_tokens: int
    longest_play_requests: int
    ideal_cache_reuse: float
    shortest_duration_s: float
    frozen_inputs: dict[str, int]
    notes: list[str]
    cautions: list[str]
    """The notes that may change how every figure reads."""
    lanes: int | None
    spreads: dict[str, Spread]
    reuse_by_cache_size: list[CacheReuse]
    cache_tokens_for_share_of_ideal: dict[str, int]
    workload: Workload = attrs.field(eq=False)

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, _: field.name != "workload")

    def plot(self, kind: str = "reuse") -> "Figure":
        """A plotly figure: reuse, tokens, context, times, turns, fan_out or load."""
        from dagreplay.reporting.overview_page import overview_figure

        return overview_figure(self, kind)

    def tables(self) -> list[Table]:
        return [
            *([Table(notes=self.cautions)] if self.cautions else []),
            self.size_table(),
            self.spread_table(),
            *([self.reuse_table()] if self.reuse_by_cache_size else []),
        ]

    def spread_table(self) -> Table:
        def row(name: str, spread: Spread) -> list[str]:
            show = format_ms if name.endswith("_ms") else format_number
            return [SPREAD_LABELS[name], f"{spread.count:,}", *map(show, attrs.astuple(spread)[1:])]

        rows = [row(*entry) for entry in self.spreads.items()]
        return Table(header=["", *attrs.fields_dict(Spread)], rows=rows, optional=["count", "mean", "p99"])

    def reuse_table(self) -> Table:
        sizes = self.reuse_by_cache_size
        needs = ", ".join(f"{share} takes {size:,}" for share, size in self.cache_tokens_for_share_of_ideal.items())
        load = f"{counted(self.lanes, 'play')} at a time" if self.lanes else "the plays at their own times"
        return Table(
            title="Reuse by cache size",
            header=["cache tokens", "reuse"],
            rows=[(f"{size.cache_tokens:,}", format_share(size.reuse)) for size in sizes],
            notes=[
                f"Of the ideal reuse, {needs} tokens.",
                f"This is for one LRU cache, with {load}. For another load, use {option('lanes', 'N')}.",
            ],
        )

    def size_table(self) -> Table:
        def listed(counts: dict[str, int]) -> str:
            return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count) or "none"

        estimated = " (estimated from the text)" if self.frozen_inputs.get("with_estimated_lengths") else ""
        rows = [
            ("format", ", ".join(self.formats)),
            (
                "requests",
                f"{self.requests:,} in {counted(self.plays, 'play')}; at most {self.longest_play_requests:,} in one",
            ),
            ("sessions", f"{self.sessions:,}, of them spawned as children: {self.children:,}"),
            ("edges", listed(self.edges) + (f"; {self.inferred_edges:,} inferred" if self.inferred_edges else "")),
            ("models", ", ".join(f"{model} ({count:,})" for model, count in self.models.items())),
            ("tokens", f"{self.input_tokens:,} in, {self.output_tokens:,} out{estimated}"),
            ("longest request", f"{self.longest_request_tokens:,} tokens"),
            ("ideal cache reuse", f"{self.ideal_cache_reuse:.1%}, in blocks of {self.block_size} tokens"),
            ("shortest duration", f"{format_duration(self.shortest_duration_s)} on a server that answers at once"),
        ]
        return Table(rows=[*rows, ("frozen inputs", listed(self.frozen_inputs))] if self.frozen_inputs else rows)


def overview_of(loaded: Trace, lanes: int | None) -> Overview:
    graph = loaded.graph
    requests = graph.requests
    edges = [edge for request in requests for edge in request.edges]
    frozen = graph.frozen_inputs.values()
    frozen_counts = {
        "in_all": len(frozen),
        "with_parent_truncated": sum(item.parent_truncated for item in frozen),
        "unverified": sum(not item.verified and not item.unreplayable for item in frozen),
        "unreplayable": sum(bool(item.unreplayable) for item in frozen),
        "with_estimated_lengths": sum(item.lengths_estimated for item in frozen),
    }
    workload = measure_workload(graph, loaded.pauses, lanes)
    spreads = {name: _spread(values) for name, values in workload.samples.items()}
    return Overview(
        formats=list(dict.fromkeys(source.format for source in loaded.sources)),
        requests=len(requests),
        plays=len(graph.plays),
        sessions=sum(len({request.session_id for request in play.requests}) for play in graph.plays),
        children=len(graph.parent_sessions),
        edges=dict(Counter(edge.relation for edge in edges).most_common()),
        inferred_edges=sum(edge.inferred for edge in edges),
        models=dict(Counter(request.model for request in requests).most_common()),
        block_size=graph.prompts.block_tokens,
        input_tokens=sum(request.input_length for request in requests),
        output_tokens=sum(request.output_length for request in requests),
        longest_request_tokens=max(request.input_length + request.output_length for request in requests),
        longest_play_requests=max(len(play.requests) for play in graph.plays),
        ideal_cache_reuse=ideal_cache_reuse(graph),
        shortest_duration_s=shortest_duration_ns(graph, PlayQueue(graph.plays, 0, lanes)) / NS_PER_S,
        frozen_inputs=frozen_counts if frozen else {},
        notes=list(loaded.notes),
        cautions=loaded.cautions(sets_arrivals=bool(lanes)),
        lanes=lanes,
        spreads=spreads,
        reuse_by_cache_size=_at_powers_of_two(workload.reuse, int(spreads["prompt_tokens"].p50)),
        cache_tokens_for_share_of_ideal={
            f"{share:.0%}": workload.reuse.tokens_for(share) for share in _SHARES_OF_IDEAL
        },
        workload=workload,
    )


def _spread(values: Column) -> Spread:
    return Spread(len(values), float(values.mean()), *np.quantile(values, [0.5, 0.9, 0.99, 1]).tolist())


def _at_powers_of_two(curve: ReuseCurve, usual_prompt_tokens: int) -> list[CacheReuse]:
    """From a cache that holds a usual prompt to one that gives nearly all of the reuse."""
    if not curve.largest_useful_tokens:
        return []
    highest = (curve.tokens_for(0.999) - 1).bit_length()
    lowest = min(highest, (max(usual_prompt_tokens, curve.tokens_for(0.125)) - 1).bit_length())
    step = (highest - lowest) // _MOST_CACHE_SIZES + 1
    sizes = [2**power for power in reversed(range(highest, lowest - 1, -step))]
    return [CacheReuse(*pair) for pair in zip(sizes, curve.at(sizes).tolist(), strict=True)]
