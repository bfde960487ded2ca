"""A play that a steady run catches in the middle: what is left of it, and the prompts that prime the cache for it."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from graphcore.deadline import Anchors
from graphcore.graph import Play, make_play


class Part(Struct, frozen=True, gc=False, omit_defaults=True):
    """Some rows of a play. Edges to the others count as done."""

    rows: tuple[int, ...]
    floors_ns: tuple[int, ...] = ()
    """For each row, how long after the load begins it may start."""
    primes: bool = False
    """Each row is sent at once, for one token."""

    def of(self, play: Play) -> Play:
        requests = [play.requests[row] for row in self.rows]
        if self.primes:
            primers = (replace(r, edges=(), not_before_ns=0, output_length=1, reply_tokens=0) for r in requests)
            return make_play(play.id, tuple(primers))
        kept = {request.id for request in requests}
        rest = (
            replace(r, not_before_ns=floor_ns, edges=tuple([edge for edge in r.edges if edge.parent in kept]))
            for r, floor_ns in zip(requests, self.floors_ns, strict=True)
        )
        return make_play(play.id, tuple(rest))


class Caught(NamedTuple):
    rest: Part
    wait_ns: int
    """Until the first of the rest is due."""
    primers: Part | None
    idle_ns: int
    """Since any of the primers' sessions was last served."""


def caught_at(play: Play, anchors: Mapping[str, Anchors], at_ns: int) -> Caught:
    """`anchors` is the play's timeline. A request that would be in flight at that moment starts again."""
    rows, floors_ns, root_floors_ns = [], [], []
    latest: dict[str, tuple[int, int]] = {}
    for row, request in enumerate(play.requests):
        if (end_ns := anchors[request.id].completion_ns) <= at_ns:
            latest[request.session_id] = max((end_ns, row), latest.get(request.session_id, (0, 0)))
            continue
        due_ns, is_root = max(at_ns, request.not_before_ns - play.lead.not_before_ns), True
        for edge in request.edges:
            parent = anchors[edge.parent]
            if parent.completion_ns > at_ns:
                is_root = False
            else:
                event_ns = parent.completion_ns if edge.trigger == "completion" else parent.dispatch_ns
                due_ns = max(due_ns, event_ns + edge.delay_ns)
        rows.append(row)
        floors_ns.append(due_ns - at_ns)
        if is_root:
            root_floors_ns.append(due_ns - at_ns)
    served = sorted(latest[session] for session in latest.keys() & {play.requests[row].session_id for row in rows})
    primers = Part(tuple(sorted(row for _, row in served)), primes=True) if served else None
    idle_ns = at_ns - served[-1][0] if served else 0
    return Caught(Part(tuple(rows), tuple(floors_ns)), min(root_floors_ns), primers, idle_ns)
