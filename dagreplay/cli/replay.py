"""Commands that replay a trace."""

from typing import Annotated, Any, Literal

import msgspec
from cyclopts import Group, Parameter

import dagreplay
from dagreplay.cli import shared
from dagreplay.cli.shared import Json, Out, Overwrite, keywords, pairs, show
from graphcore.errors import InputError

_ENDPOINT = Parameter(group=Group.create_ordered("Endpoint options"))


def demo(*, out: Out = None, overwrite: Overwrite = False, json: Json = False) -> int:
    return show(lambda: dagreplay.demo(out, overwrite=overwrite), json=json)


def presets(*, json: Json = False) -> int:
    return show(dagreplay.presets, json=json)


def simulate(
    traces: shared.Traces,
    /,
    *,
    out: Out = None,
    server: shared.Server = None,
    settings: shared.Set = None,
    replay: shared.Replay = shared.DEFAULT_REPLAY,
    overwrite: Overwrite = False,
    json: Json = False,
    transform: shared.Transform = shared.NO_TRANSFORM,
    read: shared.Read = shared.DEFAULT_READ,
) -> int:
    options: dict[str, Any] = keywords(replay, transform, read) | {"settings": shared.settings_from(settings)}
    return show(lambda: dagreplay.simulate(traces, out, server=server, overwrite=overwrite, **options), json=json)


def run(
    traces: shared.Traces,
    /,
    *,
    url: list[str],
    out: Out = None,
    replay: shared.Replay = shared.DEFAULT_REPLAY,
    workers: int = 1,
    overwrite: Overwrite = False,
    json: Json = False,
    model: Annotated[str | None, _ENDPOINT] = None,
    model_map: Annotated[list[str] | None, _ENDPOINT] = None,
    endpoint: Annotated[Literal["chat", "completions"], _ENDPOINT] = "chat",
    prompts: Annotated[Literal["text", "tokens"], _ENDPOINT] = "text",
    salt: Annotated[str | None, _ENDPOINT] = None,
    api_key_env: Annotated[str | None, _ENDPOINT] = None,
    header: Annotated[list[str] | None, _ENDPOINT] = None,
    extra_body: Annotated[str | None, _ENDPOINT] = None,
    session_header: Annotated[list[str] | None, _ENDPOINT] = None,
    fresh_connections: Annotated[bool, _ENDPOINT] = False,
    insecure: Annotated[bool, _ENDPOINT] = False,
    stall_s: Annotated[float, _ENDPOINT] = 1800,
    timeout_s: Annotated[float | None, _ENDPOINT] = None,
    loose_lengths: Annotated[bool, _ENDPOINT] = False,
    body_budget_mb: Annotated[float, _ENDPOINT] = 256,
    transform: shared.Transform = shared.NO_TRANSFORM,
    read: shared.Read = shared.DEFAULT_READ,
) -> int:
    """Replay traces against endpoints.

    Parameters
    ----------
    url
        The endpoint, with or without /v1. Repeat it for several; each session keeps to one.
    workers
        Processes that send requests, each with whole plays of its own.
    model
        The served model. By default, the one that the endpoint lists; frozen inputs keep their own.
    model_map
        TRACE_MODEL=SERVED_MODEL, which wins over --model.
    endpoint
        Which API synthetic prompts go to.
    prompts
        Send words, or token ids (with --endpoint completions).
    salt
        Repeat an earlier run's bodies byte for byte. By default it is fresh, so the cache starts cold.
    api_key_env
        The variable that holds the API key, in place of DAGREPLAY_API_KEY.
    header
        'Name: value', added to every request.
    extra_body
        A JSON object, added to every synthetic body. A null removes that field, from frozen inputs too.
    session_header
        A further header to carry each session's id, for a router that pins by it.
    fresh_connections
        Open a new connection for every request.
    insecure
        Do not check the server's TLS certificate.
    stall_s
        Time a request out after this long without a byte.
    timeout_s
        Time a request out after this long in all.
    loose_lengths
        Do not fail the run when the server's token counts differ from the trace's.
    body_budget_mb
        Memory for bodies that are built ahead.
    """
    options: dict[str, Any] = keywords(replay, transform, read) | {
        "url": url,
        "model": model,
        "model_map": pairs("--model-map", model_map, "big=llama-70b"),
        "endpoint": endpoint,
        "prompts": prompts,
        "salt": salt,
        "api_key_env": api_key_env,
        "headers": pairs("--header", header, "'X-Team: search'", ":"),
        "extra_body": _json_object(extra_body or "{}"),
        "session_headers": session_header or (),
        "fresh_connections": fresh_connections,
        "insecure": insecure,
        "stall_s": stall_s,
        "timeout_s": timeout_s,
        "loose_lengths": loose_lengths,
        "workers": workers,
        "body_budget_mb": body_budget_mb,
    }
    return show(lambda: dagreplay.run(traces, out, overwrite=overwrite, **options), json=json)


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(
            f"--extra-body is not a JSON object ({error}). Write it like '{{\"temperature\": 0}}'."
        ) from None
