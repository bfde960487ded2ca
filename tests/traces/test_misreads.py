"""Traces and settings that could be taken in more than one way."""

import pytest

import dagreplay
from tests.support.traces import FIXTURE, edge, edges_of, row, shared_blocks, write_lines, write_trace
from tests.traces.samples import SAMPLES, bailian_row, dynamo_event


def turns(*rows):
    lines = [{"session_id": "s", "input_length": n, "output_length": 100, "hash_ids": ids} for n, ids in rows]
    return write_lines("turns.jsonl", lines)


def prompts(trace):
    return [request.input_length for request in trace.graph.requests]


def test_rows_of_only_new_tokens_are_added_up_and_the_summary_says_so():
    path = turns((2048, [1, 2, 3, 4]), (300, [5]), (200, [6]))
    trace = dagreplay.load(path)
    assert prompts(trace) == [2048, 2448, 2748]
    assert (shared_blocks(trace, "row:0", "row:2"), shared_blocks(trace, "row:1", "row:2")) == (4, 4)
    assert [request.reply_tokens for request in trace.graph.requests] == [0, 100, 100]
    assert "only its new tokens" in repr(dagreplay.simulate(trace))
    assert prompts(dagreplay.load(path, mooncake_rows="whole")) == [2048, 300, 200]


@pytest.mark.parametrize(("scale", "expected"), [(1, [0, 100, 100]), (0.333, [0, 33, 33]), (0.0001, [0, 0, 0])])
def test_convert_keeps_how_much_of_a_reply_the_next_prompt_repeats(scale, expected):
    path = dagreplay.convert(turns((2048, [1, 2, 3, 4]), (300, [5]), (200, [6])), "v2.jsonl", token_scale=scale)
    assert [request.reply_tokens for request in dagreplay.load(path).graph.requests] == expected
    assert path.read_text().count("reply_tokens") == sum(map(bool, expected))


@pytest.mark.parametrize("rows", [[(600, [1, 2]), (700, [1, 3])], [(100, [1]), (700, [2, 3])]])
def test_whole_prompts_stay_whole_unless_the_option_says_otherwise(rows):
    assert prompts(dagreplay.load(turns(*rows))) == [rows[0][0], 700]
    assert prompts(dagreplay.load(turns(*rows), mooncake_rows="new")) == [rows[0][0], rows[0][0] + 800]


def test_a_trace_from_aiperfs_generator_has_its_true_size(public_data):
    assert dagreplay.inspect(public_data / "faults/aiperf-agentic-code.jsonl").input_tokens == 50_935_883


@pytest.mark.parametrize(("first", "gap", "doubted"), [(0, 0.25, True), (1.7e9, 30, True), (0, 250, False)])
def test_timestamps_that_look_like_seconds_are_questioned(cli, first, gap, doubted):
    rows = [{"timestamp": first + n * gap, "input_length": 9, "output_length": 1, "hash_ids": [n]} for n in range(41)]
    path = write_lines("arrivals.jsonl", rows)
    assert ("--timestamp-unit s" in cli("simulate", path).out) == doubted
    told = dagreplay.inspect(path, timestamp_unit="s")
    assert (told.shortest_duration_s, told.notes) == (pytest.approx(40 * gap), [])


def journal_with_child(joined="work"):
    with dagreplay.Journal("agent.db") as journal:
        for branch, agent, parent, start_s, end_s, after in (
            ("ask", "main", None, 0, 1, ()),
            ("work", "child", "main", 1, 61, ()),
            ("resume", "main", None, 61.5, 62, joined),
        ):
            inputs = {"messages": [{"role": "user", "content": branch}]}
            journal.commit(branch, agent, parent, inputs, started_s=start_s, ended_s=end_s, after=after)
    return "agent.db", {}


def dynamo_with_child():
    events = (
        dynamo_event("ask", 0, 0, "m"),
        dynamo_event("work", 0, 60_000, "c", "m"),
        dynamo_event("resume", 60_500, 1, "m"),
    )
    return write_lines("capture.jsonl", events), {}


def weka_with_child():
    def call(start_s, took_s, ids):
        return {"type": "n", "t": start_s, "model": "m", "in": 4, "out": 1, "hash_ids": ids, "api_time": took_s}

    child = {"type": "subagent", "t": 1, "agent_id": "c", "subagent_type": "x", "status": "completed"}
    requests = [call(0, 1, [1]), {**child, "requests": [call(1, 60, [9])]}, call(61.5, 1, [1, 2])]
    play = {"id": "p", "block_size": 4, "hash_id_scope": "local", "requests": requests}
    return write_lines("play.json", [play]), {"floors": "roots"}


@pytest.mark.parametrize("recording", [journal_with_child, dynamo_with_child, weka_with_child])
def test_the_wait_for_a_child_is_no_delay(recording):
    path, options = recording()
    fast = dagreplay.simulate(path, server="fixed", **options)
    assert fast.metrics["duration_s"] == pytest.approx(0.55, abs=0.02)
    assert dagreplay.explain(fast).facts["parts_ns"]["tool_delay"] == 500_000_000
    assert dagreplay.simulate(path, server="recorded", **options).metrics["duration_s"] > 60.5


@pytest.mark.parametrize(
    ("durations", "floors", "delay_ms"), [(True, "all", 60_500), (False, "roots", 60_500), (True, "roots", 500)]
)
def test_authored_delays_stay_unless_durations_and_floors_roots_say_otherwise(durations, floors, delay_ms):
    rows = [
        row("ask", recorded_api_time_ms=0 if durations else None),
        row("work", edge("ask", 0, "spawn"), session="c", recorded_api_time_ms=60_000 if durations else None),
        row("resume", edge("ask", 60_500), edge("work", 500, "join")),
    ]
    edges = edges_of(dagreplay.load(write_trace(*rows), floors=floors))["resume"]
    assert edges == [("ask", "sequence", "completion", delay_ms), ("work", "join", "completion", 500)]


def test_a_preset_keeps_its_memory_in_blocks_of_any_size():
    def kv_tokens(**settings):
        server = dagreplay.simulate(FIXTURE, server="llama-3.1-8b-h100", settings=settings).manifest.server
        return server["kv_blocks"] * server["block_tokens"]

    assert kv_tokens(block_tokens=16) == kv_tokens()
    assert kv_tokens(block_tokens=16, kv_blocks=100) == 1600


@pytest.mark.parametrize("lanes", [None, 1])
def test_a_trace_without_arrival_times_opens_the_summary_with_that(lanes):
    path = write_lines("plays.jsonl", SAMPLES["applied compute"] * 2)
    first_line = repr(dagreplay.simulate(path, lanes=lanes)).splitlines()[0]
    assert ("no arrival times" in first_line and "--lanes" in first_line) == (lanes is None)


def test_compare_shows_the_settings_that_were_in_effect():
    trace = dagreplay.example_trace(2).transform(max_idle_s=3)
    first, second = dagreplay.simulate(trace), dagreplay.simulate(trace, time_scale=0.5)
    assert dagreplay.compare(first, second).to_dict()["settings"] == {"time_scale": {"a": None, "b": 0.5}}
    assert dagreplay.compare(second, dagreplay.simulate(first.trace, time_scale=2)).to_dict()["settings"] == {
        "time_scale": {"a": 0.5, "b": 2}
    }
    assert dagreplay.compare(first, dagreplay.simulate(dagreplay.convert(trace, "t.jsonl"))).to_dict()["settings"] == {}


def test_a_child_that_no_commit_waits_for_is_pointed_out():
    assert "`after`" in repr(dagreplay.simulate(journal_with_child(joined=())[0]))


def test_bailian_with_null_for_a_roots_parent_is_not_taken_for_mooncake():
    rows = [bailian_row(0, None, 0, [1, 2]), bailian_row(1, 0, 2.5, [1, 2, 3])]
    trace = dagreplay.load(write_lines("rows", rows), block_size=16)
    assert (trace.sources[0].format, trace.graph.requests[1].not_before_ns) == ("Bailian", 2_500_000_000)
