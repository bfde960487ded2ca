"""What every wire protocol provides."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

from graphcore.graph import Endpoint
from live.dialects import Dialect
from live.json_text import decode_fields
from live.protocols.items import Item, comparable_content, text_of, without
from live.reply import Reply, Usage

JsonObject = dict[str, Any]
Recall = Callable[[str], list[bytes] | None]
"""From an id to the entries of a history that it stands for, if they are known."""


class ReplyWriter(ABC):
    """Writes one reply of plain text, whole or as a stream."""

    def __init__(self, model: str, *, wants_usage: bool = True) -> None:
        self._model, self._wants_usage = model, wants_usage
        self._serial, self._created_s = secrets.token_hex(12), int(time.time())

    @abstractmethod
    def whole(self, text: str, usage: Usage) -> JsonObject: ...

    @abstractmethod
    def opening(self, prompt_tokens: int) -> bytes: ...

    @abstractmethod
    def tokens(self, token: str, count: int) -> bytes:
        """An event for each of `count` copies of a token."""

    @abstractmethod
    def closing(self, text: str, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, message: str) -> bytes:
        """Takes the place of `closing`."""

    @abstractmethod
    def streamed(self, whole: JsonObject) -> bytes:
        """Any unstreamed reply of this protocol, as a stream with the same content."""


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


class WireProtocol(ABC):
    name: ClassVar[Endpoint]
    path: ClassVar[str]
    """Below the API's root."""
    reader: ClassVar[type[Reply]]
    writer: ClassVar[type[ReplyWriter]]
    dialects: ClassVar[tuple[Dialect, ...]]
    """Pre-flight tries them in order."""
    replay_fields: ClassVar[Mapping[str, Any]]
    """Every body that a run sends has these."""
    history_key: ClassVar[str]
    """The field that holds the conversation, or the prompt."""
    preamble_keys: ClassVar[tuple[str, ...]] = ("tools",)
    """The fields that the model reads before that, in order."""
    limit_keys: ClassVar[tuple[str, ...]]
    """The fields that cap the output. The first one that is set wins."""
    input_headers: ClassVar[tuple[str, ...]] = ()
    """Headers that change what a body means, and so are part of a frozen input."""
    unreplayed_keys: ClassVar[tuple[str, ...]] = ()
    """Fields that would keep a reply from coming as a stream."""

    def headers(self, api_key: str | None) -> dict[str, str]:
        """What a request needs beside a bearer token."""
        return {}

    def prompt_frame(self, *, token_ids: bool) -> tuple[bytes, bytes]:
        """What stands before and after a synthetic prompt, as the last field of a body."""
        return b'"messages":[{"role":"user","content":"', b'"}]}'

    def for_replay(self, body: bytes, model: str | None, removed_keys: Container[str]) -> bytes:
        """Asks for a stream with usage, and renames or removes what the user said to. All else keeps its bytes."""
        fields = {**decode_fields(body), **self.replay_fields, **({"model": model} if model else {})}
        return msgspec.json.encode(
            {key: value for key, value in fields.items() if key not in removed_keys and key not in self.unreplayed_keys}
        )

    def make_whole(self, fields: dict[str, Raw], recall: Recall) -> str | None:
        """Writes into a body what it leaves to the server's memory. Returns what it still lacks, if anything."""
        return None

    def error_body(self, status: int, message: str) -> JsonObject:
        return {"error": {"message": message, "code": status}}

    def item(self, entry: object) -> Item:
        """What the model reads of one entry of the history. It takes any JSON."""
        return self._item(entry) if isinstance(entry, dict) else Item("user", text_of(entry))

    @abstractmethod
    def _item(self, entry: JsonObject) -> Item: ...

    def comparable(self, key: str, value: object) -> object:
        """An entry of the history, or a field of the preamble, without what cannot change the reply.

        Unlike an `Item`, it keeps everything else, known or not.
        """
        if key != self.history_key:
            return comparable_content(value)
        if not isinstance(value, dict):
            return value
        return without({**value, "content": comparable_content(value.get("content"))}, "cache_control")
