"""Dynamo request traces: events from one or more files, lowered by their recorded times."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import attrs
from msgspec import Raw
from msgspec.structs import replace

from dagreplay.support.field_types import Milliseconds, Name, PromptTokens, Tokens
from dagreplay.traces.assembly import Draft, assemble, connected_plays
from dagreplay.traces.conversations import (
    Handover,
    TimedCall,
    by_session,
    find_handovers,
    from_last_predecessor,
    join_back,
)
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.mooncake import UNKNOWN_MODEL
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.invalid import Invalid
from dagreplay.traces.reading import Pause, Reading, RowError
from dagreplay.traces.schema import RowDecoder, Schema, given_fields
from graphcore.graph import Graph, Request
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import ms_to_ns

_PAUSES: dict[str | None, Pause] = {"tool_result": "tool", "user_message": "think"}


class AgentContext(Schema):
    unused: ClassVar[frozenset[str]] = frozenset({"session_final", "kv_hints", "compaction", "agent_headers"})

    session_id: Name
    parent_session_id: Name | None = None
    input_trigger: str | None = None


class Replay(Schema):
    trace_block_size: PromptTokens
    input_length: PromptTokens
    input_sequence_hashes: Raw


class RequestFields(Schema):
    unused: ClassVar[frozenset[str]] = frozenset(
        {"x_request_id", "input_tokens", "cached_tokens", "kv_hit_rate", "queue_depth", "worker"}
        | {"ttft_ms", "avg_itl_ms", "prefill_time_ms", "prefill_wait_time_ms"}
        | {"kv_transfer_estimated_latency_ms", "finish_reason_metadata"}
    )

    request_id: Name | None = None
    output_tokens: Tokens | None = None
    replay: Replay | None = None
    request_received_ms: Milliseconds | None = None
    total_time_ms: Milliseconds | None = None
    model: Name = UNKNOWN_MODEL


class ClaudeTool(Schema):
    source_request_id: Name
    execution_mode: Literal["blocking", "background"]
    consumer_request_id: Name | None = None
    child_session_id: Name | None = None


class Tool(Schema):
    unused: ClassVar[frozenset[str]] = frozenset(
        {"tool_call_id", "tool_class", "status", "output_bytes", "output_tokens", "error_type", "tool_name_hash"}
        | {"started_at_unix_ms", "ended_at_unix_ms", "duration_ms"}
    )

    claude: ClaudeTool | None = None


class Event(Schema):
    unused: ClassVar[frozenset[str]] = frozenset({"event_source", "payload"})

    schema: Literal["dynamo.request.trace.v1"]
    event_type: Literal["request_end", "tool_end", "tool_error", "tool_start", "request_payload"]
    event_time_unix_ms: Milliseconds
    agent_context: AgentContext | None = None
    request: RequestFields | None = None
    tool: Tool | None = None


class Wrapper(Schema):
    unused: ClassVar[frozenset[str]] = frozenset({"timestamp"})

    event: Event


@attrs.frozen
class _Call:
    timed: TimedCall
    draft: Draft
    has_context: bool


@attrs.frozen
class _Spawner:
    tool: ClaudeTool
    session: str | None
    place: str


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    builder = TreeBuilder()
    hash_ids = HashIdReader(builder, reading.next_scope())
    decode_event, decode_wrapper = RowDecoder(Event, reading.note), RowDecoder(Wrapper, reading.note)
    block_sizes: list[int] = []

    def parse(text: str) -> tuple[Event, Position | None]:
        event = decode_wrapper(text).event if _is_wrapped(text) else decode_event(text)
        if event.event_type != "request_end":
            return event, None
        fields = event.request or RequestFields()
        if fields.request_id is None or fields.output_tokens is None or fields.replay is None:
            raise RowError("a request_end needs request_id, output_tokens and replay. Capture with replay hashes on.")
        size = fields.replay.trace_block_size
        block_sizes[:] = block_sizes or [size]
        if size != block_sizes[0]:
            raise RowError(f"trace_block_size is {size} here and {block_sizes[0]} before. Replay the captures apart.")
        return event, hash_ids.read_prompt(fields.replay.input_sequence_hashes, fields.replay.input_length, size)

    calls: list[_Call] = []
    spawners: list[_Spawner] = []
    for file, line, (event, prompt) in reading.each_row(files, parse, "session_id", "parent_session_id"):
        if prompt:
            calls.append(_call(event, prompt, file, line))
            if event.agent_context and (pause := _PAUSES.get(event.agent_context.input_trigger)):
                reading.pauses[calls[-1].timed.id] = pause
        elif event.event_type in ("tool_end", "tool_error") and event.tool and event.tool.claude:
            session = event.agent_context.session_id if event.agent_context else None
            spawners.append(_Spawner(event.tool.claude, session, file.place(line)))
    calls.sort(key=lambda call: (call.timed.start_ns, call.timed.end_ns, call.timed.id))
    _link(calls, spawners, reading)
    reading.invalid.refuse()
    for call in calls:
        floor_ns = 0 if call.timed.edges else call.timed.start_ns - calls[0].timed.start_ns
        call.draft.request = replace(
            call.draft.request,
            session_id=call.timed.session,
            not_before_ns=floor_ns,
            edges=from_last_predecessor(call.timed.edges),
        )
    plays = connected_plays((call.draft for call in calls), lambda first: first.session_id)
    return assemble(
        files,
        plays,
        builder,
        max(block_sizes, default=1),
        invalid=reading.invalid,
        names_of=lambda play: [draft.request.session_id for draft in play[1]],
    )


def _is_wrapped(text: str) -> bool:
    return '"event"' in text and "event" in (keys := given_fields(text)) and "event_type" not in keys


def _call(event: Event, prompt: Position, file: TraceFile, line: int) -> _Call:
    fields, context = event.request, event.agent_context
    assert fields and fields.request_id and fields.replay and fields.output_tokens is not None
    duration_ms = int((fields.total_time_ms or 0) + 0.5)
    received_ms = fields.request_received_ms
    start_ms = event.event_time_unix_ms - duration_ms if received_ms is None else received_ms
    end_ms = event.event_time_unix_ms if None in (received_ms, fields.total_time_ms) else start_ms + duration_ms
    session = context.session_id if context else fields.request_id
    parent = context.parent_session_id if context else None
    timed = TimedCall(fields.request_id, session, parent, ms_to_ns(start_ms), ms_to_ns(max(start_ms, end_ms)))
    recorded_ns = None if received_ms is None and fields.total_time_ms is None else timed.end_ns - timed.start_ns
    lengths = fields.replay.input_length, fields.output_tokens
    request = Request(timed.id, session, fields.model, *lengths, 0, (), recorded_ns)
    return _Call(timed, Draft(request, prompt, file, line), context is not None)


def _link(calls: list[_Call], spawners: list[_Spawner], reading: Reading) -> None:
    parents: dict[str, str] = {}
    declared = {call.timed.session for call in calls if call.has_context}
    for call in calls:
        timed = call.timed
        while not call.has_context and timed.session in declared:  # A session has this lone request's name.
            timed.session = f"request:{timed.session}"
        if timed.parent_session and parents.setdefault(timed.session, timed.parent_session) != timed.parent_session:
            place = call.draft.file.place(call.draft.line)
            fault = f"{place}: session {timed.session!r} has two different parents. Correct one of them."
            reading.invalid.add_row(fault, [timed.session])
    sessions = by_session([call.timed for call in calls], reading.note, inferred=False)
    handovers = find_handovers(sessions, reading.note) | _declared_handovers(spawners, sessions, reading.invalid)
    for child, handover in handovers.items():
        sessions[child][0].fork_from(handover.source)
        join_back(sessions[child], handover, inferred=False)


def _declared_handovers(
    spawners: list[_Spawner], sessions: Mapping[str, list[TimedCall]], invalid: Invalid
) -> dict[str, Handover]:
    by_id = {(call.session, call.id): call for turns in sessions.values() for call in turns} if spawners else {}
    handovers: dict[str, Handover] = {}
    for spawner in spawners:
        tool, session = spawner.tool, spawner.session or ""
        if tool.child_session_id is None or tool.child_session_id not in sessions:
            continue
        named = (tool.source_request_id, tool.consumer_request_id)
        if tool.child_session_id in handovers:
            cause = f"a second tool names child {tool.child_session_id!r}. Remove one."
        elif absent := [request_id for request_id in named if request_id and (session, request_id) not in by_id]:
            cause = (
                f"the tool names {absent[0]!r}, which is no request of its session {session!r}. "
                "Pass all of the capture's files."
            )
        else:
            consumer = by_id[session, tool.consumer_request_id] if tool.consumer_request_id else None
            handovers[tool.child_session_id] = Handover(by_id[session, tool.source_request_id], consumer)
            continue
        invalid.add_row(f"{spawner.place}: {cause}", [session, tool.child_session_id])
    return handovers
