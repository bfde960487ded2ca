"""The two headerless Mooncake formats: plain, and agentic v1, whose rows name what they wait for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from msgspec import Raw

from dagreplay.support.field_types import Milliseconds, Name, PromptTokens, Tokens
from dagreplay.traces.assembly import Draft, DraftPlay, assemble, connected_plays
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.agentic import LENGTH_ALIASES, CarriedFields
from dagreplay.traces.formats.mooncake_guesses import accumulate_turns, doubt_timestamps, holds_only_new_tokens
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.reading import DEFAULT_BLOCK_TOKENS, Reading, RowError
from dagreplay.traces.schema import ABSENT, RowDecoder, is_given
from graphcore.graph import Edge, Graph, Relation, Request
from graphcore.limits import MAX_TIME_NS, MAX_TOKENS
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import ms_to_ns, s_to_ns

UNKNOWN_MODEL = "unknown"
_BLOCK_SIZE_REMEDY = "This format does not store its block size: give the right one with --block-size."


class MooncakeRow(CarriedFields):
    aliases: ClassVar[Mapping[str, str]] = {**LENGTH_ALIASES, "created_time": "timestamp", "delay_ms": "delay"}
    unused: ClassVar[frozenset[str]] = frozenset(
        {"branches", "prefix_reset", "request_kind", "tool_events", "group_id", "is_restart"}
    )
    lookalikes: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("dependencies", "depends_on", "deps"), "wait_for"),
        "not_before_ms": "timestamp",
    }

    output_length: Tokens
    input_length: PromptTokens | None = None
    hash_ids: Raw = ABSENT
    request_id: Name | None = None
    session_id: Name | None = None
    model: Name = UNKNOWN_MODEL
    timestamp: Milliseconds = 0
    delay: Milliseconds = 0
    tool_wait_ms: Milliseconds = 0
    wait_for: list[Name] | None = None


class _Rows:
    """Turns rows into requests. Both formats agree on all but the edges."""

    def __init__(self, reading: Reading) -> None:
        self.scope = reading.next_scope()
        self.builder = TreeBuilder()
        self.block_tokens = reading.options.block_size or DEFAULT_BLOCK_TOKENS
        self.decode = RowDecoder(MooncakeRow, reading.note)
        self._hash_ids = HashIdReader(self.builder, self.scope)
        self._reading = reading
        self._to_ns = s_to_ns if reading.options.timestamp_unit == "s" else ms_to_ns

    def request(
        self, row: MooncakeRow, request_id: str, session_id: str, floor: float, edges: Iterator[Edge]
    ) -> tuple[Request, Position]:
        tokens, prompt = self._prompt(row)
        carried = row.carried(row.output_length, self._reading)
        lengths = tokens, row.output_length
        if self._to_ns(floor) > MAX_TIME_NS:
            raise RowError("the timestamp is too large to be in seconds. Drop --timestamp-unit.")
        return Request(
            request_id, session_id, row.model, *lengths, self._to_ns(floor), (*edges,), carried=carried
        ), prompt

    def _prompt(self, row: MooncakeRow) -> tuple[int, Position]:
        has_ids = is_given(row.hash_ids)
        if row.input_length and has_ids:
            prompt = self._hash_ids.read_prompt(row.hash_ids, row.input_length, self.block_tokens, _BLOCK_SIZE_REMEDY)
            return row.input_length, prompt
        if row.input_length:
            self._reading.note("a row without hash_ids shares no prefix with any other.")
            blocks = -(-row.input_length // self.block_tokens)
            return row.input_length, self.builder.extend_private(self._hash_ids.root, blocks)
        prompt = self._hash_ids.read(row.hash_ids) if has_ids else self._hash_ids.root
        if not 0 < prompt[1] * self.block_tokens <= MAX_TOKENS:
            raise RowError("the row has no 'input_length'. Add it.")
        self._reading.note(f"a row without input_length is taken as {self.block_tokens} tokens for each hash id.")
        return prompt[1] * self.block_tokens, prompt


def read_plain(files: Sequence[TraceFile], reading: Reading) -> Graph:
    rows = _Rows(reading)
    last_turn: dict[str, str] = {}
    lone: set[str] = set()
    count = 0

    def parse(text: str) -> tuple[Request, Position]:
        nonlocal count
        row = rows.decode(text)
        if row.wait_for or row.tool_wait_ms:
            raise RowError("wait_for and tool_wait_ms need a request_id on every row. Add them.")
        request_id = row.request_id or f"{rows.scope}row:{count}"
        count += 1
        session_id = rows.scope + row.session_id if row.session_id else request_id
        previous = last_turn.get(session_id) if row.session_id else None
        if row.session_id:
            last_turn[session_id] = request_id
        else:
            lone.add(request_id)
        if previous is None and row.delay:
            raise RowError("a first turn has a delay, but nothing to count it from. Use timestamp instead.")
        edges = (Edge(parent, "completion", ms_to_ns(row.delay), "sequence") for parent in [previous] if parent)
        return rows.request(row, request_id, session_id, row.timestamp, edges)

    parsed = reading.each_row(files, parse, "session_id")
    drafts = [Draft(request, prompt, file, line) for file, line, (request, prompt) in parsed]
    plays: dict[str, list[Draft]] = {}
    for draft in drafts:
        play_id = draft.request.session_id
        while draft.request.id in lone and (play_id in last_turn or play_id in plays):  # A session has its name.
            play_id = f"request:{play_id}"
        plays.setdefault(play_id, []).append(draft)
    doubt_timestamps(files[0], drafts, reading)
    if holds_only_new_tokens(files[0], list(plays.values()), rows.builder, rows.block_tokens, reading):
        for turns in plays.values():
            accumulate_turns(turns, rows.builder, rows.block_tokens)
    return assemble(
        files,
        list(plays.items()),
        rows.builder,
        rows.block_tokens,
        invalid=reading.invalid,
        names_of=lambda play: [play[0].removeprefix(rows.scope)],
    )


def read_agentic_v1(files: Sequence[TraceFile], reading: Reading) -> Graph:
    rows = _Rows(reading)

    def parse(text: str) -> tuple[Request, Position]:
        row = rows.decode(text)
        if row.request_id is None:
            raise RowError("the row has no 'request_id', which a file with wait_for needs. Add it.")
        parents = row.wait_for or []
        if not parents and (row.delay or row.tool_wait_ms):
            reading.note("a row that waits for nothing starts at its timestamp, and its delay is ignored.")
        relation: Relation = "join" if len(parents) > 1 else "sequence"
        delay_ns = ms_to_ns(row.delay) + ms_to_ns(row.tool_wait_ms)
        edges = (Edge(parent, "completion", delay_ns, relation) for parent in parents)
        return rows.request(
            row, row.request_id, row.session_id or row.request_id, 0 if parents else row.timestamp, edges
        )

    parsed = reading.each_row(files, parse, "request_id", "wait_for")
    drafts = [Draft(request, prompt, file, line) for file, line, (request, prompt) in parsed]
    doubt_timestamps(files[0], drafts, reading)
    # Roots first, by arrival, so that the order of the file's rows does not matter.
    drafts.sort(key=lambda draft: (bool(draft.request.edges), draft.request.not_before_ns, draft.request.id))
    return assemble(
        files,
        connected_plays(drafts, lambda lead: lead.id),
        rows.builder,
        rows.block_tokens,
        invalid=reading.invalid,
        names_of=_request_ids,
    )


def _request_ids(play: DraftPlay) -> list[str]:
    """Its own, and those that it waits for."""
    return [name for draft in play[1] for name in (draft.request.id, *(edge.parent for edge in draft.request.edges))]
