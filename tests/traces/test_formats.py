import pytest

import dagreplay
from tests.support.traces import MS, edges_of, shared_blocks, write_lines
from tests.traces.samples import SAMPLES, bailian_row, dynamo_event, tracelab_round


def load(lines, **options):
    return dagreplay.load(write_lines("trace", lines), **options)


def floors_ms(trace):
    return [request.not_before_ns / MS for request in trace.graph.requests]


def test_mooncake_turns_wait_for_the_previous_one_and_plays_keep_file_order():
    trace = load(SAMPLES["mooncake"])
    assert [play.id for play in trace.graph.plays] == ["s", "row:1"]
    assert edges_of(trace)["row:2"] == [("row:0", "sequence", "completion", 40)]
    assert floors_ms(trace) == [1000, 1200, 900]


def test_null_and_extra_fields_do_not_change_the_format():
    extra = {
        "wait_for": None,
        "tool_wait_ms": 0,
        "agent_id": "x",
        "chat_id": 1,
        "turns": 2,
        "metrics": {},
        "event_type": "call",
    }
    trace = load([{**line, **extra, "request_id": name} for name, line in zip("abc", SAMPLES["mooncake"], strict=True)])
    assert edges_of(trace)["c"] == [("a", "sequence", "completion", 40)]


def test_a_lone_request_is_not_part_of_a_session_that_has_its_name():
    lengths = {"input_length": 9, "output_length": 3, "hash_ids": [1]}
    assert len(load([{"request_id": 1, **lengths}, {"request_id": 2, "session_id": 1, **lengths}]).graph.plays) == 2


def test_block_size_is_an_option_for_headerless_files():
    assert (
        load([{"input_length": 128, "output_length": 1, "hash_ids": [1, 2]}], block_size=64).graph.prompts.block_tokens
        == 64
    )


def test_v1_adds_its_two_delays_and_each_component_is_a_play():
    trace = load(SAMPLES["v1"])
    assert [[request.id for request in play.requests] for play in trace.graph.plays] == [["lone"], ["a", "b", "c"]]
    assert edges_of(trace)["b"] == [("a", "sequence", "completion", 25)]
    assert [item[1] for item in edges_of(trace)["c"]] == ["join", "join"]
    assert (floors_ms(trace), shared_blocks(trace, "c", "lone")) == ([50, 100, 0, 0], 0)


def test_applied_compute_prompts_grow_by_reply_and_tool_output():
    trace = load(SAMPLES["applied compute"] * 2)
    assert [(r.input_length, r.output_length) for r in trace.graph.plays[0].requests] == [(100, 20), (150, 7)]
    assert edges_of(trace)["play:0:1"] == [("play:0:0", "sequence", "completion", 500)]
    assert (shared_blocks(trace, "play:0:0", "play:0:1"), shared_blocks(trace, "play:0:0", "play:1:0")) == (1, 0)


def test_dynamo_files_merge_share_their_ids_and_link_children_by_time():
    trace = dagreplay.load([write_lines("one", SAMPLES["dynamo"][1:]), write_lines("two", SAMPLES["dynamo"][:1])])
    assert edges_of(trace) == {
        "p1": [],
        "c1": [("p1", "spawn", "dispatch", 150)],
        "p2": [("c1", "join", "completion", 50), ("p1", "sequence", "completion", 50)],
    }
    assert shared_blocks(trace, "p1", "c1") == 1


def test_dynamo_overlaps_and_absent_parents_are_accepted_and_reported():
    trace = load(
        [dynamo_event("a", 0, 100, "s"), dynamo_event("b", 50, 100, "s"), dynamo_event("c", 70, 1, "t", "gone")]
    )
    assert edges_of(trace) == {"a": [], "b": [("a", "sequence", "completion", 0)], "c": []}
    assert ("overlap" in trace.notes[0], "absent" in trace.notes[1], floors_ms(trace)) == (True, True, [0, 0, 70])


def test_a_claude_tool_event_overrides_what_the_times_suggest():
    claude = {"source_request_id": "p1", "execution_mode": "background", "child_session_id": "c"}
    tool = {**dynamo_event("x", 0, 0, "p"), "event_type": "tool_end", "request": None, "tool": {"claude": claude}}
    edges = edges_of(load([*SAMPLES["dynamo"], dynamo_event("p1b", 1120, 5, "p"), tool]))
    assert (edges["c1"], len(edges["p2"])) == ([("p1", "spawn", "dispatch", 150)], 1)


def test_dynamo_requests_without_context_are_independent_even_among_those_with_one():
    plain = [dynamo_event("a", 1_779_163_048_815, 1), dynamo_event("b", 1_779_163_048_816, 1)]
    assert floors_ms(load(plain)) == [0, 1]
    mixed = load([*plain, *(dynamo_event(name, 1_779_163_048_900, 0, "a") for name in "cd")])
    assert [[request.id for request in play.requests] for play in mixed.graph.plays] == [["a"], ["b"], ["c", "d"]]
    assert len({play.id for play in mixed.graph.plays}) == 3


def test_the_keys_that_dynamo_writes_draw_no_note():
    event = dynamo_event("a", 0, 1, "s")
    event["agent_context"] |= {"session_final": True, "input_trigger": "tool_result"}
    event["request"] |= {"finish_reason_metadata": {"finish_reason": "stop"}, "kv_transfer_estimated_latency_ms": 1}
    assert load([event]).notes == ()


def turns_of(trace):
    return [(r.input_length, [e.delay_ns / MS for e in r.edges], r.recorded_ns / MS) for r in trace.graph.requests]


def test_tracelab_rounds_run_from_their_last_input_to_their_last_output():
    trace = load(SAMPLES["tracelab"])
    assert turns_of(trace) == [(700, [], 2000), (900, [3000], 2000), (100, [], 2000)]
    assert floors_ms(trace) == [0, 0, 4000]


def test_tracelab_takes_a_much_shorter_prompt_as_a_compaction_and_survives_gaps_in_its_rows():
    trace = load(
        [
            tracelab_round(0, 6400, ("user_message", 0), ("text", 1), cached=5000),
            tracelab_round(1, 6000, ("text", 4), cached=64),
            tracelab_round(2, 0),
            tracelab_round(3, 2000, cached=640),
        ]
    )
    first, second, third = (request.id for request in trace.graph.requests)
    assert (shared_blocks(trace, first, second), shared_blocks(trace, second, third)) == (93, 10)
    assert turns_of(trace) == [(6400, [], 1000), (6000, [0], 3000), (2000, [0], 0)]
    assert ("1 row" in trace.doubts[0], "2 requests" in trace.doubts[1]) == (True, True)


def test_bailian_turns_wait_for_their_parent_and_for_their_time_in_seconds():
    trace = load([*SAMPLES["bailian"], bailian_row(3, 0, 10, [1, 6]), bailian_row(4, 99, 11, [8])])
    assert [[r.session_id for r in play.requests] for play in trace.graph.plays] == [
        ["chat:0", "chat:0", "chat:3"],
        ["chat:1"],
        ["chat:4"],
    ]
    assert edges_of(trace)["chat:2"] == [("chat:0", "sequence", "completion", 0)]
    assert (floors_ms(trace), shared_blocks(trace, "chat:1", "chat:2")) == ([500, 9250, 10_000, 1000, 11_000], 1)
    assert "not in the file for 1 row" in trace.doubts[0]


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("dynamo", (17, 2, 3)),
        ("applied-compute", (39, 4, 0)),
        ("mooncake", (12_031, 12_031, 0)),
        ("weka/traces", (817, 12, 22)),
    ],
)
def test_public_traces_simulate_and_verify_on_the_default_preset(public_data, name, shape):
    run = dagreplay.simulate(public_data / name, "run")
    assert (run.counts["ok"], len(run.graph.plays), run.counts["children_completed"]) == shape
    assert dagreplay.verify(run)
