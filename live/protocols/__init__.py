"""One object for each wire protocol. `run`, `serve` and `record` know an API only through it."""

from graphcore.graph import Endpoint
from live.protocols.base import WireProtocol
from live.protocols.chat import Chat, Completions
from live.protocols.messages import Messages
from live.protocols.responses import Responses

PROTOCOLS: dict[Endpoint, WireProtocol] = {p.name: p for p in (Chat(), Completions(), Messages(), Responses())}
TOKEN_COUNTING_PATHS = ("/count_tokens", "/input_tokens", "/tokenize", "/detokenize")
"""How the paths end whose POSTs are no model calls."""


def protocol_at(path: str) -> WireProtocol | None:
    """The protocol that a URL's path asks for, under whatever root."""
    path = path.rstrip("/")
    return next((protocol for protocol in PROTOCOLS.values() if path.endswith(protocol.path)), None)
