"""Each recorded input gets its recorded reply. Nothing is invented."""

import asyncio
import json
import shutil
import sqlite3
import time
from contextlib import closing

import pytest
from aiohttp import web

import dagreplay
from live.protocols import PROTOCOLS
from live.reply import Usage
from tests.recording.wire import ask, connect, numbered_replies, request_body, send
from tests.support.processes import started
from tests.support.scripted import scripted
from tests.support.traces import DATA, FIXTURE


def recorded(*questions, answer=None):
    """Each question is the arguments of `ask`, with its fields last."""
    with scripted(answer or numbered_replies()) as (url, _), dagreplay.record(url, "j.db") as proxy:
        return [ask(proxy.url, *arguments, **fields) for *arguments, fields in questions]


def refusal(reply):
    assert reply[0] == 400
    return json.loads(reply[1])["error"]["message"]


def test_every_protocol_gets_its_own_bytes_back_in_any_order():
    questions = [(endpoint, f"{stream}", {"stream": stream}) for endpoint in PROTOCOLS for stream in (False, True)]
    replies = recorded(*questions)
    with dagreplay.serve(journal="j.db") as playback:
        assert [ask(playback.url, *arguments, **fields) for *arguments, fields in questions[::-1]] == replies[::-1]
        assert "whose reply was a stream" in refusal(ask(playback.url, "chat", "True"))
        run = dagreplay.run("j.db", "run", url=playback.url, time_scale=0)
    assert (run.exit_code, playback.counts.answered, playback.counts.refused) == (0, 16, 1)
    assert "8 same" in repr(dagreplay.compare(run))


def test_an_input_that_was_recorded_twice_gets_its_replies_in_turn():
    replies = recorded(("chat", "sample", {}), ("chat", "sample", {}))
    with dagreplay.serve(journal="j.db") as playback:
        assert [ask(playback.url, "chat", "sample") for _ in range(4)] == replies * 2


def test_what_cannot_change_the_reply_may_differ():
    def fields(run):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={run}"}
        return {"system": [billing, {"type": "text", "text": "Be brief."}], "metadata": {"user_id": run}}

    replies = recorded(("messages", "hi", fields("a") | {"temperature": 0}), ("responses", "hi", {"user": "a"}))
    marked = [{"content": [{"text": "hi", "type": "text", "cache_control": {"type": "ephemeral"}}], "role": "user"}]
    with dagreplay.serve(journal="j.db") as playback:
        assert ask(playback.url, "messages", messages=marked, temperature=0.0, top_p=None, **fields("b")) == replies[0]
        assert ask(playback.url, "responses", input="hi", prompt_cache_key="b") == replies[1]


@pytest.mark.parametrize(
    ("endpoint", "texts", "fields", "expected"),
    [
        (
            "chat",
            ["List the files.", "There are 13 files."],
            {},
            "-2, which differs at messages[1].content, character 12",
        ),
        ("chat", ["List the files.", "There are 12 files.", "More"], {}, "-2, which differs at messages[2]: this has"),
        ("chat", ["Count the lines!"], {}, "-1, which differs at messages[0].content, character 16: this has"),
        ("chat", ["Count the lines."], {"model": "other"}, "-1, which differs at model, character 1: this has 'other'"),
        ("chat", ["Count the lines."], {"seed": 1}, "-1, which differs at seed: this has 1, and that had nothing"),
        ("chat", ["Count the lines."], {"tools": [{"name": "ls"}]}, "-1, which differs at tools:"),
        ("messages", ["hi"], {"system": "It is 10:05."}, "-3, which differs at system, character 11"),
        ("completions", ["x" * 2000, "b"], {}, "-4, which differs at prompt, character 2,002"),
        ("responses", ["hi"], {}, "The journal has no responses call"),
        ("chat", [], {}, "The body is empty"),
    ],
)
def test_any_other_input_is_refused_with_where_it_differs_from_the_nearest(endpoint, texts, fields, expected):
    recorded(
        ("chat", "List the files.", {}),
        ("chat", "Count the lines.", {}),
        ("chat", "List the files.", "There are 12 files.", {}),
        ("messages", "hi", {"system": "It is 10:04."}),
        ("completions", "x" * 2000, "a", {}),
    )
    with dagreplay.serve(journal="j.db") as playback:
        assert expected in refusal(ask(playback.url, endpoint, *texts, **fields))


def test_an_agent_that_names_earlier_responses_reruns():
    def agent(url):
        first = json.loads(ask(url, "responses", "one")[1])
        return ask(url, "responses", "two", previous_response_id=first["id"]), ask(
            url, "responses", "x", conversation="c"
        )

    with scripted(numbered_replies()) as (url, _), dagreplay.record(url, "j.db") as proxy:
        replies = agent(proxy.url)
    with dagreplay.serve(journal="j.db") as playback:
        assert agent(playback.url) == replies


def test_a_refusal_is_played_back_unless_a_retry_succeeded():
    async def answer(call):
        seen.append(call)
        fails = b"too long" in call.raw or len(seen) == 1
        return web.Response(status=413 if len(seen) > 1 else 429) if fails else await numbered_replies()(call)

    seen = []
    replies = recorded(("chat", "hi", {}), ("chat", "hi", {}), ("chat", "too long", {}), answer=answer)
    with dagreplay.serve(journal="j.db") as playback:
        assert (ask(playback.url, "chat", "hi"), ask(playback.url, "chat", "too long")[0]) == (replies[1], 413)


def test_the_recorded_pace_is_never_ahead_of_the_recording():
    async def slow(call):
        writer, response = PROTOCOLS["chat"].writer("served"), web.StreamResponse()
        await response.prepare(call.request)
        for piece in (writer.tokens("a", 1), writer.closing("a", Usage(1, 1))):
            await asyncio.sleep(0.15)
            await response.write(piece)
        return response

    ((_, stream),) = recorded(("chat", "hi", {"stream": True}), answer=slow)
    with dagreplay.serve(journal="j.db", pace="recorded") as playback, connect(playback.url) as connection:
        start_s = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", json.dumps(request_body("chat", "hi", stream=True)))
        response = connection.getresponse()
        first, first_s = response.read1(), time.perf_counter() - start_s
        assert first + response.read() == stream != first
        assert (first_s >= 0.149, time.perf_counter() - start_s >= 0.299) == (True, True)


def test_a_framework_can_commit_a_reply_with_tool_calls_and_it_streams_with_the_same_content():
    use = {"type": "tool_use", "id": "t1", "name": "ls", "input": {"path": "."}}
    function = {"name": "ls", "arguments": '{"path":"."}'}
    replies = {
        "chat": {
            "choices": [{"message": {"tool_calls": [{"id": "t1", "function": function}]}, "finish_reason": "stop"}]
        },
        "messages": {
            "type": "message",
            "content": [{"type": "thinking", "thinking": "hm"}, use],
            "stop_reason": "tool_use",
        },
        "responses": {"object": "response", "output": [{"type": "function_call", "call_id": "t1", **function}]},
    }
    with dagreplay.Journal("j.db") as journal:
        for endpoint, reply in replies.items():
            journal.commit(endpoint, endpoint, None, request_body(endpoint, "hi"), endpoint=endpoint, reply=reply)
        journal.commit("bare", "agent", None, request_body("chat", "bare"), output="text")
        with pytest.raises(dagreplay.InputError, match="not a whole, successful chat response"):
            journal.commit("wrong", "agent", None, request_body("chat", "hi"), reply=replies["messages"])
    with dagreplay.serve(journal="j.db") as playback:
        assert "its raw reply was not kept" in refusal(ask(playback.url, "chat", "bare"))
        for endpoint, reply in replies.items():
            assert json.loads(ask(playback.url, endpoint, "hi")[1]) == reply
            reader = PROTOCOLS[endpoint].reader(keep_output=True)
            reader.feed(ask(playback.url, endpoint, "hi", stream=True)[1], 1)
            assert (reader.finished, reader.tool_call_ids()) == (True, ("t1",))
            assert reader.output() == '[tool call] ls({"path":"."})'


def test_a_damaged_reply_is_refused_and_never_sent():
    recorded(("chat", "hi", {}))
    with closing(sqlite3.connect("j.db")) as database, database:
        (body,) = database.execute("SELECT zlib_body FROM replies").fetchone()
        database.execute("UPDATE replies SET zlib_body = ?", (body[:30] + bytes([body[30] ^ 1]) + body[31:],))
    with dagreplay.serve(journal="j.db") as playback:
        assert "the journal is damaged" in refusal(ask(playback.url, "chat", "hi"))


def test_what_cannot_be_played_back_is_refused_at_the_start(cli):
    shutil.copy(next((DATA / "format-1").glob("*.db")), "old.db")
    with dagreplay.Journal("bare.db") as journal:
        journal.commit("a", "agent", None, request_body("chat", "hi"), output="text")
    for arguments, cause in (
        (["--journal", "old.db"], "format 1, which lacks the raw replies"),
        (["--journal", "bare.db"], "lacks the raw replies"),
        (["--journal", FIXTURE], "is not a journal"),
        (["--journal", "absent.db"], "absent.db"),
        (["--journal", "bare.db", "--server", "fixed"], "no server is simulated"),
        (["--pace", "recorded"], "Add --journal"),
    ):
        result = cli("serve", "--port", 0, *arguments)
        assert (result.code, cause in result.err) == (2, True)


def test_the_command_is_loud_about_each_refusal():
    recorded(("chat", "hi", {}))
    with started("serve", "--journal", "j.db", "--port", 0) as process:
        url = process.stdout.readline().strip()
        assert [ask(url, "chat", text)[0] for text in ("hi", "ho")] == [200, 400]
        assert send(url, None, {"upgrade": "websocket"}, "/v1/responses", "GET")[0] == 426
        process.terminate()
        said = process.communicate()[1]
    assert "this has 'ho', and that had 'hi'" in said
    assert "Played back 1 call, and refused 1." in said


def test_a_call_is_played_back_under_whatever_root_it_was_recorded():
    body, path = json.dumps(request_body("chat", "hi")), "/openai/deployments/m/chat/completions?api-version=1"
    with scripted(numbered_replies()) as (url, _), dagreplay.record(url, "j.db") as proxy:
        reply = send(proxy.url, body, path=path)
    with dagreplay.serve(journal="j.db") as playback:
        assert (send(playback.url, body, path=path), reply[0]) == (reply, 200)


def test_every_model_call_that_gets_no_answer_is_counted_as_refused():
    recorded(("chat", "hi", {}))
    with dagreplay.serve(journal="j.db") as playback:
        assert b"has no calls to /v1/embeddings" in send(playback.url, b"{}", path="/v1/embeddings")[1]
        assert "Bad request body" in refusal(send(playback.url, b"{"))
        assert "encoding" in refusal(send(playback.url, b"not packed", {"content-encoding": "gzip"}))
        assert send(playback.url, b"{}", path="/v1/messages/count_tokens")[0] == 404
    assert playback.counts.refused == 3
