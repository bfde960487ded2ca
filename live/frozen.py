"""The only changes ever made to a recorded body."""

from collections.abc import Container

import msgspec
from msgspec import Raw, Struct

from live.dialects import STREAMING

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class FrozenReply(Struct):
    index: int
    model: str
    output: str


def for_replay(body: bytes, model: str | None, removed_keys: Container[str]) -> bytes:
    """Asks for a stream with usage, and renames or removes what the user said to. All else keeps its bytes."""
    fields = {**_decode_fields(body), **STREAMING, **({"model": model} if model else {})}
    return msgspec.json.encode({key: value for key, value in fields.items() if key not in removed_keys})
