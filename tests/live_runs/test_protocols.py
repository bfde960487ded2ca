"""One suite for every wire protocol, and then what is particular to Messages and Responses."""

import json

import pytest
from aiohttp import web

import dagreplay
from live.outputs import render_output, split_output
from live.protocols import PROTOCOLS, protocol_at
from live.protocols.base import named_event
from live.reply import Usage
from tests.support.scripted import scripted
from tests.support.traces import FIXTURE, records_of, row, write_trace

each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS.values(), ids=list(PROTOCOLS))
USAGE = Usage(10, 3, 8)


def read(endpoint, *pieces):
    reply = PROTOCOLS[endpoint].reader(keep_output=True)
    for now_ns, piece in enumerate(pieces, 1):
        reply.feed(piece, now_ns)
    reply.end(len(pieces) + 1)
    return reply


def counts(reply):
    return reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_prompt_tokens()


@each_protocol
def test_a_written_stream_reads_back_however_it_is_split(protocol):
    writer = protocol.writer("m")
    pieces = [writer.opening(10), *(writer.tokens(" é", 1) for _ in range(3)), writer.closing(" é" * 3, USAGE)]
    reply = read(protocol.name, *pieces)
    assert (reply.fault, reply.output(), counts(reply), reply.token_times()) == (None, " é é é", (10, 3, 8), (2, 4, 3))
    by_byte = read(protocol.name, *(bytes([byte]) for byte in b"".join(pieces)))
    assert (by_byte.fault, by_byte.output(), by_byte.streamed_tokens()) == (None, " é é é", 3)
    assert protocol_at(f"/gateway/v1{protocol.path}/") is protocol


@each_protocol
def test_a_whole_reply_reads_the_same_as_its_stream(protocol):
    whole, reply = protocol.writer("m").whole("hi", USAGE), protocol.reader(keep_output=True)
    reply.take_events([json.dumps(whole).encode()], 1)
    for found in (reply, read(protocol.name, protocol.writer("m").streamed(whole))):
        assert (found.finished, found.fault, found.output(), counts(found)) == (True, None, "hi", (10, 3, 8))


@each_protocol
def test_an_error_a_cut_or_nonsense_within_a_200_is_a_failure(protocol):
    writer = protocol.writer("m")
    begun = writer.opening(10) + writer.tokens("x", 2)
    assert "out of memory" in read(protocol.name, begun, writer.failure("out of memory")).fault[1]
    assert read(protocol.name, begun, b"data: {\n\n", writer.closing("xx", USAGE)).fault[0] == "malformed event"
    cut = read(protocol.name, begun)
    assert (bool(cut.fault), cut.output(), cut.usage.completion_tokens) == (True, "xx", None)


@each_protocol
def test_an_empty_delta_is_a_token_unless_usage_says_otherwise(protocol):
    writer = protocol.writer("m")
    pieces = [writer.opening(10), writer.tokens("x", 1), writer.tokens("", 1), writer.tokens("", 1)]
    assert read(protocol.name, *pieces, writer.closing("x", USAGE)).token_times() == (2, 4, 3)
    assert read(protocol.name, *pieces, writer.closing("x", Usage(10, 1))).token_times() == (2, 2, 1)


@each_protocol
@pytest.mark.parametrize("entry", [None, 3, "text", [[]], {}, {"role": [], "content": {"a": 1}, "tool_calls": 7}])
def test_any_json_in_a_history_can_be_read(protocol, entry):
    assert isinstance(protocol.item(entry).text, str)
    json.dumps(protocol.comparable(protocol.history_key, entry))


@pytest.mark.parametrize("endpoint", ["messages", "responses"])
def test_synthetic_load_has_exact_lengths_and_reuse(endpoint):
    with dagreplay.serve(settings={"step.base_ms": 1}) as server:
        run = dagreplay.run(FIXTURE, "run", url=f"{server.url}/v1/{endpoint}", endpoint=endpoint, time_scale=0)
    assert (run.exit_code, bool(dagreplay.verify(run))) == (0, True)
    assert run.records["usage_prompt_tokens"].to_list() == run.records["input_length"].to_list()
    assert sorted(run.records["usage_cached_tokens"]) == [0, 0, *[64] * 7]


def answering(endpoint, output_tokens):
    async def answer(call):
        writer = PROTOCOLS[endpoint].writer("m")
        body = writer.streamed(writer.whole("hi", Usage(None, output_tokens(call.body))))
        return web.Response(body=body, content_type="text/event-stream")

    return answer


@pytest.mark.parametrize(("endpoint", "limit"), [("messages", "max_tokens"), ("responses", "max_output_tokens")])
def test_the_probe_finds_a_server_that_only_caps_the_length(cli, monkeypatch, endpoint, limit):
    monkeypatch.setenv("DAGREPLAY_API_KEY", "sk-live")
    with scripted(answering(endpoint, lambda body: 2)) as (url, calls):
        result = cli("run", write_trace(row("a", output=20)), "--url", url, "--endpoint", endpoint)
    assert (result.code, "cannot be made to give an exact output length" in result.err) == (1, True)
    sent, headers = calls[-1].body, calls[-1].request.headers
    assert (calls[-1].request.path, sent[limit], "stream_options" in sent) == (f"/v1/{endpoint}", 20, False)
    assert headers["authorization"] == "Bearer sk-live"
    if endpoint == "messages":
        assert (headers["x-api-key"], headers["anthropic-version"]) == ("sk-live", "2023-06-01")
    else:
        assert (sent["store"], "x-api-key" in headers) == (False, False)


@pytest.mark.parametrize(
    ("endpoint", "overload"),
    [
        ("messages", named_event("error", error={"type": "overloaded_error", "message": "Overloaded"})),
        ("responses", named_event("error", code="server_is_overloaded", message="Try later")),
        ("responses", named_event("response.failed", response={"error": {"code": "rate_limit_exceeded"}})),
    ],
)
def test_overload_within_a_stream_turns_the_request_away(endpoint, overload):
    async def answer(call):
        return web.Response(body=overload) if call.id else await answering(endpoint, lambda body: 16)(call)

    with scripted(answer) as (url, _):
        dagreplay.run(write_trace(row("a")), "run", url=url, endpoint=endpoint)
    assert (records_of("run")["a"]["status"], records_of("run")["a"]["retry_after_ns"]) == ("error", 0)


def block(index, start, *deltas):
    return [
        named_event("content_block_start", index=index, content_block=start),
        *(named_event("content_block_delta", index=index, delta=delta) for delta in deltas),
        named_event("content_block_stop", index=index),
    ]


def message(*blocks, stop_reason="end_turn", **usage):
    opening = {"input_tokens": 4, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 66, "output_tokens": 1}
    return read(
        "messages",
        named_event("message_start", message={"usage": opening}),
        named_event("ping"),
        *(piece for pieces in blocks for piece in pieces),
        named_event("message_delta", delta={"stop_reason": stop_reason}, usage={"input_tokens": None, **usage}),
        named_event("message_stop"),
    )


ANSWER = block(1, {"type": "text", "text": ""}, *[{"type": "text_delta", "text": "x"}] * 5)
SIGNATURE = {"type": "signature_delta", "signature": "abc"}


def test_a_messages_prompt_includes_the_cache_and_tool_calls_are_output():
    fragments = [{"type": "input_json_delta", "partial_json": text} for text in ("", '{"a"', ": 1}")]
    calls = [block(n, {"type": "tool_use", "id": f"t{n}", "name": "ls", "input": {}}, *fragments * n) for n in (1, 0)]
    reply = message(*calls, stop_reason="tool_use", output_tokens=9)
    assert (reply.fault, counts(reply), reply.token_times()[0]) == (None, (100, 9, 66), 3)
    assert (reply.output(), reply.tool_call_ids()) == ('[tool call] ls({"a": 1})\n[tool call] ls({})', ("t1", "t0"))
    assert message(ANSWER, stop_reason="abort").fault == ("abnormal finish reason", "abort")
    assert message(ANSWER, stop_reason=None).fault


@pytest.mark.parametrize(
    ("thoughts", "details", "streamed_tokens"),
    [
        (0, {"thinking_tokens": 95}, 5),
        (0, None, None),
        (3, None, None),
        (3, {"thinking_tokens": 95}, None),
        (95, None, 100),
    ],
)
def test_thinking_that_was_not_streamed_is_never_divided_by(thoughts, details, streamed_tokens):
    thinking = block(0, {"type": "thinking"}, *[{"type": "thinking_delta", "thinking": "hm"}] * thoughts, SIGNATURE)
    reply = message(thinking, ANSWER, output_tokens=100, output_tokens_details=details)
    assert (reply.streamed_tokens(), reply.token_times()[2], reply.output()) == (streamed_tokens, thoughts + 5, "xxxxx")


def response(*events, last="completed", **fields):
    return read("responses", *events, named_event(f"response.{last}", response={"status": last, **fields}))


TEXT_DELTAS = [named_event("response.output_text.delta", delta="x")] * 5


@pytest.mark.parametrize(
    ("kind", "thoughts", "streamed_tokens"),
    [("reasoning_text", 0, 5), ("reasoning_text", 95, 100), ("reasoning_summary_text", 60, None)],
)
def test_reasoning_that_was_not_streamed_is_never_divided_by(kind, thoughts, streamed_tokens):
    usage = {"output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 95}}
    reply = response(*[named_event(f"response.{kind}.delta", delta="hm")] * thoughts, *TEXT_DELTAS, usage=usage)
    assert (reply.streamed_tokens(), reply.output()) == (streamed_tokens, "xxxxx")


@pytest.mark.parametrize(
    ("last", "reason", "ok"),
    [("incomplete", "max_output_tokens", True), ("incomplete", None, False), ("failed", None, False)],
)
def test_a_response_that_reached_its_limit_is_a_success(last, reason, ok):
    assert (response(*TEXT_DELTAS, last=last, incomplete_details={"reason": reason}).fault is None) == ok


def test_items_that_come_whole_are_one_chunk_even_if_the_last_event_omits_them():
    call = {"type": "function_call", "call_id": "c1", "name": "ls", "arguments": "{}"}
    reply = response(
        named_event("future.event", delta={}), named_event("response.output_item.done", item=call), output=[]
    )
    assert (reply.output(), reply.tool_call_ids(), reply.token_times()) == ("[tool call] ls({})", ("c1",), (2, 2, 1))


@pytest.mark.parametrize(
    ("text", "calls"), [("", [("a", "{\n}")]), ("hi\n", [("a", "(1)"), ("b", "")]), ("[tool call] no call", [])]
)
def test_an_output_splits_into_what_it_was_made_of(text, calls):
    assert split_output(render_output(text, calls)) == (text, calls)


REAL_COUNTS = {
    "vllm-chat": (197, 8, 0),
    "dynamo-chat": (197, 8, 0),
    "vllm-completions": (167, 8, 0),
    "vllm-messages": (197, 8, 192),
    "dynamo-messages": (197, 8, 192),
    "vllm-responses": (197, 16, 192),
    "dynamo-responses": (197, 16, 192),
}


@pytest.mark.parametrize(("name", "expected"), REAL_COUNTS.items())
def test_real_servers_streams_give_their_counts(public_data, name, expected):
    stream = (public_data / f"wire/{name}.txt").read_bytes().replace(b"\r\n", b"\n").partition(b"\n\n")[2]
    reply = read(name.partition("-")[2], stream)
    assert (reply.fault, counts(reply), reply.streamed_tokens()) == (None, expected, expected[1])
    assert reply.output()
