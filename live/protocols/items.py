"""What a model reads of one entry of a conversation, however a client wrote it down."""

from hashlib import sha256
from typing import Any, Literal

import msgspec
from msgspec import Struct

Role = Literal["tools", "system", "user", "assistant", "tool", "prompt"]
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class Item(Struct, frozen=True, gc=False):
    """Cache markers, item ids and the choice between a string and a text block make no difference to it."""

    role: Role
    text: str
    """An assistant's is written as an output is. A picture or a file stands as its kind and a digest."""
    call_ids: tuple[str, ...] = ()
    """The tool calls that it makes or answers."""
    reasoning: str = ""


def role_of(entry: dict[str, Any]) -> Role:
    return _ROLES.get(str(entry.get("role")), "user")


def text_of(content: object) -> str:
    """The text of a string, a block or a list of blocks."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join([text_of(block) for block in content])
    if not isinstance(content, dict):
        return as_text(content)
    if isinstance(text := content.get("text", content.get("refusal")), str):
        return text
    stored = msgspec.json.encode(without(content, "cache_control", "id", "status"), order="sorted")
    return f"[{content.get('type', 'content')} {sha256(stored).hexdigest()[:12]}]"


def as_text(value: object) -> str:
    """A string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else "" if value is None else msgspec.json.encode(value).decode()


def objects_in(value: object) -> list[dict[str, Any]]:
    return [entry for entry in value if isinstance(entry, dict)] if isinstance(value, list) else []


def without(entry: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Nulls go too, since they mean the same as a key that is left out."""
    return {key: value for key, value in entry.items() if value is not None and key not in keys}


def comparable_content(content: object) -> object:
    """A lone text block as its string, and other blocks without their cache markers."""
    if not isinstance(content, list):
        return content
    blocks = [without(b, "cache_control", "annotations", "logprobs") if isinstance(b, dict) else b for b in content]
    is_plain = len(blocks) == 1 and isinstance(blocks[0], dict) and blocks[0].keys() == {"type", "text"}
    return blocks[0]["text"] if is_plain else blocks
