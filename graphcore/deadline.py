"""The one function that computes a deadline, and what follows from it without a clock."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from graphcore.graph import Play, Request
from graphcore.record import Gate
from graphcore.validation import in_dependency_order


class Anchors(Struct, gc=False):
    """The two events of a request from which others count their delays."""

    dispatch_ns: int
    completion_ns: int


def deadline(
    request: Request, lead: Request, anchors: Mapping[str, Anchors], each_ns: list[int] | None = None
) -> tuple[int, Gate, str]:
    """When a request other than the lead is due, what set that, and whose event it was.

    The latest constraint wins; delays never add up. On a tie the floor wins, then the first edge.
    `each_ns` collects the time of every constraint: the floor's, and then each edge's.
    """
    gate: Gate = "floor"
    gated_by = lead.id
    due_ns = anchors[gated_by].dispatch_ns
    if request.not_before_ns > lead.not_before_ns:
        due_ns += request.not_before_ns - lead.not_before_ns
    if each_ns is not None:
        each_ns.append(due_ns)
    for edge in request.edges:
        parent = anchors[edge.parent]
        edge_ns = (parent.completion_ns if edge.trigger == "completion" else parent.dispatch_ns) + edge.delay_ns
        if each_ns is not None:
            each_ns.append(edge_ns)
        if edge_ns > due_ns:
            due_ns, gate, gated_by = edge_ns, edge.trigger, edge.parent
    return due_ns, gate, gated_by


def timeline(play: Play, duration_ns: Callable[[Request], int]) -> dict[str, Anchors]:
    """A play's events, from its lead's dispatch, if each request starts when due and takes this long."""
    lead = play.lead
    anchors = {lead.id: Anchors(0, duration_ns(lead))}
    for request in in_dependency_order(play.requests):
        if request is not lead:
            due_ns, _, _ = deadline(request, lead, anchors)
            anchors[request.id] = Anchors(due_ns, due_ns + duration_ns(request))
    return anchors
