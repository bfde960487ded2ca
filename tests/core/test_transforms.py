import pytest

import dagreplay
from tests.support.traces import FIXTURE, MS, edge, edges_of, row, shared_blocks, write_trace


def floors_ms(trace):
    return {request.id: request.not_before_ns / MS for request in trace.graph.requests}


def test_plays_keeps_the_first_in_play_order_not_file_order():
    trace = dagreplay.load(write_trace(row("late", play="b"), row("early", play="a")), plays=1)
    assert list(floors_ms(trace)) == ["early"]


def test_token_scale_keeps_zero_outputs_and_the_shape_of_sharing():
    rows = (
        row("a", ids=range(100), tokens=6400, output=0),
        row("b", ids=[*range(50), *range(200, 250)], tokens=6390, output=3),
    )
    trace = dagreplay.load(write_trace(*rows, block_size=64), token_scale=0.1)
    assert [(r.input_length, r.output_length) for r in trace.graph.requests] == [(640, 0), (639, 1)]
    assert 320 - 6 <= shared_blocks(trace, "a", "b") * trace.graph.prompts.block_tokens <= 320


def test_max_context_drops_dependants_and_says_what_was_lost():
    rows = (
        row("a"),
        row("big", edge("a"), ids=[1, 2, 3]),
        row("after", edge("big")),
        row("lost", play="q", ids=[4, 5, 6]),
    )
    trace = dagreplay.load(write_trace(*rows), max_context=12)
    assert list(floors_ms(trace)) == ["a"]
    assert "3 of 4 requests: 1 of 2 plays are lost and 1 are cut short" in trace.notes[0]


def test_max_idle_shortens_only_stretches_in_which_nothing_runs():
    rows = (
        row("a", recorded_api_time_ms=1000),
        row("child", edge("a", 0, "spawn", "dispatch"), session="c", recorded_api_time_ms=20_000),
        row("b", edge("a", 59_000), floor=60_000, recorded_api_time_ms=1000),
    )
    trace = dagreplay.load(write_trace(*rows), max_idle_s=2)
    assert floors_ms(trace)["b"] == 22_000
    assert edges_of(trace)["b"] == [("a", "sequence", "completion", 21_000)]


def test_max_idle_without_durations_caps_delays_and_gaps_between_floors():
    trace = dagreplay.load(
        write_trace(row("a", floor=5), row("b", edge("a", 9000), floor=505), row("c", floor=9000)), max_idle_s=1
    )
    assert floors_ms(trace) == {"a": 5, "b": 505, "c": 1505}
    assert edges_of(trace)["b"][0][3] == 1000


def test_time_scale_zero_leaves_only_the_order():
    trace = dagreplay.load(FIXTURE, time_scale=0)
    assert dagreplay.inspect(trace).shortest_duration_s == 0
    assert sum(map(len, edges_of(trace).values())) == 9


def test_floors_roots_lets_a_faster_server_finish_sooner():
    trace = write_trace(row("a"), row("b", edge("a", 10), floor=5000))
    assert [dagreplay.inspect(trace, floors=floors).shortest_duration_s for floors in ("all", "roots")] == [5, 0.01]


def test_copies_share_no_id_and_no_block_even_when_copied_again():
    trace = dagreplay.load(FIXTURE, repeat=2).transform(repeat=2)
    assert len(trace.graph.index_of) == 36
    assert shared_blocks(trace, "a:root:000", "1~a:root:000") == 0
    assert dagreplay.inspect(trace).ideal_cache_reuse == dagreplay.inspect(FIXTURE).ideal_cache_reuse


@pytest.mark.parametrize(
    "option",
    [
        "--plays=0",
        "--token-scale=0",
        "--token-scale=1e30",
        "--max-context=3",
        "--time-scale=nan",
        "--time-scale=1e300",
        "--repeat=999999999",
        "--max-idle-s=-1",
        "--lanes=0",
    ],
)
def test_an_impossible_option_is_refused_by_name(cli, option):
    result = cli("simulate", FIXTURE, option)
    assert result.code == 2
    assert option.split("=")[0] in result.err
