"""Joins graphs that were recorded side by side, but each count time from their own first call."""

from collections.abc import Sequence

from msgspec.structs import replace

from graphcore.graph import Graph, Play
from graphcore.validation import join_graphs


def on_one_clock(parts: Sequence[tuple[str, int, Graph]]) -> Graph:
    """Each part has its name, the Unix time of its zero, and its graph. The plays go in order of arrival."""
    origin_ns = min(start_ns for _, start_ns, _ in parts)

    def later(play: Play, by_ns: int) -> Play:
        requests = (r if r.edges else replace(r, not_before_ns=r.not_before_ns + by_ns) for r in play.requests)
        return replace(play, requests=tuple(requests))

    joined = join_graphs([(name, graph) for name, _, graph in parts])
    plays = [later(play, start_ns - origin_ns) for _, start_ns, graph in parts for play in graph.plays]
    order = sorted(range(len(plays)), key=lambda number: plays[number].lead.not_before_ns)
    indexes = [index for number in order for index in range(*joined.first_index[number : number + 2])]
    return Graph(tuple(plays[number] for number in order), joined.prompts.select(indexes))
