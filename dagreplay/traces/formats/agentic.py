"""Agentic Mooncake v2: a header, then one request to a line with its edges spelled out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from sys import intern
from typing import Annotated, ClassVar, Final, Literal

from msgspec import Meta, Raw

from dagreplay.support.field_types import Milliseconds, Name, PromptTokens, Tokens
from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.files import TraceFile
from dagreplay.traces.hash_ids import HashIdReader
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import RowDecoder, Schema
from graphcore.errors import InputError
from graphcore.graph import Edge, Graph, Relation, Request, Trigger
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import ms_to_ns

SCHEMA_NAME: Final = "dynamo.agentic_mooncake"
_HAS_REQUEST_ID = re.compile(r'"request_id"\s*:\s*[^n\s]')
LENGTH_ALIASES = {"input_tokens": "input_length", "output_tokens": "output_length"}


class HeaderSource(Schema):
    format: Name
    digest: Name


class Header(Schema):
    schema: Literal["dynamo.agentic_mooncake"]
    version: Annotated[int, Meta(ge=2, le=2)]
    block_size: PromptTokens
    hash_id_scope: Literal["local"]
    source: HeaderSource


class EdgeRow(Schema):
    request_id: Name
    trigger: Trigger
    delay_ms: Milliseconds
    relation: Relation


class CarriedFields(Schema, kw_only=True, omit_defaults=True):
    """Fields that are never sent, and that `convert` keeps."""

    output_token_ids: list[int] | None = None
    priority: int | None = None
    strict_priority: Annotated[int, Meta(ge=0)] | None = None
    policy_class: str | None = None

    def carried(self, output_length: int, reading: Reading) -> dict[str, object] | None:
        if (self.output_token_ids, self.priority, self.strict_priority, self.policy_class) == (None, None, None, None):
            return None
        if self.output_token_ids is not None and len(self.output_token_ids) != output_length:
            count = len(self.output_token_ids)
            raise RowError(f"there are {count} output_token_ids for {output_length} tokens. Correct one of them.")
        fields = {name: value for name in CarriedFields.__struct_fields__ if (value := getattr(self, name)) is not None}
        for name in fields:
            effect = "counts only in a simulated priority queue" if "priority" in name else "has no effect on a replay"
            reading.note(f"{name!r} {effect}; convert keeps it.")
        return fields


class AgenticRow(CarriedFields):
    aliases: ClassVar[Mapping[str, str]] = LENGTH_ALIASES
    lookalikes: ClassVar[Mapping[str, str]] = dict.fromkeys(("deps", "depends_on", "wait_for"), "dependencies")

    request_id: Name
    play_id: Name
    session_id: Name
    model: Name
    input_length: PromptTokens
    output_length: Tokens
    hash_ids: Raw
    not_before_ms: Milliseconds
    dependencies: list[EdgeRow] | None = None
    source_play_ordinal: Annotated[int, Meta(ge=0)] | None = None
    recorded_api_time_ms: Milliseconds | None = None
    reply_tokens: Tokens = 0


def is_header(text: str) -> bool:
    return SCHEMA_NAME in text and '"schema"' in text and not _HAS_REQUEST_ID.search(text)


def _read_header(file: TraceFile, reading: Reading) -> Header:
    """It comes first, unless the file was sorted or shuffled."""
    decode = RowDecoder(Header, reading.note)
    for _, _, header in reading.each([file], lambda text: decode(text) if is_header(text) else None):
        if header:
            return header
    raise InputError(
        f"{file.place(next(file.documents())[0])}: these are agentic Mooncake v2 rows, but the header is missing. "
        f'Add this first line, with the right block size: {{"schema":"{SCHEMA_NAME}","version":2,"block_size":64,'
        '"hash_id_scope":"local","source":{"format":"mine","digest":"1"}}'
    )


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    block_tokens = _read_header(files[0], reading).block_size
    builder = TreeBuilder()
    read_prompt = HashIdReader(builder, reading.next_scope()).read_prompt
    decode = RowDecoder(AgenticRow, reading.note)
    ordinals: dict[str, int | None] = {}
    headers = 0

    def parse(text: str) -> tuple[str, Request, Position] | None:
        if SCHEMA_NAME in text and is_header(text):
            return None
        row = decode(text)
        if ordinals.setdefault(row.play_id, row.source_play_ordinal) != row.source_play_ordinal:
            raise RowError(f"source_play_ordinal changes within play {row.play_id!r}. Give all its rows the same one.")
        request = Request(
            row.request_id,
            intern(row.session_id),
            intern(row.model),
            row.input_length,
            row.output_length,
            ms_to_ns(row.not_before_ms),
            tuple([Edge(d.request_id, d.trigger, ms_to_ns(d.delay_ms), d.relation) for d in row.dependencies or ()]),
            None if row.recorded_api_time_ms is None else ms_to_ns(row.recorded_api_time_ms),
            None,
            row.carried(row.output_length, reading),
            row.reply_tokens,
        )
        return row.play_id, request, read_prompt(row.hash_ids, row.input_length, block_tokens)

    plays: dict[str, list[Draft]] = {}
    for file, line, parsed in reading.each_row(files, parse, "play_id"):
        if parsed:
            plays.setdefault(parsed[0], []).append(Draft(parsed[1], parsed[2], file, line))
        elif (headers := headers + 1) > 1:  # Leaving out this row would merge the two files' ids.
            raise InputError(
                f"{file.place(line)}: a second header. Hash ids are private to each file: pass the files separately."
            )
    for play_id, drafts in plays.items():
        for fault in _reply_faults(drafts):
            reading.invalid.add_row(fault, [play_id])
    reading.invalid.refuse()
    ordered = _in_play_order(plays, ordinals, whole=not reading.invalid.faults)
    return assemble(files, ordered, builder, block_tokens, invalid=reading.invalid)


def _reply_faults(play: list[Draft]) -> Iterator[str]:
    continuing = [draft for draft in play if draft.request.reply_tokens]
    by_id = {draft.request.id: draft.request for draft in play} if continuing else {}
    for draft in continuing:
        request = draft.request
        if any(edge.parent not in by_id for edge in request.edges):  # Validation names that fault.
            continue
        followed = [by_id[edge.parent] for edge in request.edges if edge.relation == "sequence"]
        previous = next((turn for turn in followed if turn.session_id == request.session_id), None)
        if previous is None:
            cause = "the request has no sequence dependency in its own session, so no reply comes before it"
        elif request.reply_tokens > previous.output_length:
            cause = f"the reply of {previous.id!r} has only {previous.output_length}"
        elif request.reply_tokens > (growth := request.input_length - previous.input_length):
            cause = f"the prompt grows by only {max(0, growth)} after {previous.id!r}"
        else:
            continue
        yield f"{draft.file.place(draft.line)}: reply_tokens is {request.reply_tokens}, but {cause}. Correct that."


def _in_play_order(plays: dict[str, list[Draft]], ordinals: dict[str, int | None], *, whole: bool) -> list[DraftPlay]:
    if all(ordinal is None for ordinal in ordinals.values()):
        return [(play_id, plays[play_id]) for play_id in sorted(plays)]
    ordered = sorted(plays, key=lambda play_id: (ordinals[play_id] is None, ordinals[play_id]))
    for expected, play_id in enumerate(ordered):
        if whole and ordinals[play_id] != expected:
            first = plays[play_id][0]
            raise InputError(
                f"{first.file.place(first.line)}: play {play_id!r} has source_play_ordinal {ordinals[play_id]} where "
                f"{expected} is due. Number the plays from 0 to {len(plays) - 1}, or none of them."
            )
    return [(play_id, plays[play_id]) for play_id in ordered]
