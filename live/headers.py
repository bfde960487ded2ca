"""The headers that say which request and session a call belongs to."""

import re
from urllib.parse import quote

REQUEST_ID = "x-replay-request-id"
SESSION = "x-session-id"
DYNAMO_SESSION = "x-dynamo-session-id"
PARENT_SESSION = "x-dynamo-parent-session-id"
REPLAY_HEADERS = (REQUEST_ID, SESSION, DYNAMO_SESSION, PARENT_SESSION)

_is_plain = re.compile(r"[\w.~:-]*", re.ASCII).fullmatch


def _encoded(value: str) -> str:
    return value.replace(":", "%3A") if _is_plain(value) else quote(value, safe="")


def replay_headers(request_id: str, play_token: str, session: str, parent_session: str | None) -> dict[str, str]:
    """`play_token` makes the session values unique to the play and the run, since routers pin by them."""
    session_value = f"{play_token}-{_encoded(session)}"
    headers = {REQUEST_ID: _encoded(request_id), SESSION: session_value, DYNAMO_SESSION: session_value}
    if parent_session is not None:
        headers[PARENT_SESSION] = f"{play_token}-{_encoded(parent_session)}"
    return headers
