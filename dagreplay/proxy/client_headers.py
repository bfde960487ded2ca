"""What agent clients say about a call in its headers."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

import attrs

from live.headers import DYNAMO_SESSION, PARENT_SESSION, SESSION

_CODEX_REQUEST_KIND = re.compile(r'"request_kind"\s*:\s*"(\w+)"')
_CODEX_TURNS = ("turn", "compaction")


@attrs.frozen
class Caller:
    session: str | None
    parent_session: str | None
    is_side_call: bool
    retry_number: int | None
    """The client's own count, from 0."""

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Caller":
        session, parent = map(_decoded, _session_and_parent(headers))
        codex_kind = _CODEX_REQUEST_KIND.search(headers.get("x-codex-turn-metadata", ""))
        is_side_call = headers.get("x-claude-code-request-class") == "auxiliary"
        is_side_call |= codex_kind is not None and codex_kind[1] not in _CODEX_TURNS
        retries = headers.get("x-stainless-retry-count", "")[:9]
        parent = parent if session and parent != session else None
        return cls(session, parent, is_side_call, int(retries) if retries.isdecimal() else None)


def _session_and_parent(headers: Mapping[str, str]) -> tuple[str | None, str | None]:
    """A client's own headers come before the general ones, which a user may have set once for a whole tree."""
    if tree := headers.get("x-claude-code-session-id"):
        agent, parent = headers.get("x-claude-code-agent-id"), headers.get("x-claude-code-parent-agent-id")
        return (f"{tree}/{agent}", f"{tree}/{parent}" if parent else tree) if agent else (tree, None)
    codex_tree = headers.get("session-id") or headers.get("session_id")
    if thread := headers.get("thread-id"):
        return thread, headers.get("x-codex-parent-thread-id") or codex_tree
    session = headers.get(DYNAMO_SESSION) or headers.get(SESSION) or codex_tree
    return session, headers.get(PARENT_SESSION) or headers.get("x-parent-session-id")


def _decoded(header: str | None) -> str | None:
    return unquote(header.encode(errors="surrogateescape")) if header else None
