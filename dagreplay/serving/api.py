"""The routes and refusals that a simulated server and playback have in common."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

import attrs
import msgspec
from aiohttp import web

from dagreplay.support.service import MAX_BODY_BYTES
from live.protocols import PROTOCOLS
from live.protocols.base import WireProtocol


class BadRequestError(Exception):
    """The client gets a 400 with this message, which SDKs show and do not retry."""


@attrs.frozen
class Asked:
    protocol: WireProtocol
    body: dict[str, Any]

    @property
    def model(self) -> str | None:
        return model if isinstance(model := self.body.get("model"), str) else None

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def wants_usage(self) -> bool:
        return isinstance(options := self.body.get("stream_options"), dict) and bool(options.get("include_usage"))


Answer = Callable[[web.Request, Asked], Awaitable[web.StreamResponse]]


def api_app(answer: Answer, context_tokens_by_model: Mapping[str, int | None]) -> web.Application:
    async def list_models(_: web.Request) -> web.Response:
        common = {"object": "model", "created": 0, "owned_by": "dagreplay"}
        models = [{"id": name, **common, "max_model_len": limit} for name, limit in context_tokens_by_model.items()]
        return json_response({"object": "list", "data": models})

    async def handle(protocol: WireProtocol, request: web.Request) -> web.StreamResponse:
        try:
            return await answer(request, Asked(protocol, read_body(await request.read())))
        except BadRequestError as error:
            return json_response(protocol.error_body(400, str(error)), 400)

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_get("/health", list_models)
    for root in ("/v1", ""):
        app.router.add_get(f"{root}/models", list_models)
        app.router.add_get(f"{root}/responses", _refuse_websocket)
        app.add_routes(web.post(root + protocol.path, partial(handle, protocol)) for protocol in PROTOCOLS.values())
    return app


def read_body(data: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadRequestError(f"Bad request body: {error}") from None


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


async def _refuse_websocket(_: web.Request) -> web.Response:
    """Only this status makes Codex fall back to HTTP at once."""
    return json_response(PROTOCOLS["responses"].error_body(426, "This server takes no WebSocket. Use HTTP."), 426)
