"""Follows a reply: when its tokens came, and whether it proves success. Each protocol supplies the reading."""

import re
from abc import ABC, abstractmethod
from typing import Annotated

from msgspec import Meta, Struct

from live.json_text import without_half_pairs
from live.outputs import render_output
from live.sse import EventParser

NORMAL_FINISHES = frozenset(
    {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "end_id", "complete", "repetition"}
    | {"length", "max_tokens", "model_length", "tool_calls", "tool_call", "tool_use", "function_call"}
    | {"max_output_tokens", "max_messages", "model_context_window_exceeded", "reasoning_deadline_exceeded"}
    | {"pause_turn", "compaction", "steered", "schema_enforcement_failed"}
    | {"content_filter", "refusal", "safety", "recitation"}
)
"""The model ended its reply, or a limit or a filter did. Any other reason, such as `abort`, is a failure."""
ERROR_TEXT_BYTES = 8192
MAX_KEPT_CHARS = 64 * 2**20
DONE = b"[DONE]"

TokenCount = Annotated[int, Meta(ge=0, le=2**40)]


class Usage(Struct, gc=False):
    """A server's counts, with one meaning for every protocol. None is unknown."""

    prompt_tokens: int | None = None
    """Cached tokens included."""
    completion_tokens: int | None = None
    """Reasoning included."""
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None

    def cached_prompt_tokens(self) -> int | None:
        """None if the server gave no count, or one that cannot be true."""
        cached, prompt = self.cached_tokens, self.prompt_tokens
        return None if cached is not None and prompt is not None and cached > prompt else cached


class _KeptCall(Struct):
    id: str
    name: list[str]
    arguments: list[str]


_MOST_TOKENS_PER_CHUNK = 8
_NEARLY_ALL = 0.95
_NO_USAGE = Usage()
_ERROR_CODE = re.compile(rb'"(?:code|status)"\s*:\s*"?(\d{3})\b')
_ERROR_NAME = re.compile(rb'"(?:code|type)"\s*:\s*"(rate_limit|overloaded|server_is_overloaded|slow_down)')


class Reply(ABC):
    def __init__(self, *, keep_output: bool = False) -> None:
        self.last_event_ns: int | None = None
        self.usage = _NO_USAGE
        # Chunks with output, and chunks with none. A special token streams as an empty one.
        self._full_chunks = self._empty_chunks = 0
        self._first_full_ns = self._last_full_ns = self._first_empty_ns = self._last_empty_ns = 0
        self._empty_finish_ns = 0
        self._leading_empty_chunks = self._reasoning_chunks = 0
        self._announced_reasoning = self._summarised_reasoning = False
        self.error_code: int | None = None
        """The HTTP status that an error event names, or stands for."""
        self.fault: tuple[str, str] | None = None
        """What is wrong with the reply: our words, then the server's."""
        self._parser = EventParser()
        self._keep_output = keep_output
        self._kept_chars = 0
        self._text: list[str] = []
        self._calls: dict[object, _KeptCall] = {}

    @property
    @abstractmethod
    def finished(self) -> bool:
        """Whether the model has said that its reply is complete."""

    @abstractmethod
    def take_events(self, events: list[bytes], now_ns: int) -> None:
        """Each is an event of a stream, or a whole unstreamed reply."""

    def feed(self, data: bytes, now_ns: int) -> None:
        self.take_events(self._parser.feed(data), now_ns)

    def end(self, now_ns: int) -> None:
        """The body is over."""
        self.take_events(self._parser.finish(), now_ns)
        if not (self.fault or self.finished):
            self.fault = ("the reply ended without a finish reason" if self.last_event_ns else "no stream events", "")

    @property
    def has_reasoning(self) -> bool:
        return bool(self._announced_reasoning or self._reasoning_chunks or self.usage.reasoning_tokens)

    def token_times(self) -> tuple[int | None, int | None, int]:
        """When the first and the last token came, and in how many chunks."""
        first_ns, last_ns, chunks = self._first_full_ns, self._last_full_ns, self._full_chunks
        tokens = self.usage.completion_tokens
        # Empty chunks beyond the tokens that usage counts were a gateway's heartbeats, which mostly come first.
        room = self._empty_chunks if tokens is None else max(0, tokens - chunks)
        later = min(room, self._empty_chunks - self._leading_empty_chunks)
        leading = self._leading_empty_chunks * (self._empty_chunks <= room)
        if leading:
            first_ns = self._first_empty_ns
        if leading or later:
            last_ns, chunks = max(last_ns, self._last_empty_ns), chunks + leading + later
        if self._empty_finish_ns and chunks + 1 == tokens:  # The finish reason came with the last token.
            first_ns, last_ns, chunks = first_ns or self._empty_finish_ns, self._empty_finish_ns, chunks + 1
        return first_ns or None, last_ns or None, chunks

    def streamed_tokens(self) -> int | None:
        """The tokens that usage counts, less any reasoning that the server kept to itself.

        None if it streamed only a summary of its reasoning, or hid reasoning whose length usage does not give.
        """
        tokens, reasoning = self.usage.completion_tokens, self.usage.reasoning_tokens
        if tokens is None or not (reasoning or self._announced_reasoning):
            return tokens
        chunks = self.token_times()[2]
        if self._summarised_reasoning:  # Some servers stream all of their reasoning under that name.
            return tokens if chunks >= _NEARLY_ALL * tokens else None
        if not reasoning:  # With no count, only a stream that came nearly token by token is known to be whole.
            return tokens if reasoning == 0 or (self._reasoning_chunks and 2 * chunks >= tokens) else None
        if not self._reasoning_chunks:
            return min(tokens, max(tokens - reasoning, chunks))
        answer_chunks = chunks - self._reasoning_chunks
        tokens_per_chunk = max(1, (tokens - reasoning) / answer_chunks) if answer_chunks else _MOST_TOKENS_PER_CHUNK
        return tokens if 2 * self._reasoning_chunks * tokens_per_chunk >= reasoning else None

    def output(self) -> str:
        """What has been kept of the reply. Call ids and reasoning are left out."""
        calls = [("".join(call.name), "".join(call.arguments)) for call in self._calls.values()]
        return render_output("".join(self._text), calls)

    def tool_call_ids(self) -> tuple[str, ...]:
        return tuple(call.id for call in self._calls.values() if call.id)

    def server_state(self) -> dict[str, list[bytes]]:
        """The output items that a later request may name instead of sending them, by the id that it would use."""
        return {}

    def _count_full(self, chunks: int, now_ns: int) -> None:
        self._full_chunks += chunks
        self._first_full_ns, self._last_full_ns = self._first_full_ns or now_ns, now_ns

    def _count_empty(self, now_ns: int, *, leading: bool) -> None:
        self._empty_chunks += 1
        self._leading_empty_chunks += leading
        self._first_empty_ns, self._last_empty_ns = self._first_empty_ns or now_ns, now_ns

    def _finish_for(self, reason: str) -> None:
        if reason.lower() not in NORMAL_FINISHES:
            self._fail("abnormal finish reason", reason.encode())

    def _fail(self, cause: str, evidence: bytes) -> None:
        self.fault = self.fault or (cause, evidence[:ERROR_TEXT_BYTES].decode(errors="replace"))

    def _fail_for_error(self, event: bytes) -> None:
        self._fail("error event", event)
        if code := _ERROR_CODE.search(event):
            self.error_code = int(code[1])
        elif name := _ERROR_NAME.search(event):
            self.error_code = 429 if name[1] == b"rate_limit" else 503

    def _take_undecodable(self, event: bytes) -> None:
        if type(event) is not bytes:
            self._fail_for_error(event)
        elif (readable := without_half_pairs(event)) != event:
            self.take_events([readable], self.last_event_ns or 0)
        elif event.strip() not in (b"", DONE):
            self._fail("malformed event", event)

    def _keep_text(self, text: str) -> None:
        self._text.append(text)
        self._count_kept(len(text) + 8)

    def _keep_call(self, key: object, call_id: str | None, name: str | None, arguments: str | None) -> None:
        """Fragments with one `key` belong to one call."""
        call = self._calls.setdefault(key, _KeptCall("", [], []))
        call.id = call.id or call_id or ""
        call.name.append(name or "")
        call.arguments.append(arguments or "")
        self._count_kept(len(call.name[-1]) + len(call.arguments[-1]) + 16)

    def _count_kept(self, chars: int) -> None:
        self._kept_chars += chars
        if self._kept_chars > MAX_KEPT_CHARS:
            self._fail(f"the output is over {MAX_KEPT_CHARS >> 20} MiB", b"")
