"""A request body cut into pieces, so that shared history is stored and checked once.

The pieces are each field of the protocol's preamble (the tools, and any system prompt), and then each entry of the
history (or each kilobyte of a plain prompt). They form a chain whose links each digest everything before them. The
rest of the body is its *envelope*.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from hashlib import sha256
from itertools import takewhile
from operator import eq

import attrs
import msgspec
from msgspec import Raw
from msgspec.structs import replace

from dagreplay.journal.events import Details
from graphcore.graph import Endpoint
from live.credentials import PROMPT_KEYS, split_credentials
from live.json_text import decode_entries, decode_fields
from live.protocols import PROTOCOLS
from live.protocols.base import Recall

Link = tuple[bytes, bytes]
"""A piece's own digest, and that of the chain up to it."""
NO_LINK = 0
_CHAINS_KEPT, _OPENING_PIECES = 32, 4
_PROMPT_PIECE_BYTES = 1024
_EMPTY_HISTORIES = (b'""', b"[]", b"null")
_REMOTE_TOOL = re.compile(rb'"(?:mcp|headers|authorization|domain_secrets)')
_MCP_TOOL = b'"mcp"'
_HOLE = Raw(b"null")
_HOLE_FOR_A_STRING = Raw(b'""')


class SnapshotError(ValueError):
    """The bytes are not a request of that protocol with any input."""


def openai_endpoint(fields: Mapping[str, Raw]) -> Endpoint:
    """For a body that comes with no protocol, as in format 1, where these two were the only ones."""
    return "chat" if "messages" in fields else "completions"


@attrs.frozen
class Snapshot:
    endpoint: Endpoint
    envelope: bytes
    pieces: list[bytes]
    headers: dict[str, str] | None = None
    lacks: str | None = None
    secrets: tuple[str, ...] = attrs.field(default=(), repr=False)
    """The credentials that were left out."""

    @classmethod
    def split(
        cls, body: bytes, endpoint: Endpoint | None, headers: Mapping[str, str], recall: Recall = lambda _: None
    ) -> "Snapshot":
        """Leaves out every credential, since some gateways take theirs in the body."""
        try:
            fields, secrets = _without_credentials(decode_fields(body))
            protocol = PROTOCOLS[endpoint or openai_endpoint(fields)]
            lacks = protocol.make_whole(fields, recall)
            history = bytes(fields.get(protocol.history_key, _HOLE))
            is_string = protocol.name == "responses" and history[:1] == b'"'
            if history in _EMPTY_HISTORIES:
                entries = []
            elif protocol.name == "completions":
                entries = [history[at : at + _PROMPT_PIECE_BYTES] for at in range(0, len(history), _PROMPT_PIECE_BYTES)]
            else:
                entries = [history] if is_string else decode_entries(history)
            if protocol.name == "responses" and _MCP_TOOL in history and not is_string:
                cleaned = [_entry_without_credentials(entry) for entry in entries]
                entries = [entry for entry, _ in cleaned]
                secrets += tuple(secret for _, found in cleaned for secret in found)
        except (ValueError, RecursionError):
            raise SnapshotError("is not a JSON request body with a list of messages") from None
        if not (entries or lacks):
            needs_endpoint = endpoint is None and "input" in fields
            raise SnapshotError("has an `input`, but its endpoint is not given" if needs_endpoint else "is empty")
        holes = dict.fromkeys(protocol.preamble_keys, _HOLE)
        holes[protocol.history_key] = _HOLE_FOR_A_STRING if is_string else _HOLE
        envelope = msgspec.json.encode({key: holes.get(key, value) for key, value in fields.items()})
        pieces = [*(bytes(fields.get(key, b"")) for key in protocol.preamble_keys), *entries]
        return cls(protocol.name, envelope, pieces, _input_headers(headers, protocol.input_headers), lacks, secrets)

    def described(self, details: Details) -> Details:
        """With what a reader needs to put the body together again."""
        return replace(details, endpoint=self.endpoint, headers=self.headers, lacks=self.lacks)

    def links(self, known: Sequence[Link] = ()) -> list[Link]:
        """One for each piece. Those of its first pieces may be `known`."""
        chained, digests = known[-1][1] if known else b"", list(known)
        for piece in self.pieces[len(known) :]:
            own = sha256(piece).digest()
            digests.append((own, chained := chain(chained, own)))
        return digests


class RecentChains:
    """A conversation repeats its history with each call, and comparing that costs far less than hashing it again."""

    def __init__(self) -> None:
        self._by_opening: dict[tuple[int, ...], tuple[list[bytes], list[Link]]] = {}

    def links(self, snapshot: Snapshot) -> list[Link]:
        opening = tuple(map(len, snapshot.pieces[:_OPENING_PIECES]))
        pieces, links = self._by_opening.get(opening, ([], []))
        links = snapshot.links(links[: sum(takewhile(bool, map(eq, pieces, snapshot.pieces)))])
        if len(self._by_opening) >= _CHAINS_KEPT:
            self._by_opening.clear()
        self._by_opening[opening] = snapshot.pieces, links
        return links


def _input_headers(headers: Mapping[str, str], wanted: tuple[str, ...]) -> dict[str, str] | None:
    kept: dict[str, str] = {}
    for name, value in headers.items() if wanted else ():
        if (name := name.lower()) in wanted and value.isascii() and value.isprintable():
            kept[name] = f"{kept[name]},{value}" if name in kept else value
    return kept or None


def _without_credentials(fields: dict[str, Raw]) -> tuple[dict[str, Raw], tuple[str, ...]]:
    """A field that holds none keeps its bytes."""
    kept: dict[str, Raw] = {}
    secrets: tuple[str, ...] = ()
    for key, value in fields.items():
        cleaned, found = (value, ()) if key in PROMPT_KEYS else _field_without_credentials(key, bytes(value))
        if cleaned is not None:
            kept[key] = cleaned
        secrets += found
    return kept, secrets


def _entry_without_credentials(entry: bytes) -> tuple[bytes, tuple[str, ...]]:
    """A history can define more tools, as the result of a search for them."""
    fields = decode_fields(entry) if _MCP_TOOL in entry and entry[:1] == b"{" else {}
    tools, found = _field_without_credentials("tools", bytes(fields.get("tools", _HOLE)))
    return msgspec.json.encode({**fields, "tools": tools}) if found else entry, found


@lru_cache(256)  # Most fields, and above all the long list of tools, repeat with every call.
def _field_without_credentials(key: str, value: bytes) -> tuple[Raw | None, tuple[str, ...]]:
    if key == "tools" and not _REMOTE_TOOL.search(value):  # Only a tool that reaches a server has a login.
        return Raw(value), ()
    cleaned, found = split_credentials({key: json.loads(value)})
    if not found:
        return Raw(value), ()
    return Raw(json.dumps(cleaned[key]).encode()) if key in cleaned else None, tuple(found)


def chain(earlier_digest: bytes, next_digest: bytes) -> bytes:
    return sha256(earlier_digest + next_digest).digest()


def seal(chain_digest: bytes, envelope_digest: bytes, endpoint: Endpoint, headers: Mapping[str, str] | None) -> bytes:
    """The digest of a whole input. A chat or completions call has the one that it had in format 1."""
    digest = chain(chain_digest, envelope_digest)
    if endpoint in ("chat", "completions") and not headers:
        return digest
    return chain(digest, msgspec.json.encode([endpoint, headers], order="sorted"))


@attrs.frozen
class CallSettings:
    """What the lowering needs from an envelope."""

    model: str | None
    output_limit: int | None

    @classmethod
    def of(cls, envelope: bytes, endpoint: Endpoint) -> "CallSettings":
        fields = decode_fields(envelope)

        def field(key: str) -> object:
            try:
                return msgspec.json.decode(fields.get(key, _HOLE))
            except (msgspec.DecodeError, UnicodeError, RecursionError):
                return None

        limits = [limit for key in PROTOCOLS[endpoint].limit_keys if type(limit := field(key)) is int and limit > 0]
        return cls(model if isinstance(model := field("model"), str) else None, limits[0] if limits else None)


@attrs.define
class History:
    """The chains of many snapshots, by link number."""

    parent: dict[int, int] = attrs.Factory(dict)
    piece: dict[int, bytes] = attrs.Factory(dict)
    _added: dict[tuple[int, bytes], tuple[int, bytes]] = attrs.Factory(dict)

    def upwards(self, link: int) -> Iterator[int]:
        while link != NO_LINK:
            yield link
            link = self.parent[link]

    def add(self, snapshot: Snapshot, output: str | None) -> "StoredCall":
        """For a recording that is held only in memory."""
        link, digest = NO_LINK, b""
        for piece in snapshot.pieces:
            if (key := (link, piece)) not in self._added:
                new = len(self._added) + 1
                self.parent[new], self.piece[new] = key
                self._added[key] = new, chain(digest, sha256(piece).digest())
            link, digest = self._added[key]
        digest = seal(digest, sha256(snapshot.envelope).digest(), snapshot.endpoint, snapshot.headers)
        return StoredCall(self, link, snapshot.endpoint, snapshot.envelope, snapshot.headers, digest.hex(), output)


class StoredCall(msgspec.Struct, frozen=True, gc=False):
    """A snapshot whose digest has been checked. The chain is its own frozen content, not a parent's."""

    history: History
    last_link: int
    endpoint: Endpoint
    envelope: bytes
    headers: Mapping[str, str] | None
    digest: str
    output: str | None

    def pieces(self) -> list[bytes]:
        return [self.history.piece[link] for link in self.history.upwards(self.last_link)][::-1]

    def body(self) -> bytes:
        protocol, fields, pieces = PROTOCOLS[self.endpoint], decode_fields(self.envelope), self.pieces()
        fields |= {key: Raw(piece) for key, piece in zip(protocol.preamble_keys, pieces, strict=False) if piece}
        if entries := pieces[len(protocol.preamble_keys) :]:
            is_text = self.endpoint == "completions" or fields[protocol.history_key] == _HOLE_FOR_A_STRING
            fields[protocol.history_key] = Raw(b"".join(entries) if is_text else b"[%b]" % b",".join(entries))
        return msgspec.json.encode(fields)

    def __repr__(self) -> str:
        return f"<Recorded {self.endpoint} call {self.digest[:12]}>"
