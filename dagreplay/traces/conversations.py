"""Derives edges from when the calls of related conversations started and ended."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

import attrs
from msgspec.structs import replace

from graphcore.graph import Edge, Relation
from graphcore.wording import counted

_START = attrgetter("start_ns")


@attrs.define(eq=False)
class TimedCall:
    id: str
    session: str
    parent_session: str | None
    start_ns: int
    end_ns: int
    edges: list[Edge] = attrs.Factory(list)

    def follow(self, earlier: "TimedCall", relation: Relation, *, inferred: bool = False) -> None:
        self.edges.append(Edge(earlier.id, "completion", max(0, self.start_ns - earlier.end_ns), relation, inferred))

    def fork_from(self, source: "TimedCall", *, inferred: bool = False) -> None:
        self.edges.append(Edge(source.id, "dispatch", max(0, self.start_ns - source.start_ns), "spawn", inferred))


@attrs.frozen
class Handover:
    """Which of its parent's calls started a child, and which one took its result."""

    source: TimedCall
    consumer: TimedCall | None


def by_session(
    calls: Sequence[TimedCall], note: Callable[[str], None], *, inferred: bool
) -> dict[str, list[TimedCall]]:
    """Groups calls that are in order of start, and chains each group."""
    sessions: dict[str, list[TimedCall]] = {}
    overlaps = []
    for call in calls:
        turns = sessions.setdefault(call.session, [])
        if turns:
            call.follow(turns[-1], "sequence", inferred=inferred)
            if call.start_ns < turns[-1].end_ns:
                overlaps.append(call.id)
        turns.append(call)
    if overlaps:
        note(
            f"An overlap with the turn before was found in {counted(len(overlaps), 'turn')}, "
            f"first {overlaps[0]!r}. Each will wait for it to end."
        )
    return sessions


def first_call_after(child: Sequence[TimedCall], parent: Sequence[TimedCall], source: TimedCall) -> TimedCall | None:
    """The parent's first call after the source that could have used the child's result."""
    at = bisect_left(parent, max(call.end_ns for call in child), key=_START)
    while at < len(parent) and parent[at].start_ns <= source.start_ns:
        at += 1
    return parent[at] if at < len(parent) else None


def find_handovers(sessions: Mapping[str, list[TimedCall]], note: Callable[[str], None]) -> dict[str, Handover]:
    """For each child, the handover that the times suggest."""
    handovers = {}
    orphans = []
    for session, turns in sessions.items():
        parent_session = next((call.parent_session for call in turns if call.parent_session), session)
        if parent_session == session:
            continue
        parent = sessions.get(parent_session, [])
        if started := bisect_right(parent, turns[0].start_ns, key=_START):
            handovers[session] = Handover(parent[started - 1], first_call_after(turns, parent, parent[started - 1]))
        else:
            orphans.append(session)
    if orphans:
        note(
            f"The parent of {counted(len(orphans), 'session')} is absent or starts later, first {orphans[0]!r}. "
            f"Each runs as a root."
        )
    return handovers


def join_back(child: Sequence[TimedCall], handover: Handover, *, inferred: bool) -> None:
    if handover.consumer:
        handover.consumer.follow(max(reversed(child), key=attrgetter("end_ns")), "join", inferred=inferred)


def from_last_predecessor(edges: Sequence[Edge]) -> tuple[Edge, ...]:
    """Waiting for a child is no delay. Of the recorded gaps after each predecessor, only the shortest is one."""
    if len(edges) < 2:
        return tuple(edges)
    gap_ns = min((edge.delay_ns for edge in edges if edge.trigger == "completion"), default=0)
    return tuple(replace(edge, delay_ns=gap_ns) if edge.trigger == "completion" else edge for edge in edges)
