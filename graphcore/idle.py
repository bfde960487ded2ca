"""Shortens the stretches in which a play does nothing."""

from bisect import bisect_right
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from graphcore.deadline import timeline
from graphcore.graph import Edge, Play, make_play


def cap_idle(play: Play, max_idle_ns: int) -> Play:
    lead_ns = play.lead.not_before_ns
    if any(request.recorded_ns is not None for request in play.requests):
        anchors = timeline(play, lambda request: request.recorded_ns or 0)
        warp = _warp(((a.dispatch_ns, a.completion_ns) for a in anchors.values()), max_idle_ns)

        def delay_ns(edge: Edge) -> int:
            parent = anchors[edge.parent]
            from_ns = parent.completion_ns if edge.trigger == "completion" else parent.dispatch_ns
            return warp(from_ns + edge.delay_ns) - warp(from_ns)
    else:
        floors_ns = {max(0, request.not_before_ns - lead_ns) for request in play.requests}
        warp = _warp(((floor_ns, floor_ns) for floor_ns in floors_ns), max_idle_ns)

        def delay_ns(edge: Edge) -> int:
            return min(edge.delay_ns, max_idle_ns)

    requests = tuple(
        replace(
            request,
            not_before_ns=lead_ns + warp(request.not_before_ns - lead_ns),
            edges=tuple(replace(edge, delay_ns=delay_ns(edge)) for edge in request.edges),
        )
        for request in play.requests
    )
    return make_play(play.id, requests)


def _warp(busy_ns: Iterable[tuple[int, int]], max_idle_ns: int) -> Callable[[int], int]:
    """Maps a time in the play to where it falls once the end of each long gap is cut out."""
    cut_starts_ns: list[int] = []
    cuts: list[tuple[int, int]] = []  # Where each ends, and the time cut out before it.
    busy_until_ns = removed_ns = 0
    for start_ns, end_ns in sorted(busy_ns):
        if start_ns > busy_until_ns + max_idle_ns:
            cut_starts_ns.append(busy_until_ns + max_idle_ns)
            cuts.append((start_ns, removed_ns))
            removed_ns += start_ns - cut_starts_ns[-1]
        busy_until_ns = max(busy_until_ns, end_ns)

    def warp(at_ns: int) -> int:
        cut = bisect_right(cut_starts_ns, at_ns) - 1
        if cut < 0:
            return at_ns
        cut_end_ns, removed_before_ns = cuts[cut]
        return cut_starts_ns[cut] + max(0, at_ns - cut_end_ns) - removed_before_ns

    return warp
