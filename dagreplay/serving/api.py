"""The routes and refusals that a simulated server and playback have in common."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

import attrs
import msgspec
from aiohttp import web
from msgspec import Struct

from dagreplay.support.service import MAX_BODY_BYTES
from live.json_text import decode_readable
from live.protocols import PROTOCOLS
from live.protocols.base import WireProtocol

_Body = TypeVar("_Body")


class BadRequestError(Exception):
    """The client gets a 400 with this message, which SDKs show and do not retry."""


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Delivery(Struct):
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


@attrs.frozen
class Asked:
    protocol: WireProtocol
    data: bytes
    model: str | None
    streams: bool
    wants_usage: bool

    @classmethod
    async def of(cls, protocol: WireProtocol, request: web.Request) -> "Asked":
        try:
            data = await request.read()
        except web.RequestPayloadError:
            raise BadRequestError("Bad request body: it is not in the encoding that its headers name.") from None
        read = decoded_body(data, _Delivery)
        wants_usage = bool(read.stream_options and read.stream_options.include_usage)
        return cls(protocol, data, read.model, bool(read.stream), wants_usage)


Answer = Callable[[web.Request, Asked], Awaitable[web.StreamResponse]]


def listing_app(context_tokens_by_model: Mapping[str, int | None]) -> web.Application:
    """Everything but the model calls."""

    async def list_models(_: web.Request) -> web.Response:
        common = {"object": "model", "created": 0, "owned_by": "dagreplay"}
        models = [{"id": name, **common, "max_model_len": limit} for name, limit in context_tokens_by_model.items()]
        return json_response({"object": "list", "data": models})

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/health", list_models)
    for root in ("/v1", ""):
        app.router.add_get(f"{root}/models", list_models)
        app.router.add_get(f"{root}/responses", _refuse_websocket)
    return app


def api_app(answer: Answer, context_tokens_by_model: Mapping[str, int | None]) -> web.Application:
    async def handle(protocol: WireProtocol, request: web.Request) -> web.StreamResponse:
        try:
            return await answer(request, await Asked.of(protocol, request))
        except BadRequestError as error:
            return json_response(protocol.error_body(400, str(error)), 400)

    app = listing_app(context_tokens_by_model)
    for root in ("/v1", ""):
        app.add_routes(web.post(root + protocol.path, partial(handle, protocol)) for protocol in PROTOCOLS.values())
    return app


def decoded_body(data: bytes, kind: type[_Body]) -> _Body:
    try:
        return decode_readable(data, kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequestError(f"Bad request body: {error}") from None


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def _refuse_websocket(_: web.Request) -> web.Response:
    """Only this status makes Codex fall back to HTTP at once."""
    return json_response(PROTOCOLS["responses"].error_body(426, "This server takes no WebSocket. Use HTTP."), 426)
