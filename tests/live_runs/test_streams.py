import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from live.protocols import PROTOCOLS
from live.sse import EventParser
from tests.support.scripted import event

PARTS = [
    b"data:",
    b"data: ",
    b"\n",
    b"\r",
    b"\r\n",
    b"\n\n",
    b": ping",
    b"event: error",
    b"[DONE]",
    b"\xef\xbb\xbf",
    b"\xff",
    b"{}",
    b"[" * 9,
]
PARTS += [
    event(choices=[{"delta": {"content": "caf\u00e9\u2028"}}]),
    event(choices=[{"finish_reason": "stop"}]),
    "\u00e9".encode(),
]
FINISH = event(choices=[{"delta": {}, "finish_reason": "stop"}])


def replied(*pieces):
    reply = PROTOCOLS["chat"].reader(keep_output=True)
    for now_ns, piece in enumerate(pieces, 1):
        reply.feed(piece, now_ns)
    reply.end(len(pieces) + 1)
    return reply


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PARTS) | st.binary(max_size=3), max_size=14), st.data())
def test_every_split_of_the_bytes_gives_the_same_result(parts, data):
    whole = b"".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=6)))

    def outcome(pieces):
        parser, reply = EventParser(), replied(*pieces)
        events = [found for piece in pieces for found in parser.feed(piece)] + parser.finish()
        return [(type(found), found) for found in events], reply.fault, reply.output()

    expected = outcome([whole])
    assert outcome([whole[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == expected
    assert outcome([whole[at : at + 1] for at in range(len(whole))]) == expected


def test_line_ends_comments_and_split_data_follow_the_standard():
    assert EventParser().feed(b"\xef\xbb\xbfdata:a\r\r: c\r\n\r\n\ndata: b\ndata:  c\nid: 1\n\n") == [b"a", b"b\n c"]


@pytest.mark.parametrize(
    "output", [{"content": "x"}, {"reasoning": "x"}, {"reasoning_content": "x"}, {"tool_calls": [{"index": 0}]}]
)
def test_the_first_token_is_the_first_output_on_any_channel(output):
    reply = replied(
        event(choices=[{"delta": {"role": "assistant", "content": ""}}]),
        event(choices=[{"delta": output}]),
        FINISH,
        b"data: [DONE]\n\n",
    )
    assert (reply.token_times(), reply.last_event_ns, reply.fault) == ((2, 2, 1), 4, None)


def test_the_last_usage_counts_and_a_missing_cached_count_is_unknown():
    usage = replied(event(usage={"completion_tokens": 1}), event(usage={"completion_tokens": 2}), FINISH).usage
    assert (usage.completion_tokens, usage.cached_prompt_tokens()) == (2, None)


@pytest.mark.parametrize(
    "bad", [b"event: error\n: out of memory\n\n", event(object="error"), event(error="x"), b'data: {"choi']
)
def test_an_error_after_the_finish_reason_still_fails(bad):
    assert replied(FINISH, bad).fault


def test_every_choice_needs_its_finish_reason():
    assert replied(event(choices=[{"index": 1, "delta": {"content": "x"}}]), FINISH).fault


def test_tool_call_fragments_are_joined_by_index():
    def fragment(index, **function):
        return event(choices=[{"delta": {"tool_calls": [{"index": index, "id": "random", "function": function}]}}])

    reply = replied(
        fragment(0, name="ls", arguments='{"a"'), fragment(1, name="cat"), fragment(0, arguments=":1}"), FINISH
    )
    assert reply.output() == '[tool call] ls({"a":1})\n[tool call] cat()'
