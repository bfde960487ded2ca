"""A real HTTP server whose behaviour a test writes, for what the referee cannot act out."""

import asyncio
import json
from contextlib import contextmanager
from urllib.parse import unquote

import attrs
from aiohttp import web

from dagreplay.support.service import Service


@attrs.frozen
class Call:
    request: web.Request
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def id(self):
        return unquote(self.request.headers.get("x-replay-request-id", "")) or None


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


def stream_bytes(text="hi", prompt_tokens=None, completion_tokens=None):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    ending = event(choices=[], usage=usage) if completion_tokens else b""
    return event(choices=[{"delta": {"content": text}, "finish_reason": "stop"}]) + ending + b"data: [DONE]\n\n"


def streamed(*arguments, **options):
    return web.Response(body=stream_bytes(*arguments, **options), content_type="text/event-stream")


async def exact(call):
    body = call.body
    words = len((body["messages"][0]["content"] if "messages" in body else body["prompt"]).split())
    return streamed("hi", words, body.get("max_tokens") or body.get("max_completion_tokens"))


@contextmanager
def scripted(answer=exact, models=({"id": "served"},), port=0):
    """Yields the server's URL and the list of calls that it has had. `models` may be a status to refuse them with."""
    calls = []

    async def post(request):
        calls.append(Call(request, await request.read()))
        return await answer(calls[-1])

    async def list_models(_):
        return web.Response(status=models) if isinstance(models, int) else web.json_response({"data": list(models)})

    def app():
        made = web.Application(client_max_size=2**26)
        made.add_routes([web.get("/v1/models", list_models), web.post("/{path:.*}", post)])
        return made

    with Service(app, "127.0.0.1", port) as service:
        yield service.url, calls


def paced(*chunks, gap_s=0.01, usage=None):
    """An answer that streams these deltas apart, after a role chunk. Probes get an exact reply."""

    async def answer(call):
        if not call.id:
            return await exact(call)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(call.request)
        await response.write(event(choices=[{"delta": {"role": "assistant", "content": ""}}]))
        for delta in chunks:
            await asyncio.sleep(gap_s)
            await response.write(event(choices=[{"delta": delta}]))
        counts = {"prompt_tokens": 4, "completion_tokens": call.body["max_tokens"], **(usage or {})}
        await response.write_eof(event(choices=[{"delta": {}, "finish_reason": "length"}], usage=counts))
        return response

    return answer
