"""Anthropic's Messages API."""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from live.dialects import Dialect
from live.outputs import render_output
from live.protocols.base import JsonObject, ReplyWriter, WireProtocol, named_event
from live.protocols.items import Item, as_text, comparable_content, objects_in, role_of, text_of
from live.reply import Reply, TokenCount, Usage
from live.sse import ErrorEvent

_VERSION = "2023-06-01"
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_BILLING_LINE = "x-anthropic-billing-header:"
_ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}


class _OutputDetails(Struct, gc=False):
    thinking_tokens: TokenCount | None = None


class _Usage(Struct, gc=False):
    input_tokens: TokenCount | None = None
    cache_read_input_tokens: TokenCount | None = None
    cache_creation_input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    output_tokens_details: _OutputDetails | None = None


class _Delta(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Opening(Struct, gc=False):
    usage: _Usage | None = None


class _Event(Struct):
    """An event of a stream, or a whole message."""

    type: str | None = None
    index: int | None = None
    delta: _Delta | str | None = None
    content_block: dict[str, Any] | None = None
    message: _Opening | str | None = None
    usage: _Usage | None = None
    content: Any = None
    stop_reason: str | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode


def _is_call(block: JsonObject) -> bool:
    """Tools that the server runs itself have block types of their own, such as `server_tool_use`."""
    return str(block.get("type")).endswith("tool_use")


class _MessagesReply(Reply):
    _has_stop_reason = _stopped = False

    def __init__(self, *, keep_output: bool = False) -> None:
        super().__init__(keep_output=keep_output)
        self._counts = _Usage()

    @property
    def finished(self) -> bool:
        return self._has_stop_reason and self._stopped

    def take_events(self, events: list[bytes], now_ns: int) -> None:
        for data in events:
            if self.fault:
                return
            self.last_event_ns = now_ns
            try:
                event = _decode_event(data)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                self._take_undecodable(data)
                continue
            if type(data) is ErrorEvent or event.type == "error" or event.error:
                self._fail_for_error(data)
            elif event.type == "content_block_delta" and isinstance(event.delta, _Delta):
                self._take_delta(event.index, event.delta, now_ns)
            else:
                self._take_other(event, now_ns)

    def _take_delta(self, index: int | None, delta: _Delta, now_ns: int) -> None:
        if delta.text or delta.thinking or delta.partial_json:
            self._count_full(1, now_ns)
            self._reasoning_chunks += bool(delta.thinking)
            if self._keep_output and delta.text:
                self._keep_text(delta.text)
            elif self._keep_output and delta.partial_json:
                self._keep_call(index, None, None, delta.partial_json)
        elif delta.type == "text_delta":
            self._count_empty(now_ns, leading=not self._full_chunks)

    def _take_other(self, event: _Event, now_ns: int) -> None:
        match event.type:
            case "message_start" if isinstance(event.message, _Opening) and event.message.usage:
                event.message.usage.output_tokens = None  # A placeholder, which a cut stream must not keep.
                self._merge_usage(event.message.usage)
            case "content_block_start" if event.content_block:
                if self._take_block(event.index, event.content_block):
                    self._count_full(1, now_ns)
            case "content_block_stop" if (call := self._calls.get(event.index)) and not any(call.arguments):
                call.arguments.append("{}")
            case "message_delta":
                self._take_ending(event.delta.stop_reason if isinstance(event.delta, _Delta) else None, event.usage)
            case "message_stop":
                self._stopped = True
            case "message":
                blocks = enumerate(objects_in(event.content))
                if sum([self._take_block(index, block, whole=True) for index, block in blocks]):
                    self._count_full(1, now_ns)
                self._take_ending(event.stop_reason, event.usage)
                self._stopped = True

    def _take_block(self, index: int | None, block: JsonObject, *, whole: bool = False) -> bool:
        """Returns whether it holds output."""
        self._announced_reasoning |= block.get("type") in _THINKING_BLOCKS
        text = block.get("text")
        if self._keep_output and _is_call(block):
            arguments = as_text(block.get("input")) if whole or block.get("input") else None
            self._keep_call(index, as_text(block.get("id")), as_text(block.get("name")), arguments)
        elif self._keep_output and isinstance(text, str):
            self._keep_text(text)
        return bool(text) or _is_call(block)

    def _take_ending(self, stop_reason: str | None, usage: _Usage | None) -> None:
        if usage:
            self._merge_usage(usage)
        if stop_reason:
            self._has_stop_reason = True
            self._finish_for(stop_reason)

    def _merge_usage(self, later: _Usage) -> None:
        counts = self._counts
        for field in later.__struct_fields__:
            if (value := getattr(later, field)) is not None:
                setattr(counts, field, value)
        # Unlike the other protocols' counts, `input_tokens` leaves out what was read from or written to the cache.
        cached, details = counts.cache_read_input_tokens, counts.output_tokens_details
        prompt = counts.input_tokens
        if prompt is not None:
            prompt += (cached or 0) + (counts.cache_creation_input_tokens or 0)
        self.usage = Usage(prompt, counts.output_tokens, cached, details.thinking_tokens if details else None)


class _MessagesWriter(ReplyWriter):
    def whole(self, text: str, usage: Usage) -> JsonObject:
        cached = usage.cached_tokens
        counts = {"input_tokens": (usage.prompt_tokens or 0) - (cached or 0), "output_tokens": usage.completion_tokens}
        return {
            "id": f"msg_{self._serial}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "max_tokens",
            "stop_sequence": None,
            "usage": counts if cached is None else {**counts, "cache_read_input_tokens": cached},
        }

    def opening(self, prompt_tokens: int) -> bytes:
        message = self.whole("", Usage(prompt_tokens, 0))
        return _start(message) + named_event("content_block_start", index=0, content_block=message["content"][0])

    def tokens(self, token: str, count: int) -> bytes:
        return named_event("content_block_delta", index=0, delta={"type": "text_delta", "text": token}) * count

    def closing(self, text: str, usage: Usage) -> bytes:
        return named_event("content_block_stop", index=0) + _stop(self.whole("", usage))

    def failure(self, message: str) -> bytes:
        return named_event("error", error={"type": "api_error", "message": message})

    def streamed(self, whole: JsonObject) -> bytes:
        events = [_start(whole)]
        for index, block in enumerate(objects_in(whole.get("content"))):
            delta = None
            if block.get("type") in ("text", "thinking"):
                kind = block["type"]
                block, delta = {**block, kind: ""}, {"type": f"{kind}_delta", kind: block.get(kind)}
            elif _is_call(block):
                arguments = as_text(block.get("input"))
                block, delta = {**block, "input": {}}, {"type": "input_json_delta", "partial_json": arguments}
            events.append(named_event("content_block_start", index=index, content_block=block))
            events += [named_event("content_block_delta", index=index, delta=delta)] * bool(delta)
            events.append(named_event("content_block_stop", index=index))
        return b"".join([*events, _stop(whole)])


def _start(message: JsonObject) -> bytes:
    return named_event("message_start", message={**message, "content": [], "stop_reason": None, "stop_sequence": None})


def _stop(message: JsonObject) -> bytes:
    delta = {key: message.get(key) for key in ("stop_reason", "stop_sequence")}
    return named_event("message_delta", delta=delta, usage=message.get("usage")) + named_event("message_stop")


class Messages(WireProtocol):
    name, path, history_key = "messages", "/messages", "messages"
    reader, writer = _MessagesReply, _MessagesWriter
    preamble_keys = ("tools", "system")
    limit_keys = ("max_tokens",)
    input_headers = ("anthropic-version", "anthropic-beta")
    replay_fields: ClassVar = {"stream": True}
    dialects = (
        Dialect("vLLM", ("max_tokens", "min_tokens"), {"ignore_eos": True}),
        Dialect("Dynamo", ("max_tokens",), {"nvext": {"ignore_eos": True}}),
        Dialect("Anthropic", ("max_tokens",)),
    )

    def headers(self, api_key: str | None) -> dict[str, str]:
        return {"anthropic-version": _VERSION, **({"x-api-key": api_key} if api_key else {})}

    def error_body(self, status: int, message: str) -> JsonObject:
        return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}}

    def _item(self, entry: JsonObject) -> Item:
        role, content = role_of(entry), entry.get("content")
        if not isinstance(content, list):
            return Item(role, text_of(content))
        texts, calls, ids, reasoning = [], [], [], []
        for block in objects_in(content):
            if (kind := block.get("type")) == "tool_result":
                texts.append(text_of(block.get("content")))
                ids.append(as_text(block.get("tool_use_id")))
            elif kind in _THINKING_BLOCKS:
                reasoning.append(as_text(block.get("thinking") or block.get("signature") or block.get("data")))
            elif _is_call(block):
                calls.append((as_text(block.get("name")), as_text(block.get("input"))))
                ids.append(as_text(block.get("id")))
            else:
                texts.append(text_of(block))
        text = render_output("".join(texts), calls) if role == "assistant" else "\n".join(texts)
        return Item("tool" if ids and role == "user" else role, text, tuple(ids), "".join(reasoning))

    def comparable(self, key: str, value: object) -> object:
        if key == "system" and isinstance(value, list):  # Claude Code's billing line differs from run to run.
            return comparable_content([block for block in value if not text_of(block).startswith(_BILLING_LINE)])
        return super().comparable(key, value)
