import pytest

import dagreplay
from tests.support.traces import MS, edges_of, read_lines, shared_blocks, write_lines
from tests.traces.samples import SAMPLES, call, subagent, weka_play


def lowered(*requests, **options):
    return dagreplay.load(write_lines("play.json", [weka_play(*requests)]), **options)


def streams(*requests):
    return [request.session_id.removeprefix("w:") for request in lowered(*requests).graph.requests]


def test_real_plays_lower_to_the_expected_graphs(public_data):
    trace = dagreplay.load(public_data / "weka/traces")
    edges = edges_of(trace)
    assert len(trace.graph.plays) == 12
    for play in trace.graph.plays:
        expected = {
            f"{play.id}:{item['request']}": (
                f"{play.id}:{item['stream']}",
                item["input_length"],
                item["output_length"],
                item["not_before_ms"],
                sorted((f"{play.id}:{parent}", *rest) for parent, *rest in item["dependencies"]),
            )
            for item in read_lines(public_data / f"weka/expected/{play.id}.graph.jsonl")
        }
        ours = {
            r.id: (r.session_id, r.input_length, r.output_length, r.not_before_ns / MS, edges[r.id])
            for r in play.requests
        }
        assert ours == expected


def test_subagents_workers_and_seams_get_their_edges():
    assert edges_of(lowered(*SAMPLES["weka"][0]["requests"])) == {
        "w:outer:0": [],
        "w:outer:1:inner:0": [("w:outer:0", "spawn", "completion", 1000)],
        "w:outer:2": [("w:outer:0", "sequence", "completion", 5000), ("w:outer:1:inner:0", "join", "completion", 2000)],
        "w:outer:3": [("w:outer:0", "replay_barrier", "completion", 0), ("w:outer:2", "spawn", "dispatch", 1000)],
        "w:outer:4": [("w:outer:2", "sequence", "completion", 1000), ("w:outer:3", "replay_barrier", "completion", 0)],
    }


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        (call(0, [9, 1], output=64), "root"),
        (call(0, [9, 8], output=65), "root"),
        (call(0, [9, 1], output=65), "root:worker:0"),
    ],
)
def test_a_preamble_is_short_or_shares_no_id(first, expected):
    assert streams(first, call(2, [1, 2]), call(4, [1, 2, 3])) == ["root", expected, expected]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (call(3000, [1, 9]), "root"),
        (call(4000, [1, 9]), "root:worker:0"),
        (call(4000, [1, 2, 9]), "root"),
        (call(5, [1, 2, 3, 4, 5], model="other"), "root:worker:0"),
        (call(0.5, [1, 2, 3, 4, 5]), "root:worker:0"),
        (call(0.5, []), "root"),
    ],
)
def test_a_rewritten_history_rejoins_unless_it_is_stale_overlapping_or_on_another_model(second, expected):
    assert streams(call(0, [1, 2, 3, 4]), second) == ["root", expected]


def test_the_deepest_fork_continues_a_chain_and_the_others_move_to_its_tail():
    trace = lowered(call(0, [1, 2, 3]), call(2, [1, 2, 7], model="m"), call(2.5, [1, 2, 3, 8], model="other"))
    assert [request.session_id for request in trace.graph.requests] == ["w:root", "w:root", "w:root:worker:0"]
    assert ("w:outer:1", "spawn", "dispatch", 500) in edges_of(trace)["w:outer:2"]


def test_a_call_without_ids_keeps_its_place_in_time_across_a_seam():
    edges = edges_of(lowered(call(0, [1, 2]), call(10, [1, 3]), call(12, [9], model="other"), call(20, [])))
    assert [item[0] for name in ("w:outer:1", "w:outer:3") for item in edges[name] if item[1] == "sequence"] == [
        "w:outer:0",
        "w:outer:1",
    ]


def test_a_play_past_the_limit_of_forks_is_refused(monkeypatch):
    monkeypatch.setattr("dagreplay.traces.formats.weka.streams.MAX_FORKS", 5)
    with pytest.raises(dagreplay.InputError, match=r"play\.json:1: play 'w' is too tangled"):
        lowered(*(call(turn, [1, 10 + turn]) for turn in range(9)))


def test_an_unrelated_worker_with_no_other_edge_is_spawned_by_the_main_stream():
    edges = edges_of(lowered(call(0, [1], took=10), call(1, [5], took=1), call(20, [1, 2])))
    assert edges["w:outer:1"] == [("w:outer:0", "spawn", "dispatch", 1000)]


def test_only_a_blocking_subagent_joins_and_then_with_each_of_its_streams():
    def joins(status):
        child = subagent(1, call(0, [7], took=5), call(1, [7, 8], took=1), status=status)
        edges = edges_of(lowered(call(0, [1]), child, call(3, [1, 2]), call(9, [1, 2, 3])))
        return {
            name: [item[0] for item in waits if item[1] == "join"]
            for name, waits in edges.items()
            if ":inner:" not in name
        }

    assert not any(joins("async_launched").values())
    assert joins("completed") == {
        "w:outer:0": [],
        "w:outer:2": [],
        "w:outer:3": ["w:outer:1:inner:0", "w:outer:1:inner:1"],
    }


def test_the_whole_input_decides_whether_nested_times_are_relative():
    ambiguous = weka_play(call(0, [1]), subagent(2, call(5, [7])))
    telling = weka_play(call(0, [1]), subagent(2, call(0, [7])), name="x")

    def inner_floor_ms(plays, **options):
        return dagreplay.load(write_lines("plays.jsonl", plays), **options).graph.requests[1].not_before_ns / MS

    assert (inner_floor_ms([ambiguous]), inner_floor_ms([ambiguous, telling])) == (5000, 7000)
    assert inner_floor_ms([ambiguous], nested_times="relative") == 7000
    with pytest.raises(dagreplay.InputError, match="cannot be absolute"):
        inner_floor_ms([telling], nested_times="absolute")


def test_hash_ids_are_private_to_a_play_and_partial_blocks_to_a_request():
    requests = call(0, [1, 2, 3], tokens=9), call(2, [1, 2, 3], tokens=9)
    trace = dagreplay.load(write_lines("plays.jsonl", [weka_play(*requests), weka_play(*requests, name="x")]))
    assert (shared_blocks(trace, "w:outer:0", "w:outer:1"), shared_blocks(trace, "w:outer:0", "x:outer:0")) == (2, 0)


@pytest.mark.parametrize(
    ("requests", "cause"),
    [
        ([call(0, [1]), subagent(1)], "no requests, yet it blocks"),
        ([call(0, [1]), subagent(1, call(0, [1]), status="paused")], "status"),
        ([call(0, [1]), subagent(1, subagent(0, call(0, [1])))], "'type' is 'subagent'"),
    ],
)
def test_a_subagent_that_cannot_be_placed_is_refused(requests, cause):
    with pytest.raises(dagreplay.InputError, match=cause):
        lowered(*requests)


@pytest.mark.parametrize(("scope", "shared"), [("global", 2), ("local", 0), (None, 0)])
def test_only_global_hash_ids_are_shared_between_plays(scope, shared):
    plays = [{**weka_play(call(0, [1, 2]), name=name), "hash_id_scope": scope, "_analysis": {}} for name in "wx"]
    trace = dagreplay.load(write_lines("plays.jsonl", plays))
    assert (shared_blocks(trace, "w:outer:0", "x:outer:0"), trace.notes) == (shared, ())


@pytest.mark.parametrize("status", ["failed", "timeout"])
def test_a_parent_waits_for_a_subagent_that_failed(status):
    child = {**subagent(1, call(0, [7]), status=status), "subagent_type": None}
    trace = lowered(call(0, [1]), child, subagent(2, status=status), {**call(3, [1, 2]), "type": "?"})
    assert ("w:outer:1:inner:0", "join", "completion", 1000) in edges_of(trace)["w:outer:3"]


def test_a_length_of_zero_is_taken_from_the_hash_ids_and_the_summary_says_so():
    trace = lowered({**call(0, [1, 2, 3]), "in": 0})
    assert (trace.graph.requests[0].input_length, "is 0 in 1 request" in trace.doubts[0]) == (12, True)


def test_a_subagent_before_any_request_is_a_root_and_negative_times_are_shifted():
    trace = lowered(subagent(-50, call(0, [7]), call(3, [7, 8])), call(0, [1]))
    assert [request.not_before_ns / MS for request in trace.graph.requests] == [0, 3000, 50_000]
    assert edges_of(trace)["w:outer:1"] == [("w:outer:0:inner:1", "join", "completion", 46_000)]
    assert "starts as a root" in trace.doubts[0]


def test_the_first_plays_are_those_of_the_whole_corpus_though_the_rest_is_not_read():
    ambiguous = weka_play(call(0, [1]), subagent(2, call(5, [7])))
    telling = weka_play(call(0, [1]), subagent(2, call(0, [7])), name="x")
    trace = dagreplay.load(write_lines("plays.jsonl", [ambiguous, telling, {"never": "read"}]), plays=1)
    assert [request.not_before_ns / MS for request in trace.graph.requests] == [0, 7000]
