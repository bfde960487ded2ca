import json
import os
import signal
from pathlib import Path

import pytest

import dagreplay
from tests.support.oracle import judge_folder
from tests.support.processes import line_count, started, wait_until
from tests.support.traces import DATA, FIXTURE, MS, edge, long_fixture, records_of, row, synthetic, write_trace


def times_ms(run, request_id, *events):
    record = records_of(run.folder)[request_id]
    return [(record[f"{event}_perf_ns"] - run.manifest.origin_perf_ns) / MS for event in events]


@pytest.mark.parametrize("lanes", [None, 1, 2])
@pytest.mark.parametrize("trace", [lambda: FIXTURE, long_fixture])
def test_the_acceptance_graph_drains_on_time(trace, lanes):
    run = dagreplay.simulate(trace := trace(), "run", server="fixed", settings={"tail_ms": 100}, lanes=lanes)
    judge_folder(trace, "run")
    assert {name: count for name, count in run.counts.items() if count} == {
        "requests": 9,
        "ok": 9,
        "children_spawned": 3,
        "children_completed": 3,
    }
    assert {r["end_perf_ns"] - r["last_event_perf_ns"] for r in records_of("run").values()} == {100 * MS}


@pytest.mark.parametrize("lanes", [None, 3])
@pytest.mark.parametrize("server", ["random", None])
def test_agents_keep_their_deadlines_with_a_slow_client(server, lanes):
    trace = synthetic("agents --plays 12 --gap-ms 300")
    run = dagreplay.simulate(
        trace, "run", server=server, settings={"client": {"prepare_ms": 3, "notice_ms": 70}}, lanes=lanes
    )
    judge_folder(trace, "run")
    assert 3 < run.metrics["lateness_ms"]["max"] <= 73


def test_independent_plays_give_the_same_records_in_cohorts_as_together():
    trace = synthetic("chains --plays 300 --turns 3 --gap-ms 1")
    for policy in ("stop-play", "abort"):  # With abort, one play could end another, so all run together.
        assert dagreplay.simulate(trace, policy, server="random", on_error=policy, duration_s=0.5).manifest.cut_off
    assert records_of("stop-play") == records_of("abort")


def test_a_child_due_at_its_parents_dispatch_is_sent_once():
    run = dagreplay.simulate(DATA / "cold-start.jsonl", "run", server="fixed")
    judge_folder(DATA / "cold-start.jsonl", "run")
    assert times_ms(run, "a:child:000", "start") == [0]


def test_the_fixed_model_follows_its_file():
    Path("server.toml").write_text(
        '\ufeffmodel = "fixed"\r\nttft_ms = 20\r\nitl_ms = 10.0\r\ntail_ms = 5\r\n[client]\r\nprepare_ms = 1\r\n',
        encoding="utf-8",
        newline="",
    )
    run = dagreplay.simulate(write_trace(row("a", output=4)), "run", server="server.toml")
    assert times_ms(run, "a", "due", "start", "first_token", "last_token", "end") == [0, 1, 21, 51, 56]


def test_the_recorded_model_needs_durations_or_a_stand_in():
    trace = write_trace(row("a", recorded_api_time_ms=70), row("b", edge("a")))
    with pytest.raises(dagreplay.InputError, match=r"'b'.*stand_in_ms"):
        dagreplay.simulate(trace, "run", server="recorded")
    run = dagreplay.simulate(trace, "run", server="recorded", settings={"stand_in_ms": 5})
    assert times_ms(run, "b", "start", "end") == [70, 75]


def test_random_draws_belong_to_the_request_so_scenarios_share_them():
    def latencies(name, **options):
        return dict(
            dagreplay.simulate(FIXTURE, name, server="random", **options)
            .records.select("request_id", "latency_ms")
            .rows()
        )

    assert latencies("one", lanes=1) == latencies("two", lanes=2) != latencies("other", settings={"seed": 1})


@pytest.mark.parametrize("options", [["--server", "random"], ["--set", "replicas=3", "--set", "router=prefix"]])
def test_any_process_writes_the_same_bytes(options):
    trace = synthetic("agents --plays 10")
    for seed in "12":
        with started(
            "simulate", trace, "--out", seed, "--lanes", 4, *options, env={**os.environ, "PYTHONHASHSEED": seed}
        ) as process:
            assert process.wait() == 0
    assert Path("1/records.jsonl").read_bytes() == Path("2/records.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("stop-play", {"ok": 5, "errors": 1, "skipped": 3, "suppressed_joins": 1, "truncated_children": 2}),
        ("continue", {"ok": 8, "errors": 1, "skipped": 0, "suppressed_joins": 0, "truncated_children": 1}),
        ("abort", {"errors": 1, "cancellations": 4, "suppressed_joins": 1}),
    ],
)
def test_each_error_policy_accounts_for_every_request(policy, expected):
    def flaky(request):
        return dagreplay.Latency(10, error="boom" if request.id == "a:child:001" else None)

    run = dagreplay.simulate(FIXTURE, "run", server=flaky, lanes=2, on_error=policy)
    judge_folder(FIXTURE, "run")
    assert {name: run.counts[name] for name in expected} == expected
    assert (run.exit_code, bool(dagreplay.verify(run))) == (1, True)


def test_a_cut_off_is_no_failure_and_names_the_plays_that_never_started(cli):
    result = cli("simulate", FIXTURE, "--out", "run", "--server", "fixed", "--lanes", 1, "--duration-s", 0.06, "--json")
    summary = json.loads(result.out)
    assert (result.code, summary["plays_never_started"], summary["counts"]["cancellations"]) == (0, ["b"], 8)
    assert records_of("run")["a:child:000"]["end_perf_ns"] == summary["origin_perf_ns"] + 60 * MS
    assert dagreplay.verify("run")


def test_ctrl_c_leaves_a_complete_folder():
    with started("simulate", synthetic("agents --plays 50"), "--repeat", 100, "--lanes", 4, "--out", "run") as process:
        wait_until(lambda: line_count("run/records.jsonl"))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert line_count("run/records.jsonl") == 100_000
    assert dagreplay.load_run("run").manifest.complete


def test_a_run_is_never_overwritten_unasked(cli):
    assert [cli("simulate", FIXTURE, "--out", "run", *extra).code for extra in ([], [], ["--overwrite"])] == [0, 2, 0]
    assert dagreplay.simulate(FIXTURE).folder != dagreplay.simulate(FIXTURE).folder


def test_the_busy_window_ends_when_the_first_lane_runs_dry():
    trace = write_trace(row("a", play="a", output=1), row("b", play="b", output=99), row("c", play="c", output=1))
    metrics = dagreplay.simulate(trace, "run", server="fixed", lanes=2).metrics
    assert (
        metrics["duration_s"],
        metrics["all_lanes_busy"]["duration_s"],
        metrics["all_lanes_busy"]["requests_per_s"],
    ) == (1, 0.04, 50)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("replica=2", "Did you mean 'replicas'"),
        ("base_ms=2", "Did you mean 'step.base_ms'"),
        ("replicas=0", "replicas cannot be 0"),
        ("step.token_ms=-1", "step.token_ms cannot be -1"),
        ("step.token_ms=nan", "step.token_ms cannot be nan"),
        ("router=random", "least-loaded"),
        ("model=magic", "Use one of"),
        ("ttft_ms=5", "the batching model has no key 'ttft_ms'"),
        ("replicas", "needs '='"),
    ],
)
def test_a_bad_server_setting_is_refused_by_name(cli, setting, cause):
    result = cli("simulate", FIXTURE, "--set", setting)
    assert result.code == 2
    assert cause in result.err


def test_presets_are_listed_and_say_what_they_are(cli):
    assert "not GPU measurements" in cli("presets").out
    for name in dagreplay.presets().to_dict():
        assert name in dagreplay.simulate(FIXTURE, name, server=name).manifest.server["description"]
