"""The size and shape of a trace."""

from collections import Counter
from typing import Any

import attrs

from dagreplay.support.display import Displayable, Table, format_duration
from dagreplay.support.keywords import with_keywords
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_trace
from graphcore.errors import require_count
from graphcore.shape import ideal_cache_reuse, shortest_duration_ns
from graphcore.transforms import TraceOptions
from graphcore.units import NS_PER_S
from graphcore.wording import counted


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

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def tables(self) -> list[Table]:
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
        return [Table(rows=[*rows, ("frozen inputs", listed(self.frozen_inputs))] if self.frozen_inputs else rows)]


@with_keywords
def inspect(
    trace: TraceLike, *, lanes: int | None = None, shaping: TraceOptions, read_options: ReadOptions
) -> Overview:
    """Validate a trace, and give its size, shape, ideal cache reuse and shortest duration on `lanes`."""
    require_count("--lanes", lanes)
    loaded = loaded_trace(trace, shaping, read_options)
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
        shortest_duration_s=shortest_duration_ns(graph, lanes) / NS_PER_S,
        frozen_inputs=frozen_counts if frozen else {},
        notes=list(loaded.notes),
    )
