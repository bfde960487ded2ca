"""The only changes ever made to a recorded body."""

import msgspec
from msgspec import Raw, Struct

from live.dialects import STREAMING

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


class FrozenReply(Struct):
    index: int
    model: str
    output: str


def for_replay(body: bytes, model: str | None) -> bytes:
    """Asks for a stream with usage, and for another model if the user named one. All else keeps its bytes."""
    return msgspec.json.encode({**_decode_fields(body), **STREAMING, **({"model": model} if model else {})})
