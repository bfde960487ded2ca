"""The edges between commits that a framework made, from its agents, parents and dependencies."""

from bisect import bisect_right, insort
from collections.abc import Iterator, Mapping, Sequence

from dagreplay.journal.events import Wait
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from graphcore.graph import Edge


def declared_edges(commits: Sequence[Commit], recording: Recording) -> Iterator[list[Edge]]:
    """For each commit, in order."""
    by_branch = {commit.branch: commit for commit in commits}
    by_agent: dict[str | None, list[Commit]] = {}
    for commit in commits:
        by_agent.setdefault(commit.agent, []).append(commit)
    latest: dict[str | None, Commit] = {}
    for commit in commits:
        waits = [wait for wait in commit.details.after if wait.branch not in recording.abandoned]
        implied = None
        if previous := latest.get(commit.agent):
            implied = Wait(previous.branch, "sequence")
        elif commit.parent and all(wait.relation != "spawn" for wait in waits):
            implied = _implied_spawn(commit, by_agent.get(commit.parent, []), latest.get(commit.parent))
        if implied and all(wait.branch != implied.branch for wait in waits):
            waits.insert(0, implied)
        latest[commit.agent] = commit
        yield list(_edges(commit, waits, by_branch))


def _implied_spawn(child: Commit, of_parent: list[Commit], latest_in_log: Commit | None) -> Wait | None:
    """Commits are often written as calls end, so times, where there are any, say more than the log's order."""
    start_ns = child.details.started_ns
    timed = [(commit.details.started_ns, commit) for commit in of_parent if commit.details.started_ns is not None]
    if start_ns is None or not timed or child.parent == child.agent:
        return Wait(latest_in_log.branch, "spawn") if latest_in_log else None
    source = max((pair for pair in timed if pair[0] <= start_ns), key=lambda pair: pair[0], default=(0, None))[1]
    if source is None:
        return None
    return Wait(source.branch, "spawn", "dispatch" if start_ns < (source.details.ended_ns or 0) else "completion")


def _edges(commit: Commit, waits: list[Wait], by_branch: Mapping[str, Commit]) -> Iterator[Edge]:
    """Waiting for a child is no delay, so a recorded gap counts from the last predecessor's end."""
    gaps_ns = [_recorded_gap_ns(commit, wait, by_branch) for wait in waits]
    after_ends_ns = [
        g for g, wait in zip(gaps_ns, waits, strict=True) if g is not None and wait.trigger == "completion"
    ]
    for wait, gap_ns in zip(waits, gaps_ns, strict=True):
        recorded_ns = 0 if gap_ns is None else min(after_ends_ns) if wait.trigger == "completion" else gap_ns
        yield Edge(wait.branch, wait.trigger, recorded_ns if wait.delay_ns is None else wait.delay_ns, wait.relation)


def _recorded_gap_ns(commit: Commit, wait: Wait, by_branch: Mapping[str, Commit]) -> int | None:
    if commit.details.started_ns is None or wait.branch not in by_branch:
        return None
    earlier = by_branch[wait.branch].details
    anchor_ns = earlier.ended_ns if wait.trigger == "completion" else earlier.started_ns
    return None if anchor_ns is None else max(0, commit.details.started_ns - anchor_ns)


def unjoined_children(commits: Sequence[tuple[Commit, Sequence[Edge]]]) -> list[str]:
    """The commits that began just after one of their agent's children ended, and do not say that they waited for it."""
    awaited = {edge.parent for _, edges in commits for edge in edges}
    ends_ns: dict[str | None, list[int]] = {}
    for commit, _ in commits:
        if commit.parent and commit.details.ended_ns is not None and commit.branch not in awaited:
            insort(ends_ns.setdefault(commit.parent, []), commit.details.ended_ns)
    found = []
    for commit, edges in commits:
        pause_ns, start_ns = max((edge.delay_ns for edge in edges), default=0), commit.details.started_ns
        children_ns = ends_ns.get(commit.agent, [])
        if start_ns and bisect_right(children_ns, start_ns) > bisect_right(children_ns, start_ns - pause_ns // 2):
            found.append(commit.branch)
    return found
