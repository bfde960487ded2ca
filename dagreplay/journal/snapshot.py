"""A request body cut into pieces, so that shared history is stored and checked once.

The pieces are the tool definitions and then each message (or each kilobyte of a plain prompt). They
form a chain whose links each digest everything before them. The rest of the body is its *envelope*.
"""

import json
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import TypeVar

import attrs
import msgspec
from msgspec import Raw

from graphcore.graph import Endpoint
from live.credentials import PROMPT_KEYS, split_credentials

Value = TypeVar("Value")
NO_LINK = 0
_PROMPT_PIECE_BYTES = 1024
_EMPTY_PROMPTS = (b'""', b"[]", b"null")
_REMOTE_TOOL = re.compile(rb'"(?:mcp|headers|authorization)')
_HOLE = Raw(b"null")
decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_messages = msgspec.json.Decoder(list[Raw]).decode


class SnapshotError(ValueError):
    """The bytes are not a chat or completions request with any input."""


@attrs.frozen
class Snapshot:
    envelope: bytes
    pieces: list[bytes]

    @classmethod
    def split(cls, body: bytes) -> "Snapshot":
        """Leaves out every credential, since some gateways take theirs in the body."""
        try:
            fields = _without_credentials(decode_fields(body))
            messages = _decode_messages(fields["messages"]) if "messages" in fields else None
        except (ValueError, RecursionError):
            raise SnapshotError("is not a JSON request body with a list of messages") from None
        prompt = bytes(fields.get("prompt", _HOLE))
        if messages == [] or (messages is None and prompt in _EMPTY_PROMPTS):
            raise SnapshotError("is empty")
        pieces = [bytes(fields.get("tools", b""))]
        if messages:
            pieces += map(bytes, messages)
        else:
            pieces += (prompt[at : at + _PROMPT_PIECE_BYTES] for at in range(0, len(prompt), _PROMPT_PIECE_BYTES))
        holes = {"messages" if messages else "prompt", "tools"}
        return cls(
            msgspec.json.encode({key: _HOLE if key in holes else value for key, value in fields.items()}), pieces
        )

    def links(self) -> list[tuple[bytes, bytes]]:
        """For each piece, its own digest and that of the chain up to it."""
        chained, digests = b"", []
        for piece in self.pieces:
            own = sha256(piece).digest()
            digests.append((own, chained := chain(chained, own)))
        return digests


def _without_credentials(fields: dict[str, Raw]) -> dict[str, Raw]:
    """A field that holds none keeps its bytes."""
    # Tool lists are long and repeat with every call, and only a tool that is a remote server has a login.
    unread = PROMPT_KEYS if _REMOTE_TOOL.search(fields.get("tools", b"")) else PROMPT_KEYS | {"tools"}
    settings = {key: json.loads(bytes(value)) for key, value in fields.items() if key not in unread}
    cleaned, found = split_credentials(settings)
    if not found:
        return fields
    return {
        key: Raw(json.dumps(cleaned[key]).encode()) if key in settings and cleaned[key] != settings[key] else value
        for key, value in fields.items()
        if key in cleaned or key not in settings
    }


def chain(earlier_digest: bytes, next_digest: bytes) -> bytes:
    return sha256(earlier_digest + next_digest).digest()


@attrs.frozen
class CallSettings:
    """What the lowering needs from an envelope."""

    endpoint: Endpoint
    model: str | None
    output_limit: int | None

    @classmethod
    def of(cls, envelope: bytes) -> "CallSettings":
        fields = decode_fields(envelope)

        def field(key: str, kind: type[Value]) -> Value | None:
            try:
                return msgspec.json.decode(fields.get(key, _HOLE), type=kind)
            except (msgspec.DecodeError, UnicodeError):
                return None

        limit = max(0, field("max_completion_tokens", int) or field("max_tokens", int) or 0)
        return cls("chat" if "messages" in fields else "completions", field("model", str), limit or None)


@attrs.define
class History:
    """The chains of many snapshots, by link number."""

    parent: dict[int, int] = attrs.Factory(dict)
    piece: dict[int, bytes] = attrs.Factory(dict)

    def upwards(self, link: int) -> Iterator[int]:
        while link != NO_LINK:
            yield link
            link = self.parent[link]


@attrs.frozen
class StoredCall:
    """A snapshot whose digest has been checked. The chain is its own frozen content, not a parent's."""

    history: History = attrs.field(repr=False)
    last_link: int
    envelope: bytes
    digest: str
    output: str | None
    headers: Mapping[str, str] = attrs.Factory(dict)

    def body(self) -> bytes:
        *pieces, tools = (self.history.piece[link] for link in self.history.upwards(self.last_link))
        pieces.reverse()
        fields = decode_fields(self.envelope)
        if tools:
            fields["tools"] = Raw(tools)
        if "messages" in fields:
            fields["messages"] = Raw(b"[%b]" % b",".join(pieces))
        else:
            fields["prompt"] = Raw(b"".join(pieces))
        return msgspec.json.encode(fields)
