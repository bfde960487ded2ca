"""`serve` for a simulated server: the HTTP side. A word of a prompt is one token, and replies run to their limit."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from aiohttp import web
from msgspec import Meta

from dagreplay.server_files.loading import ServerLike, Settings, load_scenario
from dagreplay.serving.api import Asked, BadRequestError, api_app, decoded_body, json_response
from dagreplay.serving.paced_model import Generation, PacedModel
from dagreplay.serving.playback import Playback, PlaybackOptions
from dagreplay.serving.stored_responses import StoredResponses
from dagreplay.support.keywords import with_keywords
from dagreplay.support.service import Service
from graphcore.errors import InputError
from graphcore.limits import MAX_TOKENS
from graphcore.wording import option
from live.headers import REQUEST_ID, SESSION
from live.protocols import PROTOCOLS
from live.protocols.base import ReplyWriter, WireProtocol
from live.protocols.items import text_of
from live.reply import Usage
from sim.config import Batching, Recorded
from sim.scenario import Scenario

MODEL_NAME = "simulated"
_DEFAULT_OUTPUT_TOKENS = 16
_TOKEN_TEXT = " word"
_TOKENS_PER_WRITE = 1024
_Limit = Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None


@with_keywords
def serve(
    server: ServerLike = None,
    *,
    settings: Settings | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    playback: PlaybackOptions,
) -> Service:
    """Start a simulated server, as `simulate` takes it, behind OpenAI's and Anthropic's APIs at the result's `url`.

    With `journal`, it plays that recording back instead.
    """
    if playback.journal is not None:
        if server is not None or settings:
            raise InputError(
                f"{option('journal')} plays a recording back, so no server is simulated. Drop one of them."
            )
        return Playback(playback.journal, playback.pace, host, port)
    if playback.pace != "instant":
        raise InputError(f"{option('pace')} applies to playback. Add {option('journal')}.")
    scenario = load_scenario(server, settings)
    if isinstance(scenario.config, Recorded):
        raise InputError("The recorded model takes its times from a trace, and serve has none. Use another model.")
    return Service(lambda: _Endpoint(scenario).app(), host, port)


class _Endpoint:
    def __init__(self, scenario: Scenario) -> None:
        self._model = PacedModel(scenario)
        self._stored = StoredResponses()
        self._batching = scenario.config if isinstance(scenario.config, Batching) else None
        self._limit = self._batching.largest_request_tokens if self._batching else None

    def app(self) -> web.Application:
        app = api_app(self._complete, {MODEL_NAME: self._limit})
        app.router.add_post("/v1/messages/count_tokens", partial(_count_tokens, PROTOCOLS["messages"]))
        app.router.add_get("/metrics", self._metrics)
        return app

    async def _metrics(self, _: web.Request) -> web.Response:
        return web.Response(text=await self._model.metrics_text())

    async def _complete(self, request: web.Request, asked: Asked) -> web.StreamResponse:
        protocol, body = asked.protocol, decoded_body(self._stored.made_whole(asked).data, dict[str, Any])
        prompt, output = _prompt_tokens(protocol, body), _output_tokens(protocol, body)
        if not prompt:
            raise BadRequestError(f"The request has no {protocol.history_key}.")
        if self._limit and len(prompt) + output > self._limit:
            raise BadRequestError(f"The request needs {len(prompt) + output} tokens; the limit is {self._limit}.")
        request_id, model = unquote(request.headers.get(REQUEST_ID, "")), asked.model or MODEL_NAME
        generation = self._model.submit(request_id, request.headers.get(SESSION), model, prompt, output)
        writer = protocol.writer(model, wants_usage=asked.wants_usage)
        if protocol.name == "responses" and body.get("store") is not False:
            self._stored.keep(body, writer.whole(_TOKEN_TEXT * output, Usage()))
        try:
            if asked.streams:
                return await _stream(request, writer, generation, len(prompt))
            while not generation.over:
                await generation.changed.wait()
                generation.changed.clear()
        finally:
            self._model.abandon(generation)
        if generation.record.error:
            return json_response(protocol.error_body(500, generation.record.error), 500)
        return json_response(writer.whole(_TOKEN_TEXT * generation.tokens, _usage(generation)))


def _prompt_tokens(protocol: WireProtocol, body: dict[str, Any]) -> Sequence[object]:
    history = body.get(protocol.history_key) or []
    try:
        if protocol.name == "completions":
            return history.split() if isinstance(history, str) else msgspec.convert(history, list[int])
        entries = [history] if isinstance(history, str) else msgspec.convert(history, list[dict[str, Any]])
    except msgspec.ValidationError as error:
        raise BadRequestError(f"Bad {protocol.history_key}: {error}") from None
    system = [text_of(body.get(key)) for key in protocol.preamble_keys if key != "tools" and entries]
    return " ".join([*system, *(protocol.item(entry).text for entry in entries)]).split()


def _output_tokens(protocol: WireProtocol, body: dict[str, Any]) -> int:
    for key in protocol.limit_keys:
        try:
            if limit := msgspec.convert(body.get(key), _Limit):
                return int(limit)
        except msgspec.ValidationError as error:
            raise BadRequestError(f"Bad {key}: {error}") from None
    return _DEFAULT_OUTPUT_TOKENS


async def _count_tokens(protocol: WireProtocol, request: web.Request) -> web.Response:
    try:
        body = decoded_body(await request.read(), dict[str, Any])
        return json_response({"input_tokens": len(_prompt_tokens(protocol, body))})
    except BadRequestError as error:
        return json_response(protocol.error_body(400, str(error)), 400)


async def _stream(
    request: web.Request, writer: ReplyWriter, generation: Generation, prompt_tokens: int
) -> web.StreamResponse:
    response, sent = web.StreamResponse(headers={"content-type": "text/event-stream"}), 0
    with suppress(ConnectionError):
        await response.prepare(request)
        if opening := writer.opening(prompt_tokens):
            await response.write(opening)
        while not generation.over or sent < generation.tokens:
            if sent == generation.tokens:
                await generation.changed.wait()
                generation.changed.clear()
            due = min(_TOKENS_PER_WRITE, generation.tokens - sent)
            sent += due
            await response.write(writer.tokens(_TOKEN_TEXT, due))
        if error := generation.record.error:
            await response.write_eof(writer.failure(error))
        else:
            await response.write_eof(writer.closing(_TOKEN_TEXT * sent, _usage(generation)))
    return response


def _usage(generation: Generation) -> Usage:
    return Usage(generation.record.usage_prompt_tokens, generation.tokens, generation.record.usage_cached_tokens)
