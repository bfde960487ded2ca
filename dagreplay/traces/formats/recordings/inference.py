"""The sessions and edges of calls that the proxy saw, from their headers or else their shared prefixes."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from dagreplay.journal.snapshot import CallSettings, History, StoredCall
from dagreplay.traces.conversations import Handover, TimedCall, by_session, find_handovers, first_call_after, join_back
from dagreplay.traces.formats.recordings.commits import Commit
from graphcore.wording import counted
from live.protocols import PROTOCOLS

_PROMPTS_COMPARED = 64


def successful_attempts(commits: Sequence[Commit], note: Callable[[str], None]) -> list[tuple[Commit, TimedCall]]:
    """In order of start. A retry starts when its first attempt did, since the agent was ready by then."""
    retried = {commit.details.retry_of for commit in commits}
    first_start_ns: dict[str | None, int] = {}
    last_in_session: dict[str | None, str] = {}
    kept = []
    for commit in commits:
        details = commit.details
        overtaken = commit.agent and last_in_session.get(commit.agent) != details.retry_of
        start_ns = first_start_ns.get(None if overtaken else details.retry_of, details.started_ns or 0)
        first_start_ns[commit.branch], last_in_session[commit.agent] = start_ns, commit.branch
        if details.ended_ns is not None and not details.failure and commit.branch not in retried:
            kept.append(
                (commit, TimedCall(commit.branch, commit.agent or "", commit.parent, start_ns, details.ended_ns))
            )
    if len(kept) < len(commits):
        causes = dict.fromkeys(commit.details.failure for commit in commits if commit.details.failure)
        note(
            f"{counted(len(commits) - len(kept), 'recorded call')} failed or never ended, and will not be replayed; "
            f"the client retried {len(retried - {None})} of them. The causes: {', '.join(causes) or 'unknown'}."
        )
    return sorted(kept, key=lambda pair: (pair[1].start_ns, pair[1].end_ns))


def link_calls(calls: Sequence[tuple[Commit, TimedCall]], history: History, note: Callable[[str], None]) -> None:
    """Gives each call its session and its edges."""
    forks = _name_sessions([(commit.call, timed) for commit, timed in calls if commit.agent is None], history)
    labelled = by_session([timed for commit, timed in calls if commit.agent], note, inferred=False)
    unlabelled = by_session([timed for commit, timed in calls if not commit.agent], note, inferred=True)
    for session, handover in find_handovers(labelled, note).items():
        _attach(labelled[session], handover, inferred=False)
    for first, source in forks.items():
        child = unlabelled[first.session]
        _attach(child, Handover(source, first_call_after(child, unlabelled[source.session], source)), inferred=True)


def _attach(child: list[TimedCall], handover: Handover, *, inferred: bool) -> None:
    if child[0].start_ns < handover.source.end_ns:
        child[0].fork_from(handover.source, inferred=inferred)
    else:
        child[0].follow(handover.source, "spawn", inferred=inferred)
    join_back(child, handover, inferred=True)  # No header says who waited for whom.


def _name_sessions(calls: list[tuple[StoredCall | None, TimedCall]], history: History) -> dict[TimedCall, TimedCall]:
    """Of the calls that extend one call, the one whose line goes on longest continues it, and the rest are forks.

    Returns the first call of each fork, with the call that it forked from.
    """
    extends = dict(_extended_calls(calls, history))
    last_end_ns = {timed: timed.end_ns for _, timed in calls}
    heirs: dict[TimedCall, TimedCall] = {}
    for later, earlier in reversed(extends.items()):
        last_end_ns[earlier] = max(last_end_ns[earlier], last_end_ns[later])
        if later.start_ns >= earlier.end_ns and last_end_ns[later] >= last_end_ns[heirs.get(earlier, later)]:
            heirs[earlier] = later
    forks = {}
    for _, timed in calls:
        source = extends.get(timed)
        timed.session = source.session if source and heirs.get(source) is timed else f"session-{timed.id}"
        if source and timed.session != source.session:
            forks[timed] = source
    return forks


def _extended_calls(
    calls: list[tuple[StoredCall | None, TimedCall]], history: History
) -> Iterator[tuple[TimedCall, TimedCall]]:
    """Each call whose input begins with the whole input of an earlier one, and the longest such."""
    ending_at: dict[int, deque[tuple[TimedCall, str | None]]] = {}
    extensions: Counter[TimedCall] = Counter()
    prompts_below: dict[int, deque[tuple[bytes, int]]] = {}
    for stored, timed in calls:
        if stored is None:
            continue
        for link, above in pairwise(history.upwards(stored.last_link)):
            # A plain prompt ends inside a piece, so there the last piece is compared as text.
            shorter = [
                (len(text), end) for text, end in prompts_below.get(above, ()) if history.piece[link].startswith(text)
            ]
            ends = [end for _, end in sorted(shorter, reverse=True) if end != stored.last_link]
            if candidates := ending_at.get(ends[0] if ends else above):
                earlier = _likeliest(candidates, timed, history.piece[link], extensions)
                extensions[earlier] += 1
                yield timed, earlier
                break
        ending_at.setdefault(stored.last_link, deque(maxlen=_PROMPTS_COMPARED)).append((timed, stored.output))
        if CallSettings.of(stored.envelope).endpoint == "completions":
            recent = prompts_below.setdefault(history.parent[stored.last_link], deque(maxlen=_PROMPTS_COMPARED))
            recent.append((history.piece[stored.last_link][:-1], stored.last_link))


def _likeliest(
    same_input: Sequence[tuple[TimedCall, str | None]],
    later: TimedCall,
    next_message: bytes,
    extensions: Counter[TimedCall],
) -> TimedCall:
    """Of the calls that had one input, the latest whose reply the later call repeats.

    Where several ran side by side with the same reply, each gets a continuation of its own.
    """
    if len(same_input) == 1:
        return same_input[0][0]
    repeated = PROTOCOLS["chat"].reader(keep_output=True)
    repeated.take_events([b'{"choices":[{"message":%b}]}' % next_message], later.start_ns)
    calls = [call for call, output in same_input if output == repeated.output()] or [call for call, _ in same_input]
    calls = [call for call in calls if call.end_ns <= later.start_ns] or calls
    side_by_side = [call for call in calls if call.end_ns >= calls[-1].start_ns]
    return min(reversed(side_by_side), key=extensions.__getitem__)
