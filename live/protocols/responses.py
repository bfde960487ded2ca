"""OpenAI's Responses API."""

import re
from itertools import count
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, Struct

from live.dialects import Dialect
from live.json_text import decode_entries, decode_readable
from live.outputs import render_output
from live.protocols.base import JsonObject, Recall, ReplyWriter, WireProtocol, named_event
from live.protocols.items import Item, as_text, objects_in, role_of, text_of, without
from live.reply import Reply, TokenCount, Usage
from live.sse import ErrorEvent

_TEXT_DELTAS = {"response.output_text.delta", "response.refusal.delta"}
_ARGUMENT_DELTAS = {"response.function_call_arguments.delta", "response.custom_tool_call_input.delta"}
_SUMMARY_DELTA = "response.reasoning_summary_text.delta"
_REASONING_DELTAS = {"response.reasoning_text.delta", "response.reasoning.delta", _SUMMARY_DELTA}
_DELTAS = _TEXT_DELTAS | _ARGUMENT_DELTAS | _REASONING_DELTAS
_NULL = Raw(b"null")
_REFERENCE = re.compile(rb'"i(?:tem_reference"|d"\s*:\s*"[^"]*"\s*\})')  # Its type may be left out.
_LAST_EVENTS = {"response.completed", "response.incomplete", "response.failed"}


class _InputDetails(Struct, gc=False):
    cached_tokens: TokenCount | None = None


class _OutputDetails(Struct, gc=False):
    reasoning_tokens: TokenCount | None = None


class _Usage(Struct, gc=False):
    input_tokens: TokenCount | None = None
    output_tokens: TokenCount | None = None
    input_tokens_details: _InputDetails | None = None
    output_tokens_details: _OutputDetails | None = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Struct):
    id: str | None = None
    status: str | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None
    output: list[Raw] | None = None
    usage: _Usage | None = None
    store: bool | None = None


class _Event(Struct):
    """An event of a stream, or a whole response."""

    type: str | None = None
    delta: Any = None
    item: Raw = Raw()
    response: Raw = Raw()
    object: str | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_response = msgspec.json.Decoder(_Response, strict=False).decode
_decode_item = msgspec.json.Decoder(JsonObject).decode


def _call_of(item: JsonObject) -> tuple[str, str] | None:
    """The name and arguments of a call of any kind of tool. A built-in one has only its type for a name."""
    if not (kind := str(item.get("type"))).endswith("_call"):
        return None
    arguments = next((item[key] for key in ("arguments", "input", "action", "operation") if key in item), None)
    return as_text(item.get("name") or kind), as_text(arguments)


def _message_text(item: JsonObject) -> str:
    content = item.get("content")
    return "".join(map(text_of, content)) if isinstance(content, list) else text_of(content)


class _ResponsesReply(Reply):
    _response: _Response | None = None

    def __init__(self, *, keep_output: bool = False) -> None:
        super().__init__(keep_output=keep_output)
        self._items: list[bytes] = []

    @property
    def finished(self) -> bool:
        return self._response is not None

    def take_events(self, events: list[bytes], now_ns: int) -> None:
        for data in events:
            if self.fault:
                return
            self.last_event_ns = now_ns
            try:
                self._take(data, _decode_event(data), now_ns)
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                self._take_undecodable(data)

    def server_state(self) -> dict[str, list[bytes]]:
        if not (self._response and self._response.id) or self._response.store is False:
            return {}
        by_item = {as_text(name): [item] for item in self._items if (name := _decode_item(item).get("id"))}
        return {**by_item, self._response.id: self._items}

    def _take(self, data: bytes, event: _Event, now_ns: int) -> None:
        kind = event.type
        if type(data) is ErrorEvent or kind == "error" or event.error:
            self._fail_for_error(data)
        elif kind in _DELTAS:
            self._take_delta(kind, as_text(event.delta), now_ns)
        elif kind == "response.output_item.added" and event.item:
            item = _decode_item(event.item)
            self._announced_reasoning |= item.get("type") == "reasoning"
            if self._keep_output and (call := _call_of(item)):
                self._keep_call(len(self._calls), as_text(item.get("call_id")), *call)
        elif kind == "response.output_item.done" and event.item:
            self._take_whole_item(bytes(event.item), now_ns)
        elif kind in _LAST_EVENTS:
            self._take_response(_decode_response(event.response), kind.removeprefix("response."), now_ns)
        elif kind is None and event.object == "response":
            self._take_response(_decode_response(data), "completed", now_ns)

    def _take_delta(self, kind: str | None, delta: str, now_ns: int) -> None:
        if not delta:
            if kind in _TEXT_DELTAS:
                self._count_empty(now_ns, leading=not self._full_chunks)
            return
        self._count_full(1, now_ns)
        if kind in _REASONING_DELTAS:
            self._reasoning_chunks += 1
            self._summarised_reasoning |= kind == _SUMMARY_DELTA
        elif self._keep_output and kind in _TEXT_DELTAS:
            self._keep_text(delta)
        elif self._keep_output:
            self._keep_call(max(0, len(self._calls) - 1), None, None, delta)

    def _take_whole_item(self, data: bytes, now_ns: int) -> None:
        if self._keep_output:
            self._items.append(data)
            self._count_kept(len(data))
        if not self._full_chunks:  # A server that buffers sends its output with no delta.
            item = _decode_item(data)
            self._announced_reasoning |= item.get("type") == "reasoning"
            if _call_of(item) or (item.get("type") == "message" and _message_text(item)):
                self._count_full(1, now_ns)

    def _take_response(self, response: _Response, status_of_event: str, now_ns: int) -> None:
        if usage := response.usage:
            cached, reasoning = usage.input_tokens_details, usage.output_tokens_details
            self.usage = Usage(
                usage.input_tokens,
                usage.output_tokens,
                cached.cached_tokens if cached else None,
                reasoning.reasoning_tokens if reasoning else None,
            )
        status = response.status or status_of_event
        if response.error or "failed" in (status, status_of_event):
            self._fail_for_error(msgspec.json.encode({"status": status, "error": response.error}))
        elif status != "completed":
            details = response.incomplete_details if status == "incomplete" else None
            self._finish_for((details.reason if details else None) or status)
        if response.output:  # Some servers leave it empty, having sent each item already.
            self._items, self._kept_chars = [], 0
            for item in response.output:
                self._take_whole_item(bytes(item), now_ns)
        if self._items:
            self._keep_items()
        self._response = response

    def _keep_items(self) -> None:
        """They are the authority. Deltas were kept only in case the stream was cut."""
        self._text, self._calls, self._kept_chars = [], {}, 0
        for number, item in enumerate(map(_decode_item, self._items)):
            if call := _call_of(item):
                self._keep_call(number, as_text(item.get("call_id")), *call)
            elif item.get("type") == "message":
                self._keep_text(_message_text(item))


class _ResponsesWriter(ReplyWriter):
    def __init__(self, model: str, *, wants_usage: bool = True) -> None:
        super().__init__(model)
        self._numbers = count()

    def whole(self, text: str, usage: Usage) -> JsonObject:
        """It is `completed` even at its limit, as from llama.cpp, since the SDKs raise on anything else."""
        prompt, output, cached = usage.prompt_tokens or 0, usage.completion_tokens or 0, usage.cached_tokens
        message = {
            "id": f"msg_{self._serial}",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }
        return {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": self._created_s,
            "model": self._model,
            "status": "completed",
            "output": [message],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": prompt,
                "output_tokens": output,
                "total_tokens": prompt + output,
                "output_tokens_details": {"reasoning_tokens": 0},
                **({} if cached is None else {"input_tokens_details": {"cached_tokens": cached}}),
            },
        }

    def opening(self, prompt_tokens: int) -> bytes:
        response = self.whole("", Usage())
        (message,) = response["output"]
        return self._created(response) + self._item_added(0, message) + self._part_added(_place(0, message, 0))

    def tokens(self, token: str, count: int) -> bytes:
        place = _place(0, {"id": f"msg_{self._serial}"}, 0)
        return b"".join([self._text_delta(place, token) for _ in range(count)])

    def closing(self, text: str, usage: Usage) -> bytes:
        response = self.whole(text, usage)
        (message,) = response["output"]
        return (
            self._part_done(_place(0, message, 0), message["content"][0])
            + self._event("output_item.done", output_index=0, item=message)
            + self._event("completed", response=response)
        )

    def failure(self, message: str) -> bytes:
        error = {"code": "server_error", "message": message}
        return self._event("failed", response=self.whole("", Usage()) | {"status": "failed", "error": error})

    def streamed(self, whole: JsonObject) -> bytes:
        events = [self._created(whole)]
        for index, item in enumerate(objects_in(whole.get("output"))):
            events.append(self._item_added(index, item))
            for number, part in enumerate(objects_in(item.get("content")) if item.get("type") == "message" else []):
                place = _place(index, item, number)
                events += self._part_added(place), self._text_delta(place, text_of(part)), self._part_done(place, part)
            events.append(self._event("output_item.done", output_index=index, item=item))
        events.append(self._event("incomplete" if whole.get("status") == "incomplete" else "completed", response=whole))
        return b"".join(events)

    def _created(self, response: JsonObject) -> bytes:
        begun: JsonObject = response | {"status": "in_progress", "output": [], "usage": None}
        return self._event("created", response=begun) + self._event("in_progress", response=begun)

    def _item_added(self, index: int, item: JsonObject) -> bytes:
        begun: JsonObject = {"status": "in_progress", "content": []} if item.get("type") == "message" else {}
        return self._event("output_item.added", output_index=index, item=item | begun)

    def _part_added(self, place: JsonObject) -> bytes:
        return self._event("content_part.added", **place, part={"type": "output_text", "text": "", "annotations": []})

    def _text_delta(self, place: JsonObject, text: str) -> bytes:
        return self._event("output_text.delta", **place, delta=text, logprobs=[])

    def _part_done(self, place: JsonObject, part: JsonObject) -> bytes:
        text_done = self._event("output_text.done", **place, text=text_of(part), logprobs=[])
        return text_done + self._event("content_part.done", **place, part=part)

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _place(output_index: int, item: JsonObject, content_index: int) -> JsonObject:
    return {"item_id": item.get("id"), "output_index": output_index, "content_index": content_index}


class Responses(WireProtocol):
    name, path, history_key = "responses", "/responses", "input"
    reader, writer = _ResponsesReply, _ResponsesWriter
    preamble_keys = ("tools", "instructions")
    limit_keys = ("max_output_tokens",)
    input_headers = ("openai-beta",)
    replay_fields: ClassVar = {"stream": True, "store": False}
    unreplayed_keys = ("background",)
    dialects = (
        Dialect("vLLM, llama.cpp", ("max_output_tokens", "min_tokens"), {"ignore_eos": True}),
        Dialect("Dynamo", ("max_output_tokens",), {"nvext": {"ignore_eos": True}}),
        Dialect("OpenAI", ("max_output_tokens",)),
    )

    def prompt_frame(self, *, token_ids: bool) -> tuple[bytes, bytes]:
        return b'"input":"', b'"}'

    def make_whole(self, fields: dict[str, Raw], recall: Recall) -> str | None:
        if fields.get("conversation", _NULL) != _NULL:
            return "a `conversation` that only the server holds"
        given = fields.get("input", _NULL)
        previous = msgspec.json.decode(fields.get("previous_response_id", _NULL))
        if not (previous or _REFERENCE.search(given)):
            return None
        if (earlier := recall(str(previous)) if previous else []) is None:
            return f"the earlier response {previous!r}, which was not recorded whole"
        entries = list(earlier)
        new = [] if given == _NULL else [bytes(given)] if bytes(given)[:1] == b'"' else decode_entries(given)
        for entry in new:
            named = decode_readable(entry, JsonObject) if _REFERENCE.search(entry) else {}
            is_reference = named.get("type") == "item_reference" or without(named).keys() == {"id"}
            found = recall(str(named.get("id"))) if is_reference else [entry]
            if found is None:
                return f"the earlier item {named.get('id')!r}, which was not recorded"
            entries += found
        messages = [b'{"role":"user","content":%b}' % entry if entry[:1] == b'"' else entry for entry in entries]
        fields["input"] = Raw(b"[%b]" % b",".join(messages))
        fields.pop("previous_response_id", None)
        return None

    def _item(self, entry: JsonObject) -> Item:
        kind, call_id = str(entry.get("type") or "message"), entry.get("call_id")
        ids = (as_text(call_id),) if call_id else ()
        if kind == "message" and "role" in entry:
            role = role_of(entry)
            return Item(role, _message_text(entry) if role == "assistant" else text_of(entry.get("content")))
        if kind == "reasoning":
            thought = text_of(entry.get("content")) or entry.get("encrypted_content") or entry.get("id")
            return Item("assistant", "", (), as_text(thought))
        if call := _call_of(entry):
            return Item("assistant", render_output("", [call]), ids)
        return Item("tool", text_of(entry["output"]), ids) if "output" in entry else Item("user", text_of(entry))

    def comparable(self, key: str, value: object) -> object:
        if key == self.history_key and isinstance(value, str):
            value = {"role": "user", "content": value}
        if key == self.history_key and isinstance(value, dict) and ("role" in value or "call_id" in value):
            value = without(value, "id", "status", *["type"] * ("role" in value))  # Clients make up ids of their own.
        return super().comparable(key, value)
