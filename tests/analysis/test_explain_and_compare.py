import json

import pytest

import dagreplay
from benchmarks.servers import referee
from tests.support.traces import FIXTURE, MS, edge, records_of, row, synthetic, write_trace


def test_a_plays_parts_are_those_of_its_critical_path():
    rows = (
        row("a", output=2),
        row("side", edge("a", 0, "spawn", "dispatch"), session="x", output=1),
        row("b", edge("a", 100), edge("side", 0, "join"), output=3),
        row("c", edge("b", 7, "spawn", "dispatch"), session="y", output=9),
    )
    dagreplay.simulate(write_trace(*rows), "run", server="fixed", settings={"tail_ms": 5, "client.prepare_ms": 1})
    facts = dagreplay.explain("run", "p").facts
    assert [step["request_id"] for step in facts["critical_path"]] == ["a", "b", "c"]
    assert {part: ns / MS for part, ns in facts["parts_ns"].items() if ns} == {
        "prefill": 40,
        "decode": 90,
        "stream_tail": 10,
        "tool_delay": 107,
        "client_lateness": 2,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"settings": {"kv_blocks": 40, "client.notice_ms": 30}},
        {"server": "random", "settings": {"error_rate": 0.1, "tail_ms": 3}, "on_error": "continue"},
        {"server": "recorded", "settings": {"stand_in_ms": 9}, "duration_s": 5},
    ],
)
def test_parts_add_up_exactly_to_each_plays_duration(options):
    dagreplay.simulate(synthetic("agents --plays 8 --output-tokens 200"), "run", lanes=8, **options)
    records = [record for record in records_of("run").values() if record["start_perf_ns"]]
    for play in {record["play_id"] for record in records}:
        mine = [record for record in records if record["play_id"] == play]
        parts_ns = dagreplay.explain("run", play).facts["parts_ns"]
        assert sum(parts_ns.values()) == max(r["end_perf_ns"] for r in mine) - min(r["start_perf_ns"] for r in mine)
        assert min(parts_ns.values()) >= 0
    whole = dagreplay.explain("run").facts
    assert (whole["plays"], sum(whole["parts_ns"].values())) == (8, whole["duration_ns"])


def test_a_live_run_does_not_claim_to_know_its_queueing(cli):
    with referee() as server:
        dagreplay.run(FIXTURE, "run", url=server.url, time_scale=0.01)
    facts = json.loads(cli("explain", "run", "a", "--json").out)
    assert ("queueing" in facts["parts_ns"], sum(facts["parts_ns"].values())) == (False, facts["duration_ns"])
    assert "queueing and prefill" in cli("explain", "run").out


def test_a_request_shows_each_constraint_and_the_one_that_won(cli):
    dagreplay.simulate(FIXTURE, "run", server="fixed")
    constraints = dagreplay.explain("run", "a:root:001").facts["constraints"]
    assert [(c["gate"], c["of"], c["perf_ns"] / MS - 1000, c["won"]) for c in constraints] == [
        ("floor", "a:root:000", 650, True),
        ("completion", "a:root:000", 60, False),
        ("completion", "a:child:001", 510, False),
    ]
    assert "Did you mean 'a:root:001'" in cli("explain", "run", "a:root:0011").err


def test_compare_joins_by_request_and_gives_the_error_distribution(cli):
    dagreplay.simulate(FIXTURE, "a", server="fixed")
    dagreplay.simulate(FIXTURE, "b", server="fixed", settings={"ttft_ms": 30}, lanes=1, token_scale=1)
    result = json.loads(cli("compare", "a", "b", "--json").out)
    assert (result["joined_requests"], result["metrics"]["ttft_ms.mean"]["change"]) == (9, 0.5)
    assert (result["errors"]["ttft_ms"]["p50"], result["errors"]["itl_ms"]["absolute_p99"]) == (0.5, 0)
    assert result["settings"]["server ttft_ms"] == {"a": 20, "b": 30}


def test_compare_accepts_a_transformed_trace_and_refuses_an_unrelated_one(cli):
    first = synthetic("agents --plays 4 --seed 1", "first.jsonl")
    dagreplay.simulate(first, "base")
    dagreplay.simulate(first, "scaled", token_scale=0.3, time_scale=0, plays=2)
    dagreplay.simulate(synthetic("agents --plays 4 --seed 2"), "same ids")
    dagreplay.simulate(FIXTURE, "other ids")
    assert [cli("compare", "base", name).code for name in ("scaled", "same ids", "other ids")] == [0, 2, 2]


def test_a_run_gives_frames_plots_and_a_summary_that_displays():
    run = dagreplay.simulate(FIXTURE, "run", server="fixed", lanes=2)
    assert run.plays.select("play_id", "requests", "sessions").rows() == [("a", 6, 3), ("b", 3, 2)]
    assert run.plays["play_time_ms"].mean() == run.metrics["play_time_ms"]["mean"]
    assert run.records["itl_ms"].to_list() == [run.metrics["itl_ms"]["p50"]] * 9 == [10] * 9
    assert "<table>" in run._repr_html_()
    assert all(run.plot(kind).data for kind in ("timeline", "plays", "latency", "load", "cache", "lateness"))


def test_every_public_name_exists():
    assert all(callable(getattr(dagreplay, name)) for name in dagreplay.__all__)
