"""The options of a live run."""

import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from graphcore.declaring import declared
from graphcore.errors import InputError, require_amount, require_amount_or_zero, require_count
from graphcore.graph import Endpoint
from live.headers import REPLAY_HEADERS, SESSION_HEADERS
from live.prompts import PromptKind
from live.protocols import PROTOCOLS

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[^\x00-\x08\x0a-\x1f\x7f]*")
_MANAGED_HEADERS = {*REPLAY_HEADERS, "content-length", "transfer-encoding"}
_NO_SESSION_HEADERS = {*_MANAGED_HEADERS, "host", "authorization", "content-type"} - {*SESSION_HEADERS}
_SHORTEST_SCRAPE_GAP_S = 0.05

API_KEY_VARIABLE = "DAGREPLAY_API_KEY"


def _several(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _own_copy(given: Mapping[str, Any] | None) -> dict[str, Any]:
    return dict(given or {})


def _require_scrape_gap(name: str, gap_s: float) -> None:
    require_amount_or_zero(name, gap_s)
    if 0 < gap_s < _SHORTEST_SCRAPE_GAP_S:
        raise InputError(f"{name} under {_SHORTEST_SCRAPE_GAP_S} would load the server. Use more, or 0 for no scrapes.")


def _or_fresh(salt: str | None) -> str:
    return secrets.token_hex(8) if salt is None else salt


@attrs.frozen(kw_only=True)
class LiveOptions:
    """Where requests go, and how they are sent."""

    urls: Sequence[str] = declared(
        "The endpoint, with or without /v1. Give several to spread the load; each session keeps to one.",
        (),
        text_form="repeated",
        alias="url",
        converter=_several,
        repr=False,
    )
    model: str | None = declared(
        "The served model. By default, the one that the endpoint lists; frozen inputs keep their own."
    )
    model_map: Mapping[str, str] = declared(
        "The served model for each of the trace's models, which wins over the one model.",
        text_form="pairs",
        example="big=llama-70b",
        converter=_own_copy,
    )
    endpoint: Endpoint = declared("Which API synthetic prompts go to. A frozen input goes back to its own.", "chat")
    prompts: PromptKind = declared("Send words, or token ids (to the completions endpoint).", "text")
    salt: str = declared(
        "Repeat an earlier run's bodies byte for byte. By default it is fresh, so the cache starts cold.",
        text_form="text",
        converter=_or_fresh,
    )
    api_key_env: str | None = declared(f"The variable that holds the API key, in place of {API_KEY_VARIABLE}.")
    headers: Mapping[str, str] = declared(
        "Added to every request.",
        text_form="headers",
        text_name="header",
        example="'X-Team: search'",
        converter=_own_copy,
        repr=False,
    )
    extra_body: Mapping[str, Any] = declared(
        "Fields added to every synthetic body. A null removes that field, from frozen inputs too.",
        text_form="json",
        example="""'{"temperature": 0}'""",
        converter=_own_copy,
        repr=False,
    )
    session_headers: Sequence[str] = declared(
        "A further header to carry each session's id, for a router that pins by it.",
        (),
        text_form="repeated",
        text_name="session_header",
        converter=_several,
    )
    fresh_connections: bool = declared("Open a new connection for every request.", False)
    insecure: bool = declared("Do not check the server's TLS certificate.", False)
    stall_s: float = declared("Time a request out after this long without a byte.", 1800, check=require_amount)
    timeout_s: float | None = declared("Time a request out after this long in all.", check=require_amount)
    loose_lengths: bool = declared("Do not fail the run when the server's token counts differ from the trace's.", False)
    metrics_urls: Sequence[str] = declared(
        "A page of the server's Prometheus metrics to scrape, in place of /metrics at each URL.",
        (),
        text_form="repeated",
        alias="metrics_url",
        converter=_several,
        repr=False,
    )
    scrape_s: float = declared("The mean time between scrapes. 0 scrapes nothing.", 0.5, check=_require_scrape_gap)
    workers: int = declared("Processes that send requests, each with whole plays of its own.", 1, check=require_count)
    body_budget_mb: float = declared("Memory for bodies that are built ahead.", 256, check=require_amount_or_zero)

    @property
    def api_key(self) -> str | None:
        return os.environ.get(self.api_key_env or API_KEY_VARIABLE, "").strip() or None

    def __attrs_post_init__(self) -> None:
        if self.api_key_env and not self.api_key:  # The name is not repeated: it may be the key, given by mistake.
            raise InputError("The variable that --api-key-env names is not set. Give its name, not its value.")
        if self.prompts == "tokens" and self.endpoint != "completions":
            raise InputError("Only completions take token ids. Add --endpoint completions to --prompts tokens.")
        given = {key for key, value in self.extra_body.items() if (key, value) != ("min_tokens", None)}
        protocol = PROTOCOLS[self.endpoint]
        set_by_the_trace = {"model", "stream", "messages", "prompt", "min_tokens", protocol.history_key}
        if reserved := sorted(given & {*set_by_the_trace, *protocol.limit_keys}):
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

    def headers_for(self, endpoint: Endpoint, recorded: Mapping[str, str] | None = None) -> dict[str, str]:
        """The headers that an API needs, with those of a frozen input, less any that the user sets."""
        needed = {**PROTOCOLS[endpoint].headers(self.api_key), **(recorded or {})}
        taken = {name.lower() for name in self.headers}
        return {name: value for name, value in needed.items() if name not in taken}

    def served_name(self, trace_model: str) -> str | None:
        """The model that the user chose for one of the trace's, if any."""
        return self.model_map.get(trace_model, self.model)
