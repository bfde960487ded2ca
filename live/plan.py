"""What pre-flight learned, and so how each request is to be sent."""

from collections.abc import Mapping
from typing import Any

import attrs
import msgspec

from live.address import Address
from live.dialects import STREAMING, Dialect
from live.options import LiveOptions


@attrs.frozen
class ServedModel:
    name: str
    dialect: Dialect
    template_tokens: int
    context_tokens: int | None


@attrs.frozen
class Target:
    address: Address
    keeps_connections: bool
    models: Mapping[str, ServedModel]
    """By the trace's model name."""


@attrs.frozen
class Plan:
    options: LiveOptions
    targets: tuple[Target, ...]
    run_token: str
    notes: tuple[str, ...]


class Envelope:
    """The bytes of a synthetic request around its prompt."""

    def __init__(self, model: str, dialect: Dialect, options: LiveOptions) -> None:
        fields: dict[str, Any] = {"model": model, **STREAMING, **dialect.fields}
        for key, value in options.extra_body.items():
            merges = isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
            fields[key] = {**fields[key], **value} if merges else value
        if options.endpoint == "chat":
            opening, self.closing = b'"messages":[{"role":"user","content":"', b'"}]}'
        else:
            opening, self.closing = (b'"prompt":"', b'"}') if options.prompts == "text" else (b'"prompt":[', b"]}")
        self._lengths = len(dialect.length_keys)
        self._length_format = b"{" + b"".join(b'"%b":%%d,' % key.encode() for key in dialect.length_keys)
        self._after_lengths = msgspec.json.encode(fields)[1:-1] + b"," + opening

    def opening(self, output_tokens: int) -> bytes:
        return self._length_format % ((output_tokens,) * self._lengths) + self._after_lengths
