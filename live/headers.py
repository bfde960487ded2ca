"""The headers that say which request and session a call belongs to."""

import re
from collections.abc import Iterable
from urllib.parse import quote

REQUEST_ID = "x-replay-request-id"
SESSION = "x-session-id"
DYNAMO_SESSION = "x-dynamo-session-id"
PARENT_SESSION = "x-dynamo-parent-session-id"
REPLAY_HEADERS = (REQUEST_ID, SESSION, DYNAMO_SESSION, PARENT_SESSION)
SERVER_REQUEST_ID = "x-request-id"
SESSION_HEADERS = (SESSION, DYNAMO_SESSION, "x-smg-routing-key", "x-sgl-routing-key")
"""What vLLM, Dynamo, sglang-router and SGLang pin a session by."""

_is_plain = re.compile(r"[\w.~:-]*", re.ASCII).fullmatch


def _encoded(value: str) -> str:
    return value.replace(":", "%3A") if _is_plain(value) else quote(value, safe="")


class ReplayHeaders:
    def __init__(self, extra_session_headers: Iterable[str], set_by_user: Iterable[str]) -> None:
        taken = {name.lower() for name in set_by_user}
        wanted = dict.fromkeys([*SESSION_HEADERS, *map(str.lower, extra_session_headers)])
        self._session_headers = [name for name in wanted if name not in taken]
        self._sends_server_id = SERVER_REQUEST_ID not in taken

    def of(self, request_id: str, play_token: str, session: str, parent_session: str | None) -> dict[str, str]:
        """`play_token` makes values unique to the play and the run, since routers and servers key by them."""
        headers = dict.fromkeys(self._session_headers, f"{play_token}-{_encoded(session)}")
        headers[REQUEST_ID] = encoded_id = _encoded(request_id)
        if self._sends_server_id:
            headers[SERVER_REQUEST_ID] = f"{play_token}-{encoded_id}"
        if parent_session is not None:
            headers[PARENT_SESSION] = f"{play_token}-{_encoded(parent_session)}"
        return headers
