import asyncio
import http.client
import json
import threading
from pathlib import Path

import pytest
from aiohttp import web

import dagreplay
from benchmarks.servers import announcing_server, free_port
from tests.recording.wire import connect, send
from tests.support.processes import COMMAND, wait_until
from tests.support.scripted import scripted, stream_bytes, streamed
from tests.support.traces import FIXTURE, edges_of


def chat(*texts, **fields):
    return json.dumps(
        {"model": "m", "messages": [{"role": "user", "content": text} for text in texts], **fields}
    ).encode()


async def hello(call):
    return streamed("hello", 11, 2)


def shape(path="j.db"):
    """Each call, named by its last message, with the relations that lead to it."""
    graph = dagreplay.load(path).graph

    def name(branch):
        body = json.loads(graph.recorded[branch].body())
        return body["messages"][-1]["content"] if "messages" in body else body["prompt"][-5:]

    return {name(r.id): sorted((name(e.parent), e.relation, e.inferred) for e in r.edges) for r in graph.requests}


def test_bytes_pass_unchanged_and_credentials_are_not_stored():
    body = b'{ "messages" : [ {"content":"caf\\u00e9",  "role":"user"} ], "api_key":"sk-in-body" }'
    with scripted(hello) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        reply = send(proxy.url, body, {"Authorization": "Bearer sk-in-header"}, "/v1/chat/completions?key=sk-in-query")
        assert send(proxy.url, None, path="/v1/models", method="GET") == (200, b'{"data": [{"id": "served"}]}')
        send(proxy.url, b"not recorded", path="/v1/embeddings")
    assert reply == (200, stream_bytes("hello", 11, 2))
    assert [call.raw for call in calls] == [body, b"not recorded"]
    assert (calls[0].request.headers["authorization"], calls[0].request.query["key"]) == (
        "Bearer sk-in-header",
        "sk-in-query",
    )
    assert b"sk-in" not in Path("j.db").read_bytes()
    graph = dagreplay.load("j.db").graph
    ((request,), (call,)) = graph.requests, graph.recorded.values()
    assert (request.input_length, request.output_length, call.output) == (11, 2, "hello")
    assert b'{"content":"caf\\u00e9",  "role":"user"}' in call.body()


def test_the_body_is_stored_before_it_is_forwarded_and_the_reply_is_not_buffered():
    first_byte_read, stored = threading.Event(), []

    async def slow(call):
        stored.append(any(b"needle" in path.read_bytes() for path in Path().glob("j.db-wal")))
        response = web.StreamResponse()
        await response.prepare(call.request)
        await response.write(b": first\n\n")
        assert await asyncio.to_thread(first_byte_read.wait, 60)
        await response.write_eof(stream_bytes())
        return response

    with scripted(slow) as (url, _), dagreplay.record(url, "j.db") as proxy, connect(proxy.url) as connection:
        connection.request("POST", "/v1/chat/completions", chat("needle"))
        response = connection.getresponse()
        assert response.readline() == b": first\n"
        first_byte_read.set()
        assert response.read() == b"\n" + stream_bytes()
    assert (stored, list(shape())) == ([True], ["needle"])


def test_an_unstreamed_reply_is_recorded_with_its_tool_calls():
    async def whole(call):
        message = {"content": None, "tool_calls": [{"id": "x", "function": {"name": "ls", "arguments": "{}"}}]}
        response = web.json_response({"choices": [{"message": message, "finish_reason": "tool_calls"}]})
        response.enable_compression(web.ContentCoding.gzip)
        return response

    with scripted(whole) as (url, _), dagreplay.record(url, "j.db") as proxy:
        send(proxy.url, chat("a"))
    assert [call.output for call in dagreplay.load("j.db").graph.recorded.values()] == ["[tool call] ls({})"]


def test_only_the_successful_attempt_is_replayed():
    async def flaky(call):
        if len(calls) == 2:
            return web.Response(status=429, text="slow down", headers={"retry-after": "1"})
        if len(calls) == 3:
            response = web.StreamResponse()
            await response.prepare(call.request)
            await response.write(b"data: {}\n\n")
            call.request.transport.close()
            return response
        return await hello(call)

    with scripted(flaky) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        send(proxy.url, chat("a"))
        assert send(proxy.url, chat("a", "b")) == (429, b"slow down")
        with pytest.raises(http.client.IncompleteRead):
            send(proxy.url, chat("a", "b"))
        send(proxy.url, chat("a", "b"))
    trace = dagreplay.load("j.db")
    assert (len(trace.graph.requests), shape()) == (2, {"a": [], "b": [("a", "sequence", True)]})
    assert "2 recorded calls failed or never ended, and will not be replayed; the client retried 2" in trace.notes[0]


def test_a_client_that_hangs_up_ends_the_upstream_call_and_is_not_replayed():
    cancelled = []

    async def hang(call):
        if b"hang" not in call.raw:
            return await hello(call)
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(True)

    with scripted(hang) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        with connect(proxy.url) as connection:
            connection.request("POST", "/v1/chat/completions", chat("hang"))
            wait_until(lambda: calls)
        wait_until(lambda: cancelled)
        send(proxy.url, chat("fine"))
    assert list(shape()) == ["fine"]


def test_an_unreachable_upstream_is_a_502():
    with dagreplay.record(f"http://127.0.0.1:{free_port()}", "j.db") as proxy:
        assert send(proxy.url, chat("a"))[0] == 502


def test_shared_prefixes_give_sequences_spawns_and_joins_marked_as_inferred():
    with scripted(hello) as (url, _), dagreplay.record(url, "j.db") as proxy:
        for texts in (
            ["rules", "plan"],
            ["rules", "plan", "x1"],
            ["rules", "plan", "y1"],
            ["rules", "plan", "x1", "x2"],
            ["rules", "other"],
            ["rules", "plan", "sum"],
        ):
            send(proxy.url, chat(*texts))
        for prompt in ("once " * 300 + "first", "once " * 300 + "first" + " more" * 300 + " next"):
            send(proxy.url, json.dumps({"prompt": prompt}), path="/v1/completions")
    assert shape() == {
        "plan": [],
        "x1": [("plan", "spawn", True)],
        "y1": [("plan", "spawn", True)],
        "x2": [("x1", "sequence", True)],
        "sum": [("plan", "sequence", True), ("x2", "join", True), ("y1", "join", True)],
        "other": [],
        "first": [],
        " next": [("first", "sequence", True)],
    }


def test_session_headers_give_declared_edges_with_their_delays():
    command = [*COMMAND, "record", "--journal", "j.db", "--port", 0, "--upstream"]
    with (
        dagreplay.serve("fixed", settings={"itl_ms": 1}) as upstream,
        announcing_server([*command, upstream.url]) as url,
    ):
        dagreplay.run(FIXTURE, "run", url=url, plays=1, time_scale=0.3)
    trace = dagreplay.load("j.db")
    (play,) = [play for play in trace.graph.plays if len(play.requests) > 1]
    declared = sorted(edge.relation for request in play.requests for edge in request.edges if not edge.inferred)
    assert declared == ["sequence"] * 3 + ["spawn"] * 2
    assert edges_of(trace)[play.requests[1].id][0][3] > 0


def test_a_retry_never_displaces_a_sibling_with_the_same_body():
    async def first_fails(call):
        return web.Response(status=429) if len(calls) == 1 else await hello(call)

    with scripted(first_fails) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        for count in "0001":
            send(proxy.url, chat("sample"), {"x-stainless-retry-count": count})
    assert len(dagreplay.load("j.db").graph.requests) == 3


def test_calls_with_one_input_are_told_apart_by_the_reply_that_is_repeated():
    async def numbered(call):
        return streamed(f"reply {len(calls)}")

    with scripted(numbered) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        for texts in (["task"], ["task"], ["task", "reply 1", "go"], ["task", "reply 2", "go"]):
            send(proxy.url, chat(*texts))
    graph = dagreplay.load("j.db").graph
    assert [[graph.recorded[r.id].output for r in play.requests] for play in graph.plays] == [
        ["reply 1", "reply 3"],
        ["reply 2", "reply 4"],
    ]


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/plain", b'\n {"choices":[{"message":{"content":"hello"},"finish_reason":"stop"}]}'),
        ("application/json", stream_bytes("hello", 11, 2)),
    ],
)
def test_a_reply_is_recorded_whatever_its_content_type_says(content_type, body):
    async def mislabelled(call):
        return web.Response(body=body, content_type=content_type)

    with scripted(mislabelled) as (url, _), dagreplay.record(url, "j.db") as proxy:
        send(proxy.url, chat("hi"))
    assert dagreplay.show("j.db", "0").output == "hello"


def test_a_reply_that_the_proxys_own_end_cuts_short_is_not_taken_for_a_short_one():
    async def endless(call):
        response = web.StreamResponse()
        await response.prepare(call.request)
        await response.write(b'data: {"choices":[{"delta":{"content":"Once"}}]}\n\n')
        await asyncio.sleep(60)

    with scripted(endless) as (url, _), dagreplay.record(url, "j.db") as proxy, connect(proxy.url) as connection:
        connection.request("POST", "/v1/chat/completions", chat("hi"))
        with connection.getresponse() as response:
            response.readline()
            proxy.close()
    assert [call.status for call in dagreplay.show("j.db").left_out] == [
        "failed: the proxy was stopped during the call"
    ]
