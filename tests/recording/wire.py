"""Plain HTTP calls, and an upstream that speaks every protocol, for the tests of recording and playback."""

import http.client
import json
from contextlib import closing
from itertools import count

from aiohttp import web

import dagreplay
from live.protocols import PROTOCOLS, protocol_at
from live.reply import Usage


def connect(url):
    return closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60))


def send(url, body, headers=None, path="/v1/chat/completions", method="POST"):
    with connect(url) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.read()


def request_body(endpoint, *texts, **fields):
    history = " ".join(texts) if endpoint == "completions" else [{"role": "user", "content": text} for text in texts]
    return {"model": "served", PROTOCOLS[endpoint].history_key: history, **fields}


def ask(url, endpoint, *texts, headers=None, **fields):
    return send(url, json.dumps(request_body(endpoint, *texts, **fields)), headers, f"/v1{PROTOCOLS[endpoint].path}")


def numbered_replies(text="Reply number {}.".format):
    numbers = count(1)

    async def answer(call):
        writer = protocol_at(call.request.path).writer("served")
        whole = writer.whole(text(next(numbers)), Usage(20, 4, 8))
        if call.raw[:1] == b"{" and call.body.get("stream"):
            return web.Response(body=writer.streamed(whole), content_type="text/event-stream")
        return web.json_response(whole)

    return answer


def frozen_bodies(journal="j.db", **options):
    return [json.loads(call.body()) for call in dagreplay.load(journal, **options).graph.recorded.values()]
