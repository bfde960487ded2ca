"""Finds the clients of a load generator that does not name them.

In a closed loop a fixed number of clients each start a session as their last one ends, so a slower server gets fewer
requests. In an open loop sessions keep their times, whatever the server does. A prediction needs to know which it was.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from statistics import median

import attrs

from dagreplay.traces.measured import Measured
from graphcore.units import NS_PER_MS

_HAND_OVER_NS = 100 * NS_PER_MS
_PROMPT_SHARE = 0.9


@attrs.frozen
class _Session:
    turns: list[Measured]
    client: int
    gap_ns: int | None
    """Since its client's last session ended. None if no client was free."""

    @property
    def start_ns(self) -> int:
        return self.turns[0].start_ns

    @property
    def is_prompt(self) -> bool:
        return (self.gap_ns or 0) <= min(_HAND_OVER_NS, (self.turns[0].end_ns - self.start_ns) / 5)


def find_clients(requests: Sequence[Measured], is_closed: bool | None, label: str = "") -> int:
    """Names each request's client, and returns their number, or 0 for an open loop. The times decide, if need be.

    In either loop, a session's turns follow one another.
    """
    sessions = _on_fewest_clients(requests)
    is_closed = _looks_closed(sessions) if is_closed is None else is_closed
    for session in sessions:
        for turn in session.turns:
            turn.client = f"{label}{session.client}" if is_closed else turn.session
    return sum(session.gap_ns is None for session in sessions) * is_closed


def _on_fewest_clients(requests: Sequence[Measured]) -> list[_Session]:
    """In order of start. Each goes to the client that has been free for longest."""
    turns_of: dict[object, list[Measured]] = {}
    for request in sorted(requests, key=lambda request: (request.start_ns, request.end_ns)):
        turns_of.setdefault(request.session or request, []).append(request)
    free_at_ns: list[tuple[int, int]] = []
    sessions = []
    for turns in turns_of.values():
        if free_at_ns and free_at_ns[0][0] <= turns[0].start_ns:
            freed_ns, client = heappop(free_at_ns)
            sessions.append(_Session(turns, client, turns[0].start_ns - freed_ns))
        else:
            sessions.append(_Session(turns, len(free_at_ns), None))
        heappush(free_at_ns, (max(turn.end_ns for turn in turns), sessions[-1].client))
    return sessions


def _looks_closed(sessions: list[_Session]) -> bool:
    """At a high rate, an open loop's sessions also start soon after others end. So that alone is not enough."""
    openers = [number for number, session in enumerate(sessions) if session.gap_ns is None]
    at_peak = sessions[openers[-1] + 1 :] if openers else []
    # An overloaded open loop keeps adding clients until its end.
    if not at_peak or 2 * len(at_peak) < len(sessions) - len(openers):
        return False
    if sum(session.is_prompt for session in at_peak) < _PROMPT_SHARE * len(at_peak):
        return False
    peak_ns = sessions[openers[-1]].start_ns
    interval_ns = (at_peak[-1].start_ns - peak_ns) / len(at_peak)
    opened_in_a_burst = peak_ns - sessions[0].start_ns < (len(openers) - 1) * interval_ns / 2
    return opened_in_a_burst or median(session.gap_ns or 0 for session in at_peak) < interval_ns / 10
