"""Follows an OpenAI-style reply, and decides whether it proves success."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from live.sse import ErrorEvent, EventParser

NORMAL_FINISHES = frozenset({"stop", "length", "tool_calls", "function_call", "content_filter"})
ERROR_TEXT_BYTES = 8192
MAX_KEPT_CHARS = 64 * 2**20

Count = Annotated[int, Meta(ge=0, le=2**40)]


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
    reasoning: str | None = None
    reasoning_content: str | None = None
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
    cached_tokens: Count | None = None


class Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Raw = Raw()
    object: str | None = None


_NO_USAGE = Usage()
_DONE = b"[DONE]"
_NULL = Raw(b"null")
_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode


class Reply:
    def __init__(
        self, *, keep_output: bool = False, is_normal: Callable[[str], bool] = NORMAL_FINISHES.__contains__
    ) -> None:
        self.first_token_ns: int | None = None
        self.last_token_ns: int | None = None
        self.last_event_ns: int | None = None
        self.usage = _NO_USAGE
        self._finished_by_choice = {0: False}
        self._is_normal = is_normal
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
        has_output = False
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
                break
            if chunk.usage is not None:
                self.usage = chunk.usage  # Some servers send a running total with every chunk.
            for choice in chunk.choices or ():
                delta = choice.delta or choice.message
                if (delta and (delta.content or _has_other_output(delta))) or choice.text:
                    has_output = True
                    if self._keep_output and not choice.index:
                        self._keep(choice.text, delta)
                if choice.index:
                    self._finished_by_choice.setdefault(choice.index, False)
                if choice.finish_reason:
                    self._finished_by_choice[choice.index or 0] = True
                    if not self._is_normal(choice.finish_reason):
                        self._fail("abnormal finish reason", choice.finish_reason.encode())
            if self.fault:
                break
        if has_output:
            self.last_token_ns = now_ns
            self.first_token_ns = self.first_token_ns or now_ns

    def output(self) -> str:
        """The text, then a line for each tool call. Call ids and reasoning are left out."""
        calls = (f"[tool call] {''.join(name)}({''.join(arguments)})" for name, arguments in self._calls.values())
        return "\n".join(filter(None, ["".join(self._text), *calls]))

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


def _has_other_output(delta: _Delta) -> bool:
    return bool(delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.function_call or delta.refusal)
