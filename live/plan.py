"""What pre-flight learned, and so how each request is to be sent."""

from collections.abc import Mapping

import attrs
import msgspec

from live.address import Address
from live.connections import Evidence
from live.dialects import Dialect, merged_fields
from live.options import LiveOptions
from live.protocols import PROTOCOLS


@attrs.frozen
class ServedModel:
    name: str
    dialect: Dialect
    template_tokens: int = 0
    context_tokens: int | None = None
    prompt_limit_tokens: int | None = None


@attrs.frozen
class Target:
    address: Address
    sockets: Evidence
    models: Mapping[str, ServedModel]
    """By the trace's model name."""
    takes_stream_options: bool = True


@attrs.frozen
class Plan:
    options: LiveOptions
    targets: tuple[Target, ...]
    run_token: str
    notes: tuple[str, ...]


class Envelope:
    """The bytes of a synthetic request around its prompt."""

    def __init__(self, model: str, dialect: Dialect, options: LiveOptions) -> None:
        protocol = PROTOCOLS[options.endpoint]
        removed = {} if dialect.takes_stream_options else {"stream_options": None}
        own_fields = {"model": model, **protocol.replay_fields, **dialect.fields}
        fields = merged_fields(own_fields, {**removed, **options.extra_body})
        length_keys = [key for key in dialect.length_keys if key not in options.extra_body]
        opening, self.closing = protocol.prompt_frame(token_ids=options.prompts == "tokens")
        self._lengths = len(length_keys)
        self._length_format = b"{" + b"".join(b'"%b":%%d,' % key.encode() for key in length_keys)
        self._after_lengths = msgspec.json.encode(fields)[1:-1] + b"," + opening

    def opening(self, output_tokens: int) -> bytes:
        return self._length_format % ((output_tokens,) * self._lengths) + self._after_lengths
