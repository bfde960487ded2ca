"""The edges between commits that a framework made, from its agents, parents and dependencies."""

from collections.abc import Iterator, Mapping, Sequence

from dagreplay.recording.events import Commit, Recording, Wait
from graphcore.graph import Edge


def declared_edges(commits: Sequence[Commit], recording: Recording) -> Iterator[list[Edge]]:
    """For each commit, in order."""
    by_branch = {commit.branch: commit for commit in commits}
    latest: dict[str | None, Commit] = {}
    for commit in commits:
        waits = [wait for wait in commit.details.after if wait.branch not in recording.abandoned]
        earlier = latest.get(commit.agent) or (latest.get(commit.parent) if commit.parent else None)
        if earlier and all(wait.branch != earlier.branch for wait in waits):
            if earlier.agent == commit.agent:
                waits.insert(0, Wait(earlier.branch, "sequence"))
            else:
                overlaps = (commit.details.started_ns or 0) < (earlier.details.ended_ns or 0)
                timed = commit.details.started_ns is not None and earlier.details.started_ns is not None
                waits.insert(0, Wait(earlier.branch, "spawn", "dispatch" if timed and overlaps else "completion"))
        latest[commit.agent] = commit
        yield [Edge(wait.branch, wait.trigger, _delay_ns(commit, wait, by_branch), wait.relation) for wait in waits]


def _delay_ns(commit: Commit, wait: Wait, by_branch: Mapping[str, Commit]) -> int:
    if wait.delay_ns is not None:
        return wait.delay_ns
    if commit.details.started_ns is None or wait.branch not in by_branch:
        return 0
    earlier = by_branch[wait.branch].details
    anchor_ns = earlier.ended_ns if wait.trigger == "completion" else earlier.started_ns
    return 0 if anchor_ns is None else max(0, commit.details.started_ns - anchor_ns)
