"""OpenAI's chat and completions APIs, which share the shape of a reply."""

from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from graphcore.graph import Endpoint
from live.dialects import Dialect
from live.outputs import render_output
from live.protocols.base import JsonObject, ReplyWriter, WireProtocol
from live.protocols.items import Item, as_text, objects_in, role_of, text_of
from live.reply import DONE, Reply, TokenCount, Usage
from live.sse import ErrorEvent


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(Struct, gc=False):
    index: int | None = None
    id: Any = None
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


class _Usage(Struct, gc=False):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None
    completion_tokens_details: _CompletionDetails | None = None
    reasoning_tokens: TokenCount | None = None  # SGLang
    prompt_cache_hit_tokens: TokenCount | None = None  # DeepSeek
    cache_read_input_tokens: TokenCount | None = None  # Gateways to Anthropic
    cached_tokens: TokenCount | None = None  # Moonshot, Together

    def counts(self) -> Usage:
        standard = self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None
        for cached in (standard, self.prompt_cache_hit_tokens, self.cache_read_input_tokens, self.cached_tokens):
            if cached is not None:
                break
        details = self.completion_tokens_details
        reasoning = (details.reasoning_tokens if details else None) or self.reasoning_tokens
        return Usage(self.prompt_tokens, self.completion_tokens, cached, reasoning)


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Raw = Raw()
    object: str | None = None


_NULL = Raw(b"null")
_decode_chunk = msgspec.json.Decoder(_Chunk, strict=False).decode


class _ChoicesReply(Reply):
    _opened = False

    def __init__(self, *, keep_output: bool = False) -> None:
        super().__init__(keep_output=keep_output)
        self._finished_by_choice = {0: False}

    @property
    def finished(self) -> bool:
        return all(self._finished_by_choice.values())

    def take_events(self, events: list[bytes], now_ns: int) -> None:
        if self.fault or not events:
            return
        self.last_event_ns = now_ns
        full_chunks = 0
        for event in events[:-1] if events[-1] == DONE and type(events[-1]) is bytes else events:
            try:
                chunk = _decode_chunk(event)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                self._take_undecodable(event)
                if self.fault:
                    break
                continue
            if type(event) is ErrorEvent or (chunk.error and chunk.error != _NULL) or chunk.object == "error":
                self._fail_for_error(event)
                break
            if chunk.usage is not None:
                self.usage = chunk.usage.counts()  # Some servers send a running total with every chunk.
            for choice in chunk.choices or ():
                delta = choice.delta or choice.message
                if (delta and (delta.content or self._has_other_output(delta))) or choice.text:
                    full_chunks += 1
                    if self._keep_output and not choice.index:
                        self._keep(choice.text, delta or _Delta())
                else:
                    self._take_empty(choice, now_ns, after_output=bool(full_chunks or self._full_chunks))
                if choice.index:
                    self._finished_by_choice.setdefault(choice.index, False)
                if choice.finish_reason:
                    self._finished_by_choice[choice.index or 0] = True
                    self._finish_for(choice.finish_reason)
            if self.fault:
                break
        if full_chunks:
            self._count_full(full_chunks, now_ns)

    def _has_other_output(self, delta: _Delta) -> bool:
        if delta.reasoning or delta.reasoning_content or delta.reasoning_details:
            self._reasoning_chunks += 1
            return True
        return bool(delta.tool_calls or delta.function_call or delta.refusal)

    def _take_empty(self, choice: _Choice, now_ns: int, *, after_output: bool) -> None:
        if self._finished_by_choice.get(choice.index or 0) or (choice.delta is None and choice.text is None):
            return
        opens = choice.delta is not None and not (self._opened or after_output)
        self._opened = True
        if choice.finish_reason:
            self._empty_finish_ns = now_ns
        elif not opens:
            self._count_empty(now_ns, leading=not after_output)

    def _keep(self, text: str | None, delta: _Delta) -> None:
        content = (
            "".join(part.text or "" for part in delta.content) if isinstance(delta.content, list) else delta.content
        )
        self._keep_text(text or content or delta.refusal or "")
        calls = delta.tool_calls or ([_ToolCall(0, None, delta.function_call)] if delta.function_call else [])
        for position, call in enumerate(calls):
            function, key = call.function or _Function(), position if call.index is None else call.index
            self._keep_call(key, as_text(call.id), function.name, function.arguments)


class _CompletionsWriter(ReplyWriter):
    _whole_kind = _chunk_kind = "text_completion"

    def whole(self, text: str, usage: Usage) -> JsonObject:
        choices = self._choices("message", text, "length")
        return {**self._head(self._whole_kind), "choices": choices, "usage": _usage_object(usage)}

    def opening(self, prompt_tokens: int) -> bytes:
        return b""

    def tokens(self, token: str, count: int) -> bytes:
        return self._event(choices=self._choices("delta", token, None)) * count

    def closing(self, text: str, usage: Usage) -> bytes:
        return self._event(choices=self._choices("delta", "", "length")) + self._ending({}, _usage_object(usage))

    def failure(self, message: str) -> bytes:
        return self._event(error={"message": message}) + self._ending({}, None)

    def streamed(self, whole: JsonObject) -> bytes:
        head = {key: value for key, value in whole.items() if key not in ("object", "choices", "usage")}
        choices = [dict(choice) for choice in objects_in(whole.get("choices"))]
        for choice in choices:
            if isinstance(message := choice.pop("message", None), dict):
                calls = [{"index": index, **call} for index, call in enumerate(objects_in(message.get("tool_calls")))]
                choice["delta"] = {**message, "tool_calls": calls} if calls else message
        return self._event(**head, choices=choices) + self._ending(head, whole.get("usage"))

    def _choices(self, key: str, text: str, finish_reason: str | None) -> list[JsonObject]:
        return [{"index": 0, "text": text, "finish_reason": finish_reason}]

    def _head(self, kind: str) -> JsonObject:
        return {"id": f"simulated-{self._serial}", "object": kind, "created": self._created_s, "model": self._model}

    def _event(self, /, **fields: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._head(self._chunk_kind) | fields)

    def _ending(self, head: JsonObject, usage: object) -> bytes:
        return (self._event(**head, choices=[], usage=usage) if usage and self._wants_usage else b"") + _LAST_EVENT


class _ChatWriter(_CompletionsWriter):
    _whole_kind, _chunk_kind = "chat.completion", "chat.completion.chunk"

    def _choices(self, key: str, text: str, finish_reason: str | None) -> list[JsonObject]:
        return [{"index": 0, key: {"role": "assistant", "content": text}, "finish_reason": finish_reason}]


_LAST_EVENT = b"data: %b\n\n" % DONE


def _usage_object(usage: Usage) -> JsonObject:
    prompt, completion, cached = usage.prompt_tokens or 0, usage.completion_tokens or 0, usage.cached_tokens
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion, **details}


class Chat(WireProtocol):
    name: ClassVar[Endpoint] = "chat"
    path, history_key = "/chat/completions", "messages"
    reader = _ChoicesReply
    writer: ClassVar[type[ReplyWriter]] = _ChatWriter
    limit_keys = ("max_completion_tokens", "max_tokens")
    replay_fields: ClassVar = {"stream": True, "stream_options": {"include_usage": True}}
    dialects = (
        Dialect("vLLM, SGLang, TensorRT-LLM, llama.cpp", ("max_tokens", "min_tokens"), {"ignore_eos": True}),
        Dialect("Dynamo", ("max_tokens",), {"nvext": {"ignore_eos": True}}),
        Dialect("ignore_eos alone", ("max_tokens",), {"ignore_eos": True}),
        Dialect("Ollama, older OpenAI models", ("max_tokens",)),
        Dialect("OpenAI", ("max_completion_tokens",)),
    )

    def _item(self, entry: JsonObject) -> Item:
        role, text = role_of(entry), text_of(entry.get("content") or entry.get("refusal"))
        if role != "assistant":
            answered = entry.get("tool_call_id")
            return Item(role, text, (as_text(answered),) if answered else ())
        calls, ids = [], []
        for call in objects_in(entry.get("tool_calls") or [{"function": entry.get("function_call")}]):
            if isinstance(function := call.get("function"), dict):
                calls.append((as_text(function.get("name")), as_text(function.get("arguments"))))
            if call.get("id"):
                ids.append(as_text(call["id"]))
        reasoning = entry.get("reasoning_content") or entry.get("reasoning") or entry.get("reasoning_details")
        return Item(role, render_output(text, calls) if calls else text, tuple(ids), as_text(reasoning or None))


class Completions(Chat):
    name, path, history_key = "completions", "/completions", "prompt"
    writer = _CompletionsWriter

    def prompt_frame(self, *, token_ids: bool) -> tuple[bytes, bytes]:
        return (b'"prompt":[', b"]}") if token_ids else (b'"prompt":"', b'"}')
