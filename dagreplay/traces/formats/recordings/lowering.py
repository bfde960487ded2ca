"""Turns a recording into a graph. A commit's own snapshot is its only input: here, or nowhere."""

from collections.abc import Sequence
from functools import cache

from dagreplay.journal.snapshot import NO_LINK, CallSettings
from dagreplay.traces.assembly import Draft, assemble, connected_plays
from dagreplay.traces.conversations import from_last_predecessor
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.mooncake import UNKNOWN_MODEL
from dagreplay.traces.formats.recordings.commits import Commit, Recording
from dagreplay.traces.formats.recordings.declared import declared_edges, unjoined_children
from dagreplay.traces.formats.recordings.inference import link_calls, successful_attempts
from dagreplay.traces.formats.recordings.lengths import BLOCK_TOKENS, PromptPlacer, estimate_tokens
from dagreplay.traces.reading import Reading
from graphcore.graph import Edge, FrozenInput, Graph, Request
from graphcore.limits import MAX_TOKENS
from graphcore.wording import counted

_NO_SETTINGS = CallSettings("chat", None, None)


def lower(files: Sequence[TraceFile], recording: Recording, reading: Reading) -> Graph:
    wanted = [commit for commit in recording.commits if commit.branch not in recording.abandoned]
    declared = [commit for commit in wanted if not commit.details.proxied]
    proxied = successful_attempts([commit for commit in wanted if commit.details.proxied], reading.note)
    link_calls(proxied, recording.history, reading.note)
    entries: list[tuple[Commit, str, int | None, Sequence[Edge]]] = [
        *(
            (commit, commit.agent or "", commit.details.started_ns, edges)
            for commit, edges in zip(declared, declared_edges(declared, recording), strict=True)
        ),
        *((commit, timed.session, timed.start_ns, from_last_predecessor(timed.edges)) for commit, timed in proxied),
    ]
    first_start_ns = min((start_ns for _, _, start_ns, _ in entries if start_ns is not None), default=0)
    placer, settings_of = PromptPlacer(recording.history, f"{reading.next_scope()}recorded:"), cache(CallSettings.of)
    drafts = []
    for commit, session, start_ns, edges in entries:
        call, details = commit.call, commit.details
        settings = settings_of(call.envelope) if call else _NO_SETTINGS
        input_tokens, prompt = placer.place(call.last_link if call else NO_LINK, details.prompt_tokens)
        request = Request(
            commit.branch,
            session,
            settings.model or UNKNOWN_MODEL,
            input_tokens,
            _output_tokens(commit, settings),
            0 if edges or start_ns is None else start_ns - first_start_ns,
            tuple(edges),
            None if details.started_ns is None or details.ended_ns is None else details.ended_ns - details.started_ns,
            _frozen_input(commit, settings, recording),
        )
        drafts.append(Draft(request, prompt, commit.file, commit.line))
    if unjoined := unjoined_children([(commit, edges) for commit, _, _, edges in entries[: len(declared)]]):
        reading.doubt(
            f"A child ended during its parent's pause in {counted(len(unjoined), 'place')}, first before "
            f"{unjoined[0]!r}, but no commit names it in `after`. That pause is replayed whole, as a tool's delay."
        )
    if unverified := [commit.branch for commit, *_ in entries if commit.call and not commit.verified]:
        reading.note(
            f"Unverified, for lack of a digest: {counted(len(unverified), 'snapshot')}, first {unverified[0]!r}."
        )
    calls = {commit.branch: commit.call for commit, *_ in entries if commit.call}
    plays = connected_plays(drafts, lambda first: first.session_id)
    return assemble(files, plays, placer.builder, BLOCK_TOKENS, calls)


def _output_tokens(commit: Commit, settings: CallSettings) -> int:
    details, limit = commit.details, min(settings.output_limit or MAX_TOKENS, MAX_TOKENS)
    if details.completion_tokens is not None:
        return details.completion_tokens
    if details.output is not None:
        return min(limit, estimate_tokens(len(details.output.encode())))
    return limit if settings.output_limit else 1


def _frozen_input(commit: Commit, settings: CallSettings, recording: Recording) -> FrozenInput:
    parent, details = commit.parent, commit.details
    reclaimed, unknown = parent in recording.reclaimed, parent is not None and parent not in recording.agents
    unreplayable = None
    if commit.call is None:
        fate = "was reclaimed" if reclaimed else "is unknown to the log" if unknown else "was not reclaimed"
        lineage = f"its parent {parent!r} {fate}" if parent else "it has no parent"
        place = commit.file.place(commit.line)
        unreplayable = (
            f"{place}: branch {commit.branch!r} is unreplayable: its snapshot {commit.defect}, and {lineage}."
        )
    estimated = not details.prompt_tokens or details.completion_tokens is None
    return FrozenInput(commit.branch, settings.endpoint, reclaimed or unknown, commit.verified, estimated, unreplayable)
