"""Waits that no quote shows, but the times do: a call starts just as another ends, long after all else was ready."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from operator import attrgetter

from dagreplay.traces.formats.recordings.inference.calls import AT_ONCE_NS, Call
from dagreplay.traces.formats.recordings.inference.sessions import Sessions

_LONGEST_GAP_NS = 2 * AT_ONCE_NS
_WAIT_TO_GAP_RATIO = 10
_CALLS_TRIED = 16
_END = attrgetter("end_ns")


def add_barriers(calls: Sequence[Call], sessions: Sessions) -> None:
    if len(sessions) < 2:
        return
    children: dict[Call, list[list[Call]]] = {}
    for turns in sessions.values():
        if spawner := turns[0].spawner:
            children.setdefault(spawner, []).append(turns)
    for spawner, siblings in children.items():
        _keep_queue_order(spawner, siblings)
    answers = sorted(
        (call for call in calls if not call.is_side_call and not (call.tool_calls and call.heir)), key=_END
    )
    by_branch = {call.commit.branch: call for call in calls}
    for call in calls:
        ran_a_tool = call.source and call.source.tool_calls and call.source.heir is call
        if ran_a_tool or call.is_side_call:  # The tool explains its pause.
            continue
        if (ready := _last_awaited(call, by_branch)) and not ready.tool_calls:
            _wait_for_what_filled_the_pause(call, ready, answers, by_branch)


def _is_at_once(gap_ns: int, wait_ns: int) -> bool:
    return gap_ns <= _LONGEST_GAP_NS and _WAIT_TO_GAP_RATIO * gap_ns < wait_ns


def _keep_queue_order(spawner: Call, siblings: list[list[Call]]) -> None:
    """A child that starts just as a sibling ends, long after both were asked for, was waiting for its turn."""
    ended = sorted((child[-1] for child in siblings if not child[0].is_side_call), key=_END)
    for first, *_ in siblings if len(ended) > 1 else ():
        if at := bisect_right(ended, first.start_ns, key=_END):
            before = ended[at - 1]
            waited = _is_at_once(first.start_ns - before.end_ns, first.start_ns - spawner.end_ns)
            if waited and before.number < first.number and all(e.parent != before.commit.branch for e in first.edges):
                first.follow(before, "replay_barrier")


def _last_awaited(call: Call, by_branch: Mapping[str, Call]) -> Call | None:
    last = None
    for edge in call.edges:
        if edge.trigger == "completion" and (last is None or by_branch[edge.parent].end_ns > last.end_ns):
            last = by_branch[edge.parent]
    return last


def _wait_for_what_filled_the_pause(
    call: Call, ready: Call, answers: Sequence[Call], by_branch: Mapping[str, Call]
) -> None:
    """Such as a supervisor's choice of the next speaker. The filling starts from `ready` and fits at both ends."""
    at, pause_ns = bisect_right(answers, call.start_ns, key=_END), call.start_ns - ready.end_ns
    for last in reversed(answers[max(0, at - _CALLS_TRIED) : at]):
        if not _is_at_once(call.start_ns - last.end_ns, pause_ns):
            return
        first = last
        for _ in range(_CALLS_TRIED):
            before = _last_awaited(first, by_branch)
            if before is ready and _is_at_once(first.start_ns - ready.end_ns, pause_ns) and last.number < call.number:
                call.follow(last, "replay_barrier")
                return
            if before is None or before.number <= ready.number:
                break
            first = before
