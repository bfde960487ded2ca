"""A span's messages in OpenAI's chat shape, from any of the ways in which instrumentations record them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from dagreplay.traces.formats.otel.spans import Span

Message = dict[str, Any]
_ROLES = {"model": "assistant", "ai": "assistant", "human": "user", "function": "tool"}
_INPUT_KEYS = ("gen_ai.input.messages", "gen_ai.prompt")
_OUTPUT_KEYS = ("gen_ai.output.messages", "gen_ai.completion", "gen_ai.output.text")


def input_characters(span: Span) -> int:
    """0 if the span has no input, and otherwise about its size, even if it cannot be parsed."""
    return sum(
        len(_as_text(value))
        for key, value in span.attributes.items()
        if key in _INPUT_KEYS or (key.startswith("gen_ai.prompt.") and key.split(".")[2].isdecimal())
    )


def output_characters(span: Span) -> int:
    return sum(len(_as_text(value)) for key, value in span.attributes.items() if key.startswith(_OUTPUT_KEYS))


def request_body(span: Span) -> Message | None:
    """None without whole messages. Collectors cut long attributes short, which leaves invalid JSON."""
    if not (messages := _messages(span, _INPUT_KEYS, "user")):
        return None
    if (system := span.attributes.get("gen_ai.system_instructions")) and messages[0]["role"] != "system":
        parts = _parsed(system)
        messages[:0] = _chat_messages({"role": "system", "parts": parts if isinstance(parts, list) else [system]})
    tools = _parsed(span.attributes.get("gen_ai.tool.definitions")) or _numbered(span, "llm.request.functions")
    return {"messages": messages, **({"tools": tools} if tools and isinstance(tools, list) else {})}


def reply(span: Span) -> list[Message]:
    """Of several choices, the first."""
    return _messages(span, _OUTPUT_KEYS, "assistant")[:1]


def _messages(span: Span, keys: tuple[str, ...], role: str) -> list[Message]:
    given = next((value for key in keys if (value := span.attributes.get(key))), None)
    listed = _parsed(given) if given else _numbered(span, keys[1])
    if isinstance(listed, dict) and "messages" in listed:
        listed = listed["messages"]
    if not (isinstance(listed, list) and all(isinstance(entry, dict) and entry for entry in listed)):
        is_cut_short = role == "user" and listed is None and isinstance(given, str) and given.startswith("[")
        return [] if is_cut_short else [{"role": role, "content": _as_text(given)}]
    return [message for entry in listed for message in _chat_messages({**entry, "role": entry.get("role") or role})]


def _chat_messages(entry: Message) -> Iterator[Message]:
    """One message, and before it one for each tool result among its parts."""
    role, content = str(entry["role"]).lower(), entry.get("parts") or entry.get("content") or []
    calls = [call for call in _listed(entry.get("tool_calls")) if isinstance(call, dict)]
    texts, thoughts, results = [], [], 0
    for part in _listed(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("tool_call", "tool_use"):
            calls.append(part)
        elif kind in ("tool_call_response", "tool_result"):
            results += 1
            result = part.get("response", part.get("result", part.get("content")))
            call_id = str(part.get("id") or part.get("tool_use_id") or "")
            yield {"role": "tool", "tool_call_id": call_id, "content": _as_text(result)}
        elif kind in ("reasoning", "thinking"):
            thoughts.append(_as_text(part.get("content", part.get("thinking"))))
        else:
            texts.append(_as_text(part.get("content", part.get("text")) if kind == "text" else part))
    if texts or calls or not results:
        optional = {
            "reasoning_content": "".join(thoughts),
            "tool_calls": [_tool_call(call) for call in calls],
            "tool_call_id": str(entry.get("tool_call_id") or ""),
        }
        yield {"role": _ROLES.get(role, role), "content": "".join(texts), **{k: v for k, v in optional.items() if v}}


def _tool_call(call: Message) -> Message:
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = _as_text(function.get("arguments", function.get("input")))
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": str(function.get("name") or ""), "arguments": arguments},
    }


def _numbered(span: Span, prefix: str) -> list[Message]:
    """Undoes a flattening such as `gen_ai.prompt.2.tool_calls.0.name`."""
    entries = _by_number({k.removeprefix(f"{prefix}."): v for k, v in span.attributes.items() if k.startswith(prefix)})
    for entry in entries:
        flat = {key.removeprefix("tool_calls."): entry[key] for key in entry if key.startswith("tool_calls.")}
        if flat:
            entry["tool_calls"] = _by_number(flat)
    return entries


def _by_number(flat: Message) -> list[Message]:
    entries: dict[tuple[int, str], Message] = {}
    for key, value in flat.items():
        number, _, name = key.partition(".")
        if number.isdecimal():
            entries.setdefault((len(number), number), {})[name.removeprefix("function.")] = value
    return [entries[number] for number in sorted(entries)]


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
        return None
    return value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()
