"""`serve`: the HTTP side. A word of a prompt counts as one token, and replies run to their limit."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from dagreplay.server_files.loading import ServerLike, Settings, load_scenario
from dagreplay.serving.paced_model import Generation, PacedModel
from dagreplay.support.service import MAX_BODY_BYTES, Service, error_response
from graphcore.errors import InputError
from graphcore.limits import MAX_TOKENS
from live.address import PATHS
from live.headers import REQUEST_ID, SESSION
from sim.config import Batching, Recorded
from sim.scenario import Scenario

MODEL_NAME = "simulated"
_DEFAULT_OUTPUT_TOKENS = 16
_TOKEN_TEXT = " word"
_TOKENS_PER_WRITE = 1024
_Limit = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Body(Struct):
    model: str = MODEL_NAME
    messages: list[_Message] = []
    prompt: str | list[int] = ""
    max_tokens: _Limit | None = None
    max_completion_tokens: _Limit | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def tokens(self, *, chat: bool) -> Sequence[object]:
        if not chat:
            return self.prompt.split() if isinstance(self.prompt, str) else self.prompt
        contents = (message.content or "" for message in self.messages)
        return " ".join(c if isinstance(c, str) else " ".join(part.text for part in c) for c in contents).split()


def serve(
    server: ServerLike = None, *, settings: Settings | None = None, host: str = "127.0.0.1", port: int = 0
) -> Service:
    """Start a simulated server, as `simulate` takes it, behind an OpenAI-compatible endpoint at the result's `url`."""
    scenario = load_scenario(server, settings)
    if isinstance(scenario.config, Recorded):
        raise InputError("The recorded model takes its times from a trace, and serve has none. Use another model.")
    return Service(lambda: _Endpoint(scenario).app(), host, port)


class _Endpoint:
    def __init__(self, scenario: Scenario) -> None:
        self._model = PacedModel(scenario)
        self._limit = scenario.config.largest_request_tokens if isinstance(scenario.config, Batching) else None

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.add_routes(web.get(path, self._list_models) for path in ("/v1/models", "/health"))
        app.add_routes(web.post(f"/v1{path}", self._complete) for path in PATHS.values())
        return app

    async def _list_models(self, _: web.Request) -> web.Response:
        model = {
            "id": MODEL_NAME,
            "object": "model",
            "created": 0,
            "owned_by": "dagreplay",
            "max_model_len": self._limit,
        }
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        chat = request.path.endswith(PATHS["chat"])
        try:
            body = msgspec.json.decode(await request.read(), type=_Body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return error_response(400, f"Bad request body: {error}")
        prompt, output = body.tokens(chat=chat), body.max_completion_tokens or body.max_tokens or _DEFAULT_OUTPUT_TOKENS
        if not prompt:
            return error_response(400, f"The request has no {'messages' if chat else 'prompt'}.")
        if self._limit and len(prompt) + output > self._limit:
            return error_response(400, f"The request needs {len(prompt) + output} tokens; the limit is {self._limit}.")
        request_id = unquote(request.headers.get(REQUEST_ID, ""))
        generation = self._model.submit(request_id, request.headers.get(SESSION), body.model, prompt, output)
        wire = _Wire(body, chat)
        return await (wire.stream(request, generation) if body.stream else wire.whole(generation))


class _Wire:
    def __init__(self, body: _Body, chat: bool) -> None:
        self._chat = chat
        self._wants_usage = bool(body.stream_options and body.stream_options.include_usage)
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if chat else "text_completion"
        self._head = {"id": "simulated", "object": kind, "created": int(time.time()), "model": body.model}

    async def whole(self, generation: Generation) -> web.Response:
        while not generation.over:
            await generation.changed.wait()
            generation.changed.clear()
        if generation.record.error:
            return error_response(500, generation.record.error)
        choices = self._choices("message", _TOKEN_TEXT * generation.tokens, "length")
        return web.json_response({**self._head, "choices": choices, "usage": _usage(generation)})

    async def stream(self, request: web.Request, generation: Generation) -> web.StreamResponse:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        token, sent = self._event(choices=self._choices("delta", _TOKEN_TEXT, None)), 0
        with suppress(ConnectionError):
            await response.prepare(request)
            while not generation.over or sent < generation.tokens:
                if sent == generation.tokens:
                    await generation.changed.wait()
                    generation.changed.clear()
                due = min(_TOKENS_PER_WRITE, generation.tokens - sent)
                sent += due
                await response.write(token * due)
            if generation.record.error:
                ending = self._event(error={"message": generation.record.error})
            else:
                ending = self._event(choices=self._choices("delta", "", "length"))
                ending += self._event(choices=[], usage=_usage(generation)) if self._wants_usage else b""
            await response.write_eof(ending + b"data: [DONE]\n\n")
        return response

    def _choices(self, key: str, text: str, finish_reason: str | None) -> list[dict[str, Any]]:
        output = {key: {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return [{"index": 0, **output, "finish_reason": finish_reason}]

    def _event(self, **fields: object) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(self._head | fields)


def _usage(generation: Generation) -> dict[str, object]:
    prompt, cached = generation.record.usage_prompt_tokens or 0, generation.record.usage_cached_tokens
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generation.tokens,
        "total_tokens": prompt + generation.tokens,
        **details,
    }
