"""Follows an OpenAI-style reply, and decides whether it proves success."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from live.sse import ErrorEvent, EventParser

NORMAL_FINISHES = frozenset(
    {"stop", "eos", "eos_token", "stop_sequence", "end_turn", "end_id", "complete", "repetition"}
    | {"length", "max_tokens", "model_length", "tool_calls", "tool_call", "tool_use", "function_call"}
    | {"content_filter", "refusal", "safety", "recitation"}
)
"""The model ended its reply, or a limit or a filter did. Any other reason, such as `abort`, is a failure."""
ERROR_TEXT_BYTES = 8192
MAX_KEPT_CHARS = 64 * 2**20

TokenCount = Annotated[int, Meta(ge=0, le=2**40)]


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    function: _Function | None = None


class _Part(Struct, gc=False):
    text: str | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    reasoning: Any = None  # Text, or a list of parts.
    reasoning_content: Any = None
    reasoning_details: Any = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct, gc=False):
    cached_tokens: TokenCount | None = None


class _CompletionDetails(Struct, gc=False):
    reasoning_tokens: TokenCount | None = None


class Usage(Struct, gc=False):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None
    reasoning_tokens: TokenCount | None = None  # SGLang
    prompt_cache_hit_tokens: TokenCount | None = None  # DeepSeek
    cache_read_input_tokens: TokenCount | None = None  # Gateways to Anthropic
    cached_tokens: TokenCount | None = None  # Moonshot, Together

    def cached_prompt_tokens(self) -> int | None:
        """None if the server gave no count, or one that cannot be true."""
        standard = self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None
        for count in (standard, self.prompt_cache_hit_tokens, self.cache_read_input_tokens, self.cached_tokens):
            if count is not None:
                return None if self.prompt_tokens is not None and count > self.prompt_tokens else count
        return None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Raw = Raw()
    object: str | None = None


_MOST_TOKENS_PER_CHUNK = 8
_NO_USAGE = Usage()
_ERROR_CODE = re.compile(rb'"(?:code|status)"\s*:\s*"?(\d{3})\b')
_DONE = b"[DONE]"
_NULL = Raw(b"null")
_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode


class Reply:
    def __init__(self, *, keep_output: bool = False) -> None:
        self.last_event_ns: int | None = None
        self.usage = _NO_USAGE
        # Chunks with output, and chunks with none. A special token streams as an empty one.
        self._full_chunks = self._empty_chunks = 0
        self._first_full_ns = self._last_full_ns = self._first_empty_ns = self._last_empty_ns = 0
        self._empty_finish_ns = 0
        self._leading_empty_chunks = self._reasoning_chunks = 0
        self._opened = False
        self.error_code: int | None = None
        """The HTTP status that an error event names."""
        self._finished_by_choice = {0: False}
        self.fault: tuple[str, str] | None = None
        """What is wrong with the reply: our words, then the server's."""
        self._parser = EventParser()
        self._keep_output = keep_output
        self._kept_chars = 0
        self._text: list[str] = []
        self._calls: dict[int, tuple[list[str], list[str]]] = {}

    @property
    def finished(self) -> bool:
        return all(self._finished_by_choice.values())

    def feed(self, data: bytes, now_ns: int) -> None:
        self.take_events(self._parser.feed(data), now_ns)

    def end(self, now_ns: int) -> None:
        """The body is over."""
        self.take_events(self._parser.finish(), now_ns)
        if not (self.fault or self.finished):
            self.fault = ("the reply ended without a finish reason" if self.last_event_ns else "no stream events", "")

    def take_events(self, events: list[bytes], now_ns: int) -> None:
        """Each is a chunk of a stream, or a whole unstreamed reply."""
        if self.fault or not events:
            return
        self.last_event_ns = now_ns
        full_chunks = 0
        for event in events[:-1] if events[-1] == _DONE and type(events[-1]) is bytes else events:
            try:
                chunk = _decode_chunk(event)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                if event.strip() in (b"", _DONE) and type(event) is bytes:
                    continue
                self._fail("malformed event" if type(event) is bytes else "error event", event)
                break
            if type(event) is ErrorEvent or (chunk.error and chunk.error != _NULL) or chunk.object == "error":
                self._fail("error event", event)
                self.error_code = int(code[1]) if (code := _ERROR_CODE.search(event)) else None
                break
            if chunk.usage is not None:
                self.usage = chunk.usage  # Some servers send a running total with every chunk.
            for choice in chunk.choices or ():
                delta = choice.delta or choice.message
                if (delta and (delta.content or self._has_other_output(delta))) or choice.text:
                    full_chunks += 1
                    if self._keep_output and not choice.index:
                        self._keep(choice.text, delta)
                else:
                    self._take_empty(choice, now_ns, after_output=full_chunks > 0)
                if choice.index:
                    self._finished_by_choice.setdefault(choice.index, False)
                if choice.finish_reason:
                    self._finished_by_choice[choice.index or 0] = True
                    if choice.finish_reason.lower() not in NORMAL_FINISHES:
                        self._fail("abnormal finish reason", choice.finish_reason.encode())
            if self.fault:
                break
        if full_chunks:
            self._full_chunks += full_chunks
            self._first_full_ns, self._last_full_ns = self._first_full_ns or now_ns, now_ns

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

        None if it streamed only a summary of its reasoning, whose length usage does not give.
        """
        tokens, details = self.usage.completion_tokens, self.usage.completion_tokens_details
        reasoning = (details.reasoning_tokens if details else None) or self.usage.reasoning_tokens
        if tokens is None or not reasoning:
            return tokens
        chunks = self.token_times()[2]
        if not self._reasoning_chunks:
            return min(tokens, max(tokens - reasoning, chunks))
        answer_chunks = chunks - self._reasoning_chunks
        tokens_per_chunk = max(1, (tokens - reasoning) / answer_chunks) if answer_chunks else _MOST_TOKENS_PER_CHUNK
        return tokens if 2 * self._reasoning_chunks * tokens_per_chunk >= reasoning else None

    def output(self) -> str:
        """The text, then a line for each tool call. Call ids and reasoning are left out."""
        calls = (f"[tool call] {''.join(name)}({''.join(arguments)})" for name, arguments in self._calls.values())
        return "\n".join(filter(None, ["".join(self._text), *calls]))

    def _has_other_output(self, delta: _Delta) -> bool:
        if delta.reasoning or delta.reasoning_content or delta.reasoning_details:
            self._reasoning_chunks += 1
            return True
        return bool(delta.tool_calls or delta.function_call or delta.refusal)

    def _take_empty(self, choice: _Choice, now_ns: int, *, after_output: bool) -> None:
        if self._finished_by_choice.get(choice.index or 0) or (choice.delta is None and choice.text is None):
            return
        opens = choice.delta is not None and not (self._opened or self._full_chunks or after_output)
        self._opened = True
        if choice.finish_reason:
            self._empty_finish_ns = now_ns
        elif not opens:
            self._empty_chunks += 1
            self._leading_empty_chunks += not (self._full_chunks or after_output)
            self._first_empty_ns, self._last_empty_ns = self._first_empty_ns or now_ns, now_ns

    def _fail(self, cause: str, evidence: bytes) -> None:
        self.fault = self.fault or (cause, evidence[:ERROR_TEXT_BYTES].decode(errors="replace"))

    def _keep(self, text: str | None, delta: _Delta | None) -> None:
        delta = delta or _Delta()
        content = (
            "".join(part.text or "" for part in delta.content) if isinstance(delta.content, list) else delta.content
        )
        self._text.append(text or content or delta.refusal or "")
        self._kept_chars += len(self._text[-1]) + 8
        calls = delta.tool_calls or ([_ToolCall(0, delta.function_call)] if delta.function_call else [])
        for position, call in enumerate(calls):
            name, arguments = self._calls.setdefault(position if call.index is None else call.index, ([], []))
            name.append((call.function and call.function.name) or "")
            arguments.append((call.function and call.function.arguments) or "")
            self._kept_chars += len(name[-1]) + len(arguments[-1]) + 16
        if self._kept_chars > MAX_KEPT_CHARS:
            self._fail(f"the output is over {MAX_KEPT_CHARS >> 20} MiB", b"")
