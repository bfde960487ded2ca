"""Gathers calls into sessions, and gives each its sequence edges and its spawn edge.

A *thread* is a call and its heirs. Without headers, each thread is a session. A session that headers name may hold
several threads: those that follow one another are its turns, and the rest run beside it.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from dagreplay.traces.formats.recordings.inference.calls import AT_ONCE_NS, START, Call

Sessions = dict[str, list[Call]]
Thread = list[Call]
_QUOTES, _GATHERS, _GOES_ON, _BRINGS_RESULTS = 1, 2, 3, 4  # How strong a claim a follower has to be the heir.


def choose_heirs(calls: Sequence[Call]) -> None:
    """Of the calls that go on with one call's history, the one whose line lasts longest continues it.

    A call that only quotes it continues it if it is alone in that, or if it gathers the others' answers.
    """
    quoting_labels = {call.label for call in calls if call.repeats_reply}
    followers = Counter(call.origin for call in calls if call.origin)
    strengths: dict[Call, int] = {}
    line_end_ns = {call: call.end_ns for call in calls}
    line_calls: dict[Call, int] = {}

    def outlasts(call: Call, later: Call) -> bool:
        """In a named session, two lines that overlap are a conversation and a side call, which may end last."""
        if call.label and later.start_ns < line_end_ns[call] and line_calls[call] != line_calls[later]:
            return line_calls[call] > line_calls[later]
        return line_end_ns[call] >= line_end_ns[later]

    for call in calls:
        call.heir = None
    for call in reversed(calls):
        heir = call.heir
        call.last, line_calls[call] = (heir.last or heir, 1 + line_calls[heir]) if heir else (None, 1)
        if (earlier := call.origin or call.source) is None:
            continue
        line_end_ns[earlier] = max(line_end_ns[earlier], line_end_ns[call])
        if call.label != earlier.label or call.is_side_call != earlier.is_side_call:
            continue
        if call.origin:
            strength = _GATHERS if call.origin_kind == "merge" else _QUOTES * (followers[earlier] == 1)
        elif call.label and call.label not in quoting_labels:  # The data says nothing, so the session's order stands.
            strength = 0
        elif call.repeats_reply and earlier.tool_calls and not call.label:
            strength = _BRINGS_RESULTS
        else:
            strength = _GOES_ON * (call.repeats_reply or call.start_ns >= earlier.end_ns)
        best = strengths.get(earlier, 0)
        if strength > best or (strength == best and earlier.heir and outlasts(call, earlier.heir)):
            strengths[earlier], earlier.heir = strength, call


def link_sessions(calls: Sequence[Call]) -> Sessions:
    sessions: Sessions = {}
    by_label: dict[str, list[Thread]] = {}
    for thread in _threads(calls):
        if label := thread[0].label:
            by_label.setdefault(label, []).append(thread)
        else:
            sessions[f"session-{thread[0].commit.branch}"] = thread
    for label, threads in by_label.items():
        turns = _turns_among(threads)
        if turns:
            sessions[label] = [call for thread in turns for call in thread]
        chosen = {thread[0] for thread in turns}
        sessions |= {f"session-{t[0].commit.branch}": t for t in threads if t[0] not in chosen}
    for name, members in sessions.items():
        for call in members:
            call.session = name
    _adopt_compactions(sessions)
    for name, members in sessions.items():
        for earlier, later in pairwise(members):
            later.follow(earlier, "sequence", inferred=name != later.label)
        _spawn(members[0], sessions)
    return sessions


def _threads(calls: Sequence[Call]) -> list[Thread]:
    threads = []
    for call in calls:
        if not ((earlier := call.origin or call.source) and earlier.heir is call):
            threads.append(thread := [call])
            while heir := thread[-1].heir:
                thread.append(heir)
    return threads


def _turns_among(threads: list[Thread]) -> list[Thread]:
    """The threads of a named session that make up its turns, in order: the longest, and all that fit around it."""
    eligible = [thread for thread in threads if not (thread[0].is_side_call or _is_subagent(thread[0]))]
    if len(eligible) < 2:
        return eligible
    eligible.sort(key=lambda thread: (-len(thread), thread[0].tools is None, thread[0].number))
    turns: list[Thread] = []
    for thread in eligible:
        at = bisect_right(turns, thread[0].number, key=lambda chosen: chosen[0].number)
        follows = at == 0 or turns[at - 1][-1].end_ns <= thread[0].start_ns
        if follows and (at == len(turns) or thread[-1].end_ns <= turns[at][0].start_ns):
            turns.insert(at, thread)
    main, used = eligible[0], {thread[0].anchor for thread in threads}

    def is_errand(thread: Thread) -> bool:
        """Such as asking for a title: one call, to another agent than the session's, whose reply nothing quotes."""
        call = thread[0]
        is_conversation = len(main) > 1 or (main[0].tools and not call.tools)
        return bool(is_conversation and len(thread) == 1 and call not in used and call.agent_kind != main[0].agent_kind)

    first = 0
    while is_errand(turns[first]) and turns[first + 1][0].start_ns - turns[first][0].end_ns > AT_ONCE_NS:
        first += 1
    while is_errand(turns[-1]) and not turns[-1][0].anchor:
        turns.pop()
    return turns[first:]


def _is_subagent(first: Call) -> bool:
    """One that has no name of its own, and sends its parent's."""
    return first.origin_kind == "argument" and first.origin is not None and first.origin.label == first.label


def _adopt_compactions(sessions: Sessions) -> None:
    """A lone call between two turns is a turn too if the history is shorter after it: it wrote the summary."""
    loners: dict[str, list[Call]] = {}
    for name, (call, *more) in sessions.items():
        owner = call.label or (call.anchor and call.anchor.session)
        if owner and not (more or name == call.label or call.is_side_call or call.origin_kind == "argument"):
            loners.setdefault(owner, []).append(call)
    for owner, calls in loners.items():
        turns, adopted = sessions.get(owner, []), {}
        for call in sorted(calls, key=START):
            at = bisect_left(turns, call.start_ns, key=START)
            if call.anchor and 0 < at < len(turns):
                before, after = turns[at - 1], turns[at]
                is_between = before.end_ns <= call.start_ns and call.end_ns <= after.start_ns
                if is_between and after.dialogue.depth < before.dialogue.depth:
                    adopted[at] = call
        for call in adopted.values():
            del sessions[call.session]
            call.session = owner
        if adopted:
            sessions[owner] = sorted([*turns, *adopted.values()], key=lambda call: call.number)


def _spawn(first: Call, sessions: Sessions) -> None:
    is_named = first.session == first.label
    parent = first.commit.parent if is_named else first.label
    spawner = first.anchor
    is_declared = bool(is_named and parent and parent != first.label)
    needed_the_reply = bool(first.origin or first.repeats_reply)
    if parent and parent != first.session and not (spawner and (spawner.label == parent or not is_named)):
        turns = sessions.get(parent, [])
        if started := bisect_left(turns, first.number, key=lambda call: call.number):
            spawner, needed_the_reply = turns[started - 1], False
        else:
            first.is_orphan, is_declared = is_declared and not spawner, False
    first.spawner = spawner
    if spawner and (needed_the_reply or first.start_ns >= spawner.end_ns):
        first.follow(spawner, "spawn", inferred=not is_declared)
    elif spawner:
        first.start_beside(spawner, inferred=not is_declared)
