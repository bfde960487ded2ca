"""Turns a recording into a graph. A commit's own snapshot is its only input: here, or nowhere."""

from collections.abc import Sequence
from functools import cache

from msgspec import Struct

from dagreplay.journal.snapshot import CallSettings
from dagreplay.traces.assembly import Draft, DraftPlay, assemble, connected_plays
from dagreplay.traces.conversations import from_last_predecessor
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.mooncake import UNKNOWN_MODEL
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.contents import Contents, Node
from dagreplay.traces.formats.recordings.declared import declared_edges, unjoined_children
from dagreplay.traces.formats.recordings.inference import linked_calls
from dagreplay.traces.formats.recordings.lengths import (
    BLOCK_TOKENS,
    PromptPlacer,
    output_tokens,
    repeated_reply_tokens,
)
from dagreplay.traces.reading import Reading
from graphcore.graph import Edge, FrozenInput, Graph, Request
from graphcore.wording import counted

_NO_SETTINGS = CallSettings(None, None)


class _Entry(Struct, gc=False):
    commit: Commit
    prompt: Node
    session: str
    play: str
    """The name of its play, if it is the first there. Plays with one name are one play."""
    start_ns: int | None
    edges: tuple[Edge, ...]
    input_tokens: int = 0
    output_tokens: int = 0


def lower(files: Sequence[TraceFile], recording: Recording, reading: Reading, *, frozen: bool = True) -> Graph:
    """Without `frozen` the graph has only the recording's shape, and a live run makes up prompts for it."""
    contents = Contents(recording.history)
    entries = _entries(recording, contents, reading)
    first_start_ns = min((entry.start_ns for entry in entries if entry.start_ns is not None), default=0)
    placer, settings_of = PromptPlacer(contents.root, f"{reading.next_scope()}recorded:"), cache(CallSettings.of)
    placed: dict[str, _Entry] = {}
    drafts = []
    for entry in entries:
        commit, call, details = entry.commit, entry.commit.call, entry.commit.details
        settings = settings_of(call.envelope, call.endpoint) if call else _NO_SETTINGS
        entry.input_tokens, position = placer.place(entry.prompt, details.prompt_tokens)
        entry.output_tokens = output_tokens(details, settings.output_limit)
        request = Request(
            commit.branch,
            entry.session,
            settings.model or UNKNOWN_MODEL,
            entry.input_tokens,
            entry.output_tokens,
            0 if entry.edges or entry.start_ns is None else entry.start_ns - first_start_ns,
            entry.edges,
            None if details.started_ns is None or details.ended_ns is None else details.ended_ns - details.started_ns,
            _frozen_input(commit, recording) if frozen else None,
            None,
            _reply_tokens(entry, placed),
        )
        placed[commit.branch] = entry
        drafts.append(Draft(request, position, commit.file, commit.line))
    commits = [entry.commit for entry in entries if entry.commit.call and frozen]
    if unverified := [commit.branch for commit in commits if not commit.verified]:
        reading.note(
            f"Unverified, for lack of a digest: {counted(len(unverified), 'snapshot')}, first {unverified[0]!r}."
        )
    calls = {commit.branch: commit.call for commit in commits if commit.call}
    plays = _merged_by_name(connected_plays(drafts, lambda first: placed[first.id].play))
    return assemble(files, plays, placer.builder, BLOCK_TOKENS, calls)


def _entries(recording: Recording, contents: Contents, reading: Reading) -> list[_Entry]:
    wanted = [commit for commit in recording.commits if commit.branch not in recording.abandoned]
    declared = [commit for commit in wanted if not commit.details.proxied]
    with_edges = list(zip(declared, declared_edges(declared, recording), strict=True))
    if unjoined := unjoined_children(with_edges):
        reading.doubt(
            f"A child ended during its parent's pause in {counted(len(unjoined), 'place')}, first before "
            f"{unjoined[0]!r}, but no commit names it in `after`. That pause is replayed whole, as a tool's delay."
        )
    entries = [
        _Entry(commit, contents.prompt(commit.call), agent, agent, commit.details.started_ns, tuple(edges))
        for commit, edges in with_edges
        for agent in [commit.agent or ""]
    ]
    for call in linked_calls([commit for commit in wanted if commit.details.proxied], contents, reading.note):
        play = call.commit.play or call.label or call.session
        edges = from_last_predecessor(call.edges)
        entries.append(_Entry(call.commit, call.prompt, call.session, play, call.start_ns, edges))
    return entries


def _merged_by_name(plays: list[DraftPlay]) -> list[DraftPlay]:
    """A side call that comes before its session's first turn has no edge, yet belongs to that play."""
    merged: dict[str, list[Draft]] = {}
    for name, drafts in plays:
        merged.setdefault(name, []).extend(drafts)
    return list(merged.items())


def _reply_tokens(entry: _Entry, placed: dict[str, _Entry]) -> int:
    for edge in entry.edges:
        if edge.relation == "sequence" and (earlier := placed.get(edge.parent)) and earlier.session == entry.session:
            tokens = repeated_reply_tokens(entry.prompt, earlier.prompt, earlier.commit.details, earlier.output_tokens)
            return max(0, min(tokens, entry.input_tokens - earlier.input_tokens))
    return 0


def _frozen_input(commit: Commit, recording: Recording) -> FrozenInput:
    parent, details, call = commit.parent, commit.details, commit.call
    reclaimed, unknown = parent in recording.reclaimed, parent is not None and parent not in recording.agents
    cause = details.lacks and f"its input goes on from {details.lacks}"
    if call is None:
        fate = "was reclaimed" if reclaimed else "is unknown to the log" if unknown else "was not reclaimed"
        cause = f"its snapshot {commit.defect}, and " + (
            f"its parent {parent!r} {fate}" if parent else "it has no parent"
        )
    unreplayable = cause and f"{commit.file.place(commit.line)}: branch {commit.branch!r} is unreplayable: {cause}."
    estimated = not details.prompt_tokens or details.completion_tokens is None
    endpoint = call.endpoint if call else "chat"
    return FrozenInput(commit.branch, endpoint, reclaimed or unknown, commit.verified, estimated, unreplayable)
