"""Takes the wait for a child out of recorded delays.

A recording shows only that a parent's next turn began 61 s after its last one. If a child ran for 60
of those seconds, the delay is 1 s after whichever ends later. Replayed as 61 s, it would keep a fast
server from finishing the play any sooner.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from graphcore.deadline import Anchors, timeline
from graphcore.graph import Edge, Graph, Play, Request


def without_child_waits(graph: Graph, play: Play) -> Play:
    """The play with delays that count from the last predecessor's end. Without recorded durations it is unchanged."""
    if all(len(r.edges) < 2 for r in play.requests) or all(r.recorded_ns is None for r in play.requests):
        return play
    anchors = timeline(play, lambda request: request.recorded_ns or 0)
    session_of = {request.id: request.session_id for request in play.requests}

    def descends_from(session: str | None, ancestor: str) -> bool:
        visited = set()  # A hand-written trace may have sessions that spawn each other.
        while session is not None and session != ancestor and session not in visited:
            visited.add(session)
            session = graph.parent_sessions.get((play.id, session))
        return session == ancestor

    def is_awaited(edge: Edge, request: Request) -> bool:
        """A barrier to a sibling only keeps the recorded order: nothing says that its result was needed."""
        if edge.relation == "replay_barrier":
            return descends_from(session_of[edge.parent], request.session_id)
        return edge.trigger == "completion"

    requests = tuple(
        _retimed(request, [edge for edge in request.edges if is_awaited(edge, request)], anchors)
        for request in play.requests
    )
    return Play(play.id, requests, play.lead_row)


def _retimed(request: Request, awaited: list[Edge], anchors: Mapping[str, Anchors]) -> Request:
    if len(awaited) < 2:
        return request
    last = max(awaited, key=lambda edge: anchors[edge.parent].completion_ns)
    ready_ns = max(anchors[edge.parent].completion_ns + edge.delay_ns for edge in awaited)
    gap_ns = ready_ns - anchors[last.parent].completion_ns
    delays_ns = {edge: min(edge.delay_ns, gap_ns) for edge in awaited} | {last: gap_ns}
    return replace(request, edges=tuple(replace(e, delay_ns=delays_ns.get(e, e.delay_ns)) for e in request.edges))
