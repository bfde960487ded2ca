"""The options of a live run."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from graphcore.errors import InputError, require_amount, require_count
from graphcore.graph import Endpoint
from live.dialects import RESERVED_KEYS
from live.headers import REPLAY_HEADERS, SESSION_HEADERS
from live.prompts import PromptKind

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_MANAGED_HEADERS = {*REPLAY_HEADERS, "content-length", "transfer-encoding"}
_NO_SESSION_HEADERS = {*_MANAGED_HEADERS, "host", "authorization", "content-type"} - {*SESSION_HEADERS}


@attrs.frozen(kw_only=True)
class LiveOptions:
    urls: tuple[str, ...] = attrs.field(repr=False)
    salt: str
    model: str | None = None
    model_map: Mapping[str, str] = attrs.Factory(dict)
    endpoint: Endpoint = "chat"
    prompts: PromptKind = "text"
    api_key: str | None = attrs.field(default=None, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    extra_body: Mapping[str, Any] = attrs.Factory(dict)
    session_headers: tuple[str, ...] = ()
    fresh_connections: bool = False
    insecure: bool = False
    stall_s: float = 1800
    timeout_s: float | None = None
    loose_lengths: bool = False
    workers: int = 1
    body_budget_mb: float = 256

    def __attrs_post_init__(self) -> None:
        require_amount("--stall-s", self.stall_s)
        require_amount("--timeout-s", self.timeout_s)
        require_count("--workers", self.workers)
        require_amount("--body-budget-mb", self.body_budget_mb, allow_zero=True)
        if not self.urls:
            raise InputError("A live run needs --url, such as http://localhost:8000.")
        if self.endpoint not in ("chat", "completions") or self.prompts not in ("text", "tokens"):
            raise InputError("--endpoint must be chat or completions, and --prompts text or tokens.")
        if self.prompts == "tokens" and self.endpoint != "completions":
            raise InputError("Chat takes no token ids. Add --endpoint completions to --prompts tokens.")
        given = {key for key, value in self.extra_body.items() if (key, value) != ("min_tokens", None)}
        if reserved := sorted(RESERVED_KEYS & given):
            raise InputError(f"--extra-body may not set {', '.join(reserved)}: the replay sets that. Remove it.")
        if not _HEADER_VALUE.fullmatch(self.api_key or ""):
            raise InputError("The API key holds a line break or a control character. Set it again.")
        for name in self.session_headers:
            if not _HEADER_NAME.fullmatch(name) or name.lower() in _NO_SESSION_HEADERS:
                raise InputError("--session-header takes the name of a header that routers read, such as x-user-id.")
        for name, value in self.headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise InputError("A --header has a character that HTTP forbids. Write it as 'Name: value'.")
            if name.lower() in _MANAGED_HEADERS:
                raise InputError(f"--header may not set {name}: the replay sets that. Remove it.")

    def served_name(self, trace_model: str) -> str | None:
        """The model that the user chose for one of the trace's, if any."""
        return self.model_map.get(trace_model, self.model)
