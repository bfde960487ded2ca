"""Reads Weka plays and hands them to the lowering."""

from collections.abc import Sequence
from sys import intern
from typing import Literal

import attrs
from msgspec import Raw, field

from dagreplay.support.field_types import Milliseconds, Name, PromptTokens, Seconds, Tokens
from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.weka.call import EPSILON_S, Call
from dagreplay.traces.formats.weka.edges import Subagent, link_play
from dagreplay.traces.formats.weka.streams import TooTangledError
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import ABSENT, RowDecoder, Schema, is_given
from graphcore.errors import InputError
from graphcore.graph import Graph, Request
from graphcore.tree_builder import TreeBuilder
from graphcore.units import NS_PER_S

# Fields typed Raw, but for hash_ids, are unused. Naming them keeps real files on the one-pass path.


class RequestRow(Schema, tag="n"):
    t: Seconds
    model: Name
    input_length: PromptTokens = field(name="in")
    output_length: Tokens = field(name="out")
    hash_ids: Raw = ABSENT
    api_time: Seconds | None = None
    think_time: Raw = ABSENT
    ttft: Raw = ABSENT
    input_types: Raw = ABSENT
    output_types: Raw = ABSENT
    stop: Raw = ABSENT


class StreamedRow(RequestRow, tag="s"):
    pass


class SubagentRow(Schema, tag="subagent"):
    t: Seconds
    agent_id: Name
    subagent_type: str
    status: Literal["completed", "async_launched"]
    requests: list[RequestRow | StreamedRow]
    duration_ms: Milliseconds | None = None
    total_tokens: Raw = ABSENT
    tool_use_count: Raw = ABSENT
    models: Raw = ABSENT
    tool_tokens: Raw = ABSENT
    system_tokens: Raw = ABSENT


class PlayRow(Schema):
    id: Name
    block_size: PromptTokens
    hash_id_scope: Literal["local"]
    requests: list[RequestRow | StreamedRow | SubagentRow]
    models: Raw = ABSENT
    tool_tokens: Raw = ABSENT
    system_tokens: Raw = ABSENT
    totals: Raw = ABSENT


@attrs.frozen
class _Play:
    id: str
    block_tokens: int
    top_level: list[Call]
    subagents: list[Subagent]

    def early_inner_call(self) -> Call | None:
        return next((c for s in self.subagents for c in s.calls if c.start_s < s.start_s - EPSILON_S), None)


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    tree = TreeBuilder()
    decode = RowDecoder(PlayRow, reading.note)
    plays = list(reading.each(files, lambda text: _parse_play(decode(text), tree)))
    # One play's times can fit both readings, so the whole input decides.
    early = next(((file, line, c) for file, line, play in plays if (c := play.early_inner_call())), None)
    if early and reading.options.nested_times == "absolute":
        raise InputError(
            f"{early[0].place(early[1])}: {early[2].name} starts before its subagent, so nested times "
            "cannot be absolute. Drop --nested-times."
        )
    relative = bool(early) or reading.options.nested_times == "relative"
    block_tokens = plays[0][2].block_tokens
    lowered: list[DraftPlay] = []
    first_place: dict[str, str] = {}
    for file, line, play in plays:
        place = file.place(line)
        if play.block_tokens != block_tokens:
            raise InputError(
                f"{place}: block_size is {play.block_tokens}, not {block_tokens} as before. Convert each kind."
            )
        if play.id in first_place:
            raise InputError(f"{place}: play id {play.id!r} is also at {first_place[play.id]}. Rename or remove one.")
        first_place[play.id] = place
        try:
            lowered.append((play.id, _lower(play, relative, tree, file, line)))
        except TooTangledError as error:
            raise InputError(
                f"{place}: play {play.id!r} is too tangled: {error}. Split it into several plays."
            ) from None
    return assemble(files, lowered, tree, block_tokens)


def _parse_play(row: PlayRow, tree: TreeBuilder) -> _Play:
    hash_ids = HashIdReader(tree, f"{row.id}:")

    def call(request: RequestRow, outer: int, inner: int | None = None) -> Call:
        name = f"outer:{outer}" if inner is None else f"outer:{outer}:inner:{inner}"
        try:
            ids = hash_ids.read(request.hash_ids) if is_given(request.hash_ids) else hash_ids.root
        except RowError as error:
            raise RowError(f"{name}: {error}") from None
        lengths = request.input_length, request.output_length
        times = request.t, request.api_time
        return Call(name, f"{row.id}:{name}", outer, inner or 0, intern(request.model), *lengths, *times, ids)

    play = _Play(row.id, row.block_size, [], [])
    for outer, entry in enumerate(row.requests):
        if isinstance(entry, RequestRow):
            play.top_level.append(call(entry, outer))
            continue
        blocking = entry.status == "completed"
        if not entry.requests and not blocking:
            continue
        if not entry.requests or not play.top_level:
            lacks = "no request before it to spawn it" if entry.requests else "no requests, yet it blocks"
            raise RowError(f"subagent {entry.agent_id!r} (requests[{outer}]) has {lacks}. Remove it or add them.")
        duration_s = None if entry.duration_ms is None else entry.duration_ms / 1000
        calls = [call(request, outer, inner) for inner, request in enumerate(entry.requests)]
        stream = f"subagent:{outer}:{entry.agent_id}"
        play.subagents.append(Subagent(stream, outer, play.top_level[-1], blocking, entry.t, duration_s, calls))
    if not play.top_level:
        raise RowError(f"play {row.id!r} has no requests. Remove it.")
    return play


def _lower(play: _Play, relative: bool, tree: TreeBuilder, file: TraceFile, line: int) -> list[Draft]:
    calls = list(play.top_level)
    for subagent in play.subagents:
        for call in subagent.calls:
            call.start_s = call.start_s + subagent.start_s if relative else max(call.start_s, subagent.start_s)
        calls += subagent.calls
    link_play(play.top_level, play.subagents, tree)
    earliest_s = min(call.start_s for call in calls)
    drafts = []
    for call in sorted(calls, key=lambda call: (call.outer_index, call.inner_index)):
        request = Request(
            call.id,
            intern(f"{play.id}:{call.stream}"),
            call.model,
            call.input_length,
            call.output_length,
            round((call.start_s - earliest_s) * NS_PER_S),
            tuple(call.edges),
            None if call.duration_s is None else round(call.duration_s * NS_PER_S),
        )
        shared = tree.truncate(call.ids, call.input_length // play.block_tokens)
        prompt = tree.extend_private(shared, -(-call.input_length // play.block_tokens) - shared[1])
        drafts.append(Draft(request, prompt, file, line))
    return drafts
