"""The proxy with what real agent clients send: other protocols, their own headers, and state left to the server."""

import asyncio
import gzip
import json
import sqlite3
import threading
import zlib
from contextlib import closing
from pathlib import Path

import brotli
import pytest
from aiohttp import web

import dagreplay
from benchmarks.recording import fan_out_prediction
from dagreplay.proxy.compression import zstd
from examples.fan_out_agent import run_agent
from live.protocols import PROTOCOLS
from live.reply import Usage
from tests.recording.wire import ask, connect, frozen_bodies, numbered_replies, request_body, send
from tests.support.processes import started, wait_until
from tests.support.scripted import scripted

BETA = {"anthropic-version": "2026-10-21", "anthropic-beta": "one,two", "OpenAI-Beta": "three"}


@pytest.mark.parametrize(
    ("endpoint", "fields", "added", "headers"),
    [
        ("messages", {"system": [{"type": "text", "text": "Be brief."}]}, {}, ["anthropic-version", "anthropic-beta"]),
        ("responses", {"instructions": "Be brief.", "store": True}, {"store": False}, ["OpenAI-Beta"]),
        ("responses", {"input": "A plain string."}, {"store": False}, ["OpenAI-Beta"]),
    ],
)
def test_a_call_goes_back_to_its_own_path_with_its_version_and_never_its_key(
    monkeypatch, endpoint, fields, added, headers
):
    with scripted(numbered_replies(lambda _: "Same.")) as (url, calls):
        with dagreplay.record(url, "j.db") as proxy:
            ask(proxy.url, endpoint, "hi", headers={**BETA, "x-api-key": "sk-recorded"}, **fields)
        monkeypatch.setenv("DAGREPLAY_API_KEY", "sk-replayed")
        run = dagreplay.run("j.db", "run", url=url)
    recorded, replayed = calls
    assert (replayed.request.path, replayed.body) == (recorded.request.path, recorded.body | {"stream": True, **added})
    sent = replayed.request.headers
    assert {name: sent[name] for name in BETA if name in sent} == {name: BETA[name] for name in headers}
    assert (sent["authorization"], "sk-recorded" in sent.values()) == ("Bearer sk-replayed", False)
    assert (run.records["input_length"][0], run.records["usage_cached_tokens"][0]) == (20, 8)
    assert "1 same" in repr(dagreplay.compare("j.db", run))


@pytest.mark.parametrize("endpoint", ["messages", "responses"])
def test_no_credential_is_stored_even_if_the_reply_echoes_it_and_prompts_are_untouched(endpoint):
    quoted = [{"role": "user", "content": [{"type": "text", "text": "Bearer quoted-token", "api_key": "quoted"}]}]
    schema = {"properties": {"password": {"type": "string"}}}
    tools = [{"name": "mcp__log_in", "input_schema": schema, "parameters": schema}]
    kept = {
        "tools": tools,
        "system": quoted,
        "instructions": "Bearer quoted-token",
        "input": quoted,
        "messages": quoted,
    }
    logins = {
        "tools": [*tools, {"type": "mcp", "headers": {"Authorization": "Bearer secret-tool"}}],
        "mcp_servers": [{"name": "docs", "authorization_token": "secret-server"}],
    }
    echo = numbered_replies(lambda _: "secret-tool secret-server secret-header secret-query")
    with scripted(echo) as (url, _), dagreplay.record(url, "j.db") as proxy:
        path = f"/v1/{endpoint}?key=secret-query"
        assert b"secret-header" in send(proxy.url, json.dumps(kept | logins), {"x-api-key": "secret-header"}, path)[1]
    (body,) = frozen_bodies()
    assert body == kept | {"tools": [*tools, {"type": "mcp", "headers": {}}], "mcp_servers": [{"name": "docs"}]}
    assert b"secret-" not in Path("j.db").read_bytes() + dagreplay.show("j.db", "0").raw_reply


def test_a_changed_protocol_or_version_in_the_journal_is_damage():
    with dagreplay.Journal("j.db") as journal:
        journal.commit("a", "agent", None, request_body("messages", "hi"), endpoint="messages", headers=BETA)
    with closing(sqlite3.connect("j.db")) as database, database:
        database.execute("UPDATE log SET details = replace(details, 'one,two', 'one')")
    with pytest.raises(dagreplay.UnreplayableBranchError, match="does not match its digest"):
        dagreplay.load("j.db")


def test_a_previous_response_id_is_made_whole_even_by_a_later_proxy():
    with scripted(numbered_replies()) as (url, calls):
        with dagreplay.record(url, "j.db") as proxy:
            first = json.loads(ask(proxy.url, "responses", input="one", instructions="Old.")[1])
            second = json.loads(ask(proxy.url, "responses", "two", previous_response_id=first["id"])[1])
        with dagreplay.record(url, "j.db") as proxy:
            ask(proxy.url, "responses", input="three", previous_response_id=second["id"], instructions="New.")
            ask(proxy.url, "responses", input=[{"type": "item_reference", "id": first["output"][0]["id"]}])
        assert calls[2].body["previous_response_id"] == second["id"]
    one, two, three = ({"role": "user", "content": text} for text in ("one", "two", "three"))
    assert frozen_bodies()[1:] == [
        {"model": "served", "input": [one, *first["output"], two]},
        {"model": "served", "input": [one, *first["output"], two, *second["output"], three], "instructions": "New."},
        {"model": "served", "input": first["output"]},
    ]
    requests = dagreplay.load("j.db").graph.plays[0].requests
    assert [[edge.relation for edge in request.edges] for request in requests[:3]] == [[], ["sequence"], ["sequence"]]


def test_a_response_can_be_named_before_its_stream_has_closed():
    writer, may_close = PROTOCOLS["responses"].writer("served"), threading.Event()
    whole = writer.whole("First.", Usage(5, 1))

    async def lingering(call):
        if len(calls) > 1:
            return await numbered_replies()(call)
        response = web.StreamResponse()
        await response.prepare(call.request)
        await response.write(writer.streamed(whole))
        await asyncio.to_thread(may_close.wait, 60)
        return response

    with scripted(lingering) as (url, calls), dagreplay.record(url, "j.db") as proxy, connect(proxy.url) as connection:
        connection.request("POST", "/v1/responses", json.dumps({"input": "one", "stream": True}))
        response = connection.getresponse()
        while b'"type":"response.completed"' not in response.readline():
            pass
        ask(proxy.url, "responses", "two", previous_response_id=whole["id"])
        may_close.set()
        response.read()
    assert len(frozen_bodies()[1]["input"]) == 3
    assert dagreplay.inspect("j.db").edges == {"sequence": 1}


@pytest.mark.parametrize(
    "state",
    [
        {"previous_response_id": "resp_old"},
        {"conversation": "c1"},
        {"input": [{"type": "item_reference"}]},
        {"input": [{"id": "msg_old"}]},
    ],
)
def test_a_call_that_needs_the_servers_memory_is_unreplayable_and_so_is_what_builds_on_it(cli, caplog, state):
    with scripted(numbered_replies()) as (url, calls):
        with dagreplay.record(url, "j.db") as proxy:
            first = json.loads(ask(proxy.url, "responses", "hi", **state)[1])
            ask(proxy.url, "responses", "more", previous_response_id=first["id"])
        result = cli("run", "j.db", "--url", url)
    assert (result.code, len(calls), proxy.counts.unreplayable) == (2, 2, 2)
    assert result.err.count("is unreplayable: its input goes on from") == 2


CODEX_SIDE_CALL = {"x-codex-turn-metadata": json.dumps({"padding": "x" * 20_000, "request_kind": "memory"})}


@pytest.mark.parametrize(
    ("root", "child", "grandchild", "side_call"),
    [
        (
            {"X-Claude-Code-Session-Id": "r"},
            {"X-Claude-Code-Session-Id": "r", "x-claude-code-agent-id": "c"},
            {"X-Claude-Code-Session-Id": "r", "x-claude-code-agent-id": "g", "x-claude-code-parent-agent-id": "c"},
            {"x-claude-code-request-class": "auxiliary"},
        ),
        (
            {"session-id": "r", "thread-id": "r"},
            {"session-id": "r", "thread-id": "c", "x-codex-parent-thread-id": "r"},
            {"session-id": "r", "thread-id": "g", "x-codex-parent-thread-id": "c"},
            CODEX_SIDE_CALL,
        ),
        (
            {"x-session-id": "r"},
            {"x-session-id": "c", "x-parent-session-id": "r"},
            {"x-session-id": "g", "x-parent-session-id": "c"},
            None,
        ),
    ],
    ids=["Claude Code", "Codex", "OpenCode"],
)
def test_a_clients_own_headers_give_the_tree(root, child, grandchild, side_call):
    steps = [root, child, grandchild, child, *([root | side_call] if side_call else []), root]
    with scripted(numbered_replies()) as (url, _), dagreplay.record(url, "j.db") as proxy:
        for number, headers in enumerate(steps):
            assert ask(proxy.url, "messages", f"Unrelated text {number}", headers=headers)[0] == 200
    calls = sorted(dagreplay.show("j.db").calls, key=lambda call: call.start_s)
    waits = [{int(name[-1]): relation for name, relation in call.waits_for.items()} for call in calls]
    assert waits[:4] == [{}, {0: "spawn"}, {1: "spawn"}, {1: "sequence", 2: "join"}]
    assert (waits[-1], {call.play for call in calls}) == ({0: "sequence", 3: "join"}, {"r"})


def test_cache_markers_and_item_ids_do_not_break_a_shared_prefix():
    rules, marker = "Follow the rules. " * 100, {"cache_control": {"type": "ephemeral"}}
    reply = {"role": "assistant", "content": "Reply number 1."}
    with dagreplay.Journal("j.db") as journal:
        marked = [{"role": "user", "content": [{"type": "text", "text": rules, **marker}]}]
        journal.commit("a", "x", None, {"messages": marked}, endpoint="messages", output=reply["content"])
        plain = [{"role": "user", "content": rules}, reply, {"role": "user", "content": "Go on."}]
        journal.commit("b", "x", None, {"messages": plain}, endpoint="messages")
        for name in "cd":
            items = [{"id": name, "role": "user", "content": [{"type": "input_text", "text": rules[::-1]}]}]
            journal.commit(name, name, None, {"input": items}, endpoint="responses")
    assert dagreplay.load("j.db").graph.requests[1].reply_tokens == 4
    assert dagreplay.inspect("j.db").ideal_cache_reuse > 0.45


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress), ("br", brotli.compress)],
)
def test_a_compressed_body_is_recorded_plain_and_forwarded_as_it_came(encoding, compress):
    body = request_body("responses", "hello " * 100)
    packed, headers = compress(json.dumps(body).encode()), {"content-encoding": encoding}
    with scripted(numbered_replies()) as (url, calls), dagreplay.record(url, "j.db") as proxy:
        assert send(proxy.url, packed, headers, "/v1/responses")[0] == 200
    assert (frozen_bodies(), calls[0].body, calls[0].request.content_length) == ([body], body, len(packed))
    with dagreplay.serve(journal="j.db") as playback:
        assert send(playback.url, packed, headers, "/v1/responses")[0] == 200


def test_the_proxy_says_what_it_recorded_and_what_it_did_not():
    async def answer(call):
        is_known = call.request.path == "/v1/messages" and b"fail" not in call.raw
        return await numbered_replies()(call) if is_known else web.Response(status=500)

    with (
        scripted(answer) as (url, _),
        started("record", "--upstream", url, "--journal", "j.db", "--port", 0) as process,
    ):
        proxy_url = process.stdout.readline().strip()
        ask(proxy_url, "messages", "hi", headers={"x-session-id": "s1"})
        ask(proxy_url, "messages", "fail")
        for path in ("/v1/embeddings", "/v1/embeddings", "/v1/messages/count_tokens", "/v1/chat/completions"):
            send(proxy_url, b"{}", path=path)
        send(proxy_url, b"{}", {"content-encoding": "lzma"}, "/v1/responses")
        upgrade = {"connection": "Upgrade", "upgrade": "websocket"}
        assert send(proxy_url, None, upgrade, "/v1/responses", "GET")[0] == 426
        process.terminate()
        said = process.communicate()[1]
    for text in (
        "-0: messages, 20 tokens in, 4 tokens out",
        "-1 failed and will not be replayed: HTTP 500",
        "POST /v1/chat/completions passes unrecorded: its body is empty",
        "its body has the unknown encoding 'lzma'",
        "j.db (1 messages); 1 failed; 1 refused as a WebSocket.",
        "Passed 4 calls unrecorded: 2 to /v1/embeddings, 1 to",
    ):
        assert text in said
    assert (said.count("POST /v1/embeddings"), "count_tokens" in said) == (1, False)


def test_a_proxy_that_recorded_nothing_says_so(caplog, monkeypatch):
    monkeypatch.setattr("dagreplay.support.basics.log.propagate", True)
    with scripted() as (url, _), dagreplay.record(url, "j.db"):
        pass
    assert "Recorded 0 calls" in caplog.text


@pytest.mark.parametrize("endpoint", ["chat", "messages", "responses"])
def test_a_call_that_the_agent_stopped_reading_is_no_failure_and_no_retry(endpoint):
    async def endless(call):
        writer, response = PROTOCOLS[endpoint].writer("served"), web.StreamResponse()
        await response.prepare(call.request)
        await response.write(writer.opening(20) + writer.tokens(" go", 5))
        await asyncio.sleep(60)

    def read_the_beginning(url):
        with connect(url) as connection:
            body = request_body(endpoint, "hi", stream=True, max_tokens=128_000)
            connection.request("POST", f"/v1{PROTOCOLS[endpoint].path}", json.dumps(body))
            with connection.getresponse() as response:
                while b" go" not in response.readline():
                    pass

    with scripted(endless) as (url, _), dagreplay.record(url, "j.db") as proxy:
        for count in (1, 2):
            read_the_beginning(proxy.url)
            wait_until(lambda count=count: proxy.counts.stopped == count)
    trace = dagreplay.load("j.db")
    assert (proxy.counts.failed, trace.notes, [r.output_length for r in trace.graph.requests]) == (0, (), [5, 5])
    with dagreplay.serve(journal="j.db") as playback:
        read_the_beginning(playback.url)
        with pytest.raises(Exception, match="IncompleteRead"):
            ask(playback.url, endpoint, "hi", stream=True, max_tokens=128_000)


def test_a_recorded_fan_out_waits_for_its_slowest_helper_and_not_for_the_recorded_time():
    settings = {"ttft_ms": 30, "itl_ms": 0}
    with dagreplay.serve("fixed", settings=settings) as server, dagreplay.record(server.url, "j.db") as proxy:
        run_agent(f"{proxy.url}/v1", "m")
    overview = dagreplay.inspect("j.db")
    assert (overview.plays, overview.sessions, overview.edges) == (1, 4, {"sequence": 4, "spawn": 3, "join": 3})
    run = dagreplay.simulate("j.db", server="fixed", settings={"ttft_ms": 100_000, "itl_ms": 0})
    assert run.metrics["duration_s"] == pytest.approx(500.2, abs=2)


@pytest.mark.integration
def test_a_recorded_fan_out_predicts_the_agent_on_a_server_ten_times_slower():
    predicted_s, real_s = fan_out_prediction()
    assert predicted_s == pytest.approx(real_s, rel=0.05)


@pytest.mark.parametrize("endpoint", PROTOCOLS)
@pytest.mark.parametrize("stream", [False, True])
def test_half_of_an_emoji_is_recorded_replayed_and_played_back_as_it_was(cli, endpoint, stream):
    async def answer(call):
        response = await numbered_replies(lambda _: "A long enough reply, cut HALF")(call)
        response.body = response.body.replace(b"HALF", rb"\ud83d")
        return response

    texts = ["whole \U0001f600, a path \\ud83d, and cut \ud83d", "\ude00 rest"]
    fields = {"stream": stream, "stop": ["\ud83d"]}
    with scripted(answer) as (url, calls):
        with dagreplay.record(url, "j.db") as proxy:
            reply = ask(proxy.url, endpoint, *texts, **fields)
        assert dagreplay.run("j.db", "run", url=url).exit_code == 0
    history_key = PROTOCOLS[endpoint].history_key
    assert frozen_bodies() == [request_body(endpoint, *texts, **fields)]
    assert calls[1].body[history_key] == calls[0].body[history_key]
    assert dagreplay.show("j.db", "0").output == "A long enough reply, cut \ufffd"
    assert "and cut \ufffd" in cli("show", "j.db", 0).out
    assert json.loads(cli("show", "j.db", 0, "--json").out)["input"]["stop"] == ["\ufffd"]
    assert dagreplay.show("j.db", "0").input == calls[0].body
    with dagreplay.serve(journal="j.db") as playback:
        assert ask(playback.url, endpoint, *texts, **fields) == reply


def test_no_credential_of_a_hosted_tool_is_stored():
    def body(**login):
        policy = {"domain_secrets": [{"domain": "docs.example", "name": "TOKEN", "value": "secret-shell"}]}
        shell = {"type": "shell", "environment": {"network_policy": policy if login else {}}}
        urls = ["https://h/mcp?access_token=secret-url", "https://h/mcp?v=1&searchApiKey=secret-url"]
        remote = [{"type": "mcp", **({"server_url": url} if login else {})} for url in urls]
        found = {"type": "tool_search_output", "tools": [{"type": "mcp", **login}]}
        return {"tools": [shell, *remote], "input": [{"role": "user", "content": "mcp"}, found]}

    echo = numbered_replies(lambda _: "See docs.example: secret-shell secret-found")
    with scripted(echo) as (url, _), dagreplay.record(url, "j.db") as proxy:
        send(proxy.url, json.dumps(body(authorization="secret-found")), path="/v1/responses")
    assert (frozen_bodies(), dagreplay.show("j.db", "0").output) == ([body()], "See docs.example: *** ***")
    assert b"secret-" not in Path("j.db").read_bytes()


def test_a_key_that_a_stream_echoes_in_pieces_is_not_stored():
    async def echo(call):
        writer = PROTOCOLS["chat"].writer("served")
        stream = writer.tokens("sk-first", 1) + writer.tokens("-second", 1) + writer.closing("", Usage())
        return web.Response(body=stream, content_type="text/event-stream")

    with scripted(echo) as (url, _), dagreplay.record(url, "j.db") as proxy:
        ask(proxy.url, "chat", "hi", headers={"authorization": "Bearer sk-first-second"}, stream=True)
    call = dagreplay.show("j.db", "0")
    assert (call.output, call.raw_reply) == ("***", None)


def test_a_placeholder_for_a_key_leaves_replies_as_they_were():
    with scripted(numbered_replies(lambda _: "Ask me anything.")) as (url, _), dagreplay.record(url, "j.db") as proxy:
        _, reply = ask(proxy.url, "chat", "hi", headers={"authorization": "Bearer anything"})
    call = dagreplay.show("j.db", "0")
    assert (call.output, call.raw_reply) == ("Ask me anything.", reply)
