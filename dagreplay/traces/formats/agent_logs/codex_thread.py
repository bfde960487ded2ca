"""Finds the calls of one Codex thread. A call shows as a change in the thread's token counts."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import attrs
from msgspec.structs import astuple

from dagreplay.support.field_types import Tokens
from dagreplay.traces.chains import Session, Turn, unix_ns
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.agent_logs.log_rows import BadLogError, LogRows
from dagreplay.traces.reading import Pause, RowError
from dagreplay.traces.schema import OpenSchema
from graphcore.units import NS_PER_MS

NEEDED_TYPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_COPIED_WITHIN_NS = 100 * NS_PER_MS
"""A fork's copy of its history is written row after row. No model answers as fast as that."""
_FIRST_COPIED_WITHIN_NS = 500 * NS_PER_MS


class Totals(OpenSchema):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0


class Usage(OpenSchema):
    input_tokens: Tokens = 0
    cached_input_tokens: Tokens = 0
    output_tokens: Tokens = 0


class Counts(OpenSchema):
    total_token_usage: Totals
    last_token_usage: Usage


class Payload(OpenSchema):
    type: str = ""
    info: Counts | None = None
    # Each kind of payload has keys of its own, so these may hold anything in the others.
    role: Any = None
    name: Any = None
    call_id: Any = None
    model: Any = None
    id: Any = None
    source: Any = None
    parent_thread_id: Any = None
    forked_from_id: Any = None


class Row(OpenSchema):
    timestamp: datetime
    type: str
    payload: Payload


@attrs.frozen
class Identity:
    id: str
    created_ns: int = 0
    parent: str | None = None
    """The thread whose subagent it is."""
    forked_from: str | None = None

    @property
    def origin(self) -> str | None:
        return self.parent or self.forked_from


def identify(first: Row, unnamed: str) -> Identity:
    meta, created_ns = first.payload if first.type == "session_meta" else Payload(), 0
    parent = meta.parent_thread_id
    with suppress(TypeError, KeyError):
        parent = parent or meta.source["subagent"]["thread_spawn"]["parent_thread_id"]
    with suppress(RowError):
        created_ns = unix_ns(first.timestamp)
    own, parent, forked_from = (str(name) if name else None for name in (meta.id, parent, meta.forked_from_id))
    return Identity(own or unnamed, created_ns, parent, forked_from)


@attrs.define
class _Exchange:
    """What has been logged since the last call's counts."""

    input_ns: int | None = None
    pause: Pause | None = None
    compacted: bool = False
    reply_ns: tuple[int, int] | None = None
    """When the reply was asked for, and when its latest item came."""
    reply_pause: Pause | None = None
    counts_came_first: bool = False
    """Early versions log a reply's items after its counts, and then they say nothing about the next call."""
    items_are_late: bool = False

    def take_input(self, at_ns: int, pause: Pause) -> None:
        self.input_ns, self.counts_came_first = at_ns, False
        self.pause = "think" if self.pause == "think" else pause
        if pause == "think":  # A reply that was cut off never gets its counts.
            self.reply_ns = None

    def take_item(self, at_ns: int) -> None:
        self.items_are_late = self.items_are_late or self.counts_came_first
        if self.reply_ns:
            self.reply_ns = self.reply_ns[0], at_ns
        elif not self.items_are_late:
            self.reply_ns, self.reply_pause, self.pause = (self.input_ns or at_ns, at_ns), self.pause, None

    def close(self, at_ns: int) -> tuple[int, int, Pause | None, bool]:
        """The call's start and end, what it waited for, and whether it follows a compaction."""
        if self.reply_ns:
            call = *self.reply_ns, self.reply_pause, self.compacted
        else:
            call, self.pause = (self.input_ns or at_ns, at_ns, self.pause, self.compacted), None
        self.counts_came_first, self.items_are_late = not self.reply_ns, False
        self.reply_ns, self.compacted = None, False
        return call


class Thread:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.turns: Session = []
        self.spawn_calls: set[str] = set()
        self._turn_by_totals: dict[tuple[int, ...], Turn | None] = {}
        """Its own calls and those that it copied, which are None where their thread is not among the files."""

    def read(self, file: TraceFile, rows: LogRows[Row], family: Mapping[str, "Thread"]) -> None:
        """A second file of the same thread adds what the first one lacks."""
        identity, exchange, model = self.identity, _Exchange(), ""
        source = self if self.turns else family.get(identity.forked_from or identity.parent or "")
        originals = source._turn_by_totals if source else {}
        is_fork = bool(identity.forked_from or self.turns)
        history: Turn | None = None
        totals: tuple[int, ...] = ()
        copying_until_ns: int | None = identity.created_ns + _FIRST_COPIED_WITHIN_NS
        for line, row, _ in rows.of(file):
            payload = row.payload
            if row.type == "event_msg" and payload.type not in ("token_count", "user_message"):
                continue
            try:
                at_ns = unix_ns(row.timestamp)
            except RowError as error:
                raise BadLogError(f"{file.place(line)}: {error}") from None
            if row.type == "turn_context" and isinstance(payload.model, str):
                model = payload.model
            elif row.type == "session_meta":
                is_fork = is_fork or str(payload.id or identity.id) != identity.id
            elif payload.type != "token_count":
                self._take(row, at_ns, exchange)
            elif (counts := payload.info) and astuple(counts.total_token_usage) != totals:
                totals, usage = astuple(counts.total_token_usage), counts.last_token_usage
                if not usage.input_tokens:  # Counts are also restated when the context is full.
                    continue
                start_ns, end_ns, pause, compacted = exchange.close(at_ns)
                if copying_until_ns is not None:
                    at_once = at_ns <= copying_until_ns
                    # Without the thread that it was copied from, only the time tells a copy.
                    if ((is_fork or at_once) and totals in originals) if originals else (is_fork and at_once):
                        history = self._turn_by_totals[totals] = originals.get(totals)
                        copying_until_ns = max(copying_until_ns, at_ns + _COPIED_WITHIN_NS)
                        continue
                    copying_until_ns = None
                start_ns = max(start_ns, self.turns[-1].end_ns if self.turns else 0)
                lengths = usage.input_tokens, usage.output_tokens, usage.cached_input_tokens
                turn = Turn(file, line, model, start_ns, max(start_ns, end_ns), *lengths, pause, compacted, history)
                self.turns.append(turn)
                self._turn_by_totals[totals], history = turn, None

    def _take(self, row: Row, at_ns: int, exchange: _Exchange) -> None:
        payload = row.payload
        kind = payload.type
        if row.type == "compacted":
            exchange.take_input(at_ns, "tool")
            exchange.compacted, exchange.reply_ns, exchange.items_are_late = True, None, False
        elif kind == "user_message" or (kind == "message" and payload.role == "user"):
            exchange.take_input(at_ns, "think")
        elif row.type != "response_item":
            pass
        elif kind.endswith("_output"):
            exchange.take_input(at_ns, "tool")
        elif kind == "reasoning" or kind.endswith("_call") or (kind == "message" and payload.role == "assistant"):
            exchange.take_item(at_ns)
            if payload.name == "spawn_agent":
                self.spawn_calls.add(str(payload.call_id))
