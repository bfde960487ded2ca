import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import dagreplay
from dagreplay.runs.layout import Opening
from tests.support.steady_oracle import judge_steady_folder
from tests.support.traces import FIXTURE, edge, read_lines, row, synthetic, write_lines, write_trace

TEN_MS = {"model": "fixed", "ttft_ms": 10, "itl_ms": 0}
ONE_AT_A_TIME = {"max_sequences": 1, "step": {"base_ms": 10}}


def chain(play, turns, delay_ms=0, output=1):
    """A conversation whose prompt grows by a block with each turn."""
    return [
        row(
            f"{play}{turn}",
            *([edge(f"{play}{turn - 1}", delay_ms)] if turn else []),
            play=play,
            ids=range(1000 * ord(play), 1000 * ord(play) + turn + 1),
            output=output,
        )
        for turn in range(turns)
    ]


@pytest.mark.parametrize("load", [{"lanes": 12}, {"rate": 0.5}])
def test_agents_with_failures_and_late_notices_keep_the_contract(load):
    trace = synthetic("agents --plays 5")
    server = {"model": "random", "error_rate": 0.03, "client": {"notice_ms": 3, "prepare_ms": 1}}
    run = dagreplay.simulate(trace, "run", server=server, steady=True, duration_s=120, **load)
    judge_steady_folder(trace, "run")
    assert (bool(dagreplay.verify(run)), run.counts["errors"] > 0, run.exit_code) == (True, True, 1)


def test_a_long_play_is_caught_more_often_and_at_any_point():
    trace = write_trace(*chain("a", 90, 1000), *chain("b", 10, 1000))
    run = dagreplay.simulate(trace, server=TEN_MS, steady=True, lanes=200, duration_s=2)
    resumed = [a for a in run.admissions if a.part and not a.primes]
    assert Counter(a.play_number for a in resumed) == {0: pytest.approx(181, abs=2), 1: pytest.approx(19, abs=2)}
    first_rows = [a.part.rows[0] for a in resumed if a.play_number == 0]
    assert np.percentile(first_rows, [10, 50, 90]) == pytest.approx([9, 45, 81], abs=2)
    assert run.metrics["steady"]["mean_plays"] == pytest.approx(200)


def test_a_short_window_sees_the_prompts_and_the_reuse_of_a_long_one():
    trace = write_trace(*chain("a", 300, 1000), *chain("b", 30, 1000))
    server = {"block_tokens": 4, "kv_blocks": 10**6, "replicas": 3, "router": "session", "step": {"base_ms": 1}}
    short, long = (
        dagreplay.simulate(trace, server=server, steady=True, lanes=20, warmup_s=0, duration_s=duration_s).metrics
        for duration_s in (3, 600)
    )
    assert short["steady"]["mean_prompt_tokens"] == pytest.approx(long["steady"]["mean_prompt_tokens"], rel=0.1)
    assert short["cache_reuse"] == pytest.approx(long["cache_reuse"], abs=0.005)
    assert short["cache_reuse"] == pytest.approx(short["ideal_cache_reuse"], abs=0.005)


def test_each_pass_has_every_play_once_in_a_seeded_order_and_shares_no_prompt_with_another():
    trace = write_trace(*(row(name, play=name, ids=(1, 2, 3)) for name in "abcdefgh"))

    def run(seed):
        return dagreplay.simulate(
            trace, server=ONE_AT_A_TIME | {"block_tokens": 4}, steady=True, lanes=1, duration_s=1, seed=seed
        )

    def order(run):
        return [(a.copy, a.play_number) for a in run.admissions if not a.part]

    first = run(0)
    passes = [order(first)[at : at + 8] for at in range(0, 80, 8)]
    assert [sorted(own) for own in passes] == [[(copy, number) for number in range(8)] for copy in range(1, 11)]
    assert order(first) == order(run(None)) != order(run(1))
    assert (
        first.records.drop_nulls("start_s").sort("start_s")["usage_cached_tokens"][1:25].to_list() == [0, *[8] * 7] * 3
    )


def test_rates_count_what_falls_in_the_window_and_latencies_what_started_in_it():
    server = {"model": "fixed", "ttft_ms": 100, "itl_ms": 100}
    trace = write_trace(row("a", output=30))  # Three seconds each, so the window holds the ends of two.
    run = dagreplay.simulate(trace, server=server, steady=True, lanes=1, warmup_s=1, duration_s=6.05)
    assert run.records.drop_nulls("start_s").select("start_s", "phase", "status").rows() == [
        (0, "warmup", "ok"),
        (3, "measured", "ok"),
        (6, "measured", "ok"),
    ]
    figures = run.metrics
    assert (figures["duration_s"], figures["latency_ms"]["count"], run.manifest.outcome) == (6.05, 2, "ok")
    assert (figures["requests_per_s"], figures["output_tokens_per_s"]) == pytest.approx((2 / 6.05, 10), rel=0.002)
    assert (figures["user_tokens_per_s"]["p50"], figures["steady"]["mean_in_flight"]) == pytest.approx((10, 1))
    (point,) = dagreplay.sweep(trace, server=server, steady=True, vary={"lanes": [1]}, warmup_s=1, duration_s=6.05).rows
    assert (point["requests_per_s"], point["latency_p90_ms"]) == (figures["requests_per_s"], 3000)


def test_what_outlasts_the_grace_is_a_lower_bound_and_a_miss():
    def slow_once(request):
        return dagreplay.Latency(1, 10**6 if request.id == "5~a" else 1)

    options = {
        "steady": True,
        "lanes": 2,
        "warmup_s": 0,
        "duration_s": 0.1,
        "grace_s": 2,
        "ttft_ms": 5,
        "attainment": 1,
    }
    run = dagreplay.simulate(write_trace(row("a", output=2)), server=slow_once, **options)
    latency, attained = run.metrics["latency_ms"], run.metrics["targets"]
    assert (latency["unfinished"], latency["max"] > 2000, "max" in latency["lower_bounds"]) == (1, True, True)
    assert (attained["requests_judged"] - attained["requests_met"], run.exit_code) == (1, 1)


def test_a_collapsed_replica_fails_the_targets_though_most_requests_pass():
    """Half of the sessions live on a replica that cannot serve them, so they send next to nothing."""
    trace = write_trace(*chain("a", 900, 100), *chain("b", 900, 100, output=3000))
    server = {"replicas": 2, "max_sequences": 2, "step": {"base_ms": 5}}
    settings = {"router": lambda request, replicas: int(request.id.rpartition("~")[2].startswith("b"))}
    load = {"server": server, "settings": settings, "steady": True, "duration_s": 60, "ttft_ms": 1000}
    healthy, collapsed = (dagreplay.simulate(trace, lanes=lanes, **load) for lanes in (2, 130))
    attained = collapsed.metrics["targets"]
    assert (healthy.exit_code, attained["plain_attainment"] > 0.9, attained["attainment"] < 0.3) == (0, True, True)
    assert (collapsed.exit_code, "MISSED THE TARGETS" in repr(collapsed)) == (1, True)
    assert collapsed.metrics["replica_balance"]["busiest"] == 1
    (point,) = dagreplay.sweep(trace, vary={"lanes": [130]}, **load).rows
    assert (point["meets_targets"], point["bottleneck"], point["hot_replica"]) == (False, "decode", True)


def test_the_omitted_requests_are_those_that_a_stuck_session_would_have_sent():
    def stuck_once(request):
        return dagreplay.Latency(5010 if request.id == "a50" else 10)

    run = dagreplay.simulate(write_trace(*chain("a", 200, 90)), server=stuck_once, ttft_ms=10)
    attained = run.metrics["targets"]
    assert (attained["plain_attainment"], attained["requests_omitted"]) == pytest.approx((0.995, 50), rel=0.01)
    assert (attained["attainment"], run.exit_code) == (pytest.approx(199 / 250, rel=0.01), 1)


def test_a_target_for_play_time_keeps_the_load_on_until_the_window_s_plays_end():
    trace = write_trace(*chain("a", 5, 1000))
    fast, slow = (
        dagreplay.simulate(trace, server=TEN_MS, steady=True, lanes=8, duration_s=2, play_time_s=limit_s)
        for limit_s in (4.1, 4)
    )
    assert (fast.metrics["play_time_ms"]["max"], fast.metrics["play_time_ms"]["unfinished"]) == (4050, 0)
    assert (fast.exit_code, slow.exit_code, slow.metrics["targets"]["plays_met"]) == (0, 1, 0)


def test_a_rate_keeps_as_many_plays_in_progress_as_the_server_s_pace_implies():
    """Each play lasts 200 s on this server, far longer than the warm-up, and a tenth of that at the usual pace."""
    server = {"model": "fixed", "ttft_ms": 2000, "itl_ms": 0}
    run = dagreplay.simulate(write_trace(*chain("a", 100)), server=server, steady=True, rate=2, duration_s=20)
    assert run.metrics["steady"]["mean_plays"] == pytest.approx(400, rel=0.15)
    assert ("NOT STEADY" in repr(run), run.metrics["steady"]["expected_requests_per_s"]) == (False, None)


def test_a_queue_that_keeps_growing_and_halves_that_disagree_are_named():
    trace = write_trace(row("a"))
    overloaded = dagreplay.simulate(trace, server=ONE_AT_A_TIME, steady=True, rate=130, warmup_s=0, duration_s=20)
    assert "the queue keeps growing" in " ".join(repr(overloaded).split())

    def slowing(request):
        return dagreplay.Latency(10 if int(request.id.rpartition("~")[0] or 0) < 100 else 20)

    drifting = dagreplay.simulate(trace, server=slowing, steady=True, lanes=1, warmup_s=0, duration_s=2)
    assert drifting.metrics["steady"]["halves_differ"]["latency_ms"] == [10, 20]
    assert "NOT STEADY" in drifting.manifest.verdict
    assert "NOT STEADY" not in repr(
        dagreplay.simulate(trace, server=ONE_AT_A_TIME, steady=True, rate=50, duration_s=60)
    )


def test_a_rate_that_the_server_cannot_keep_up_with_misses_even_targets_that_ignore_the_queue():
    trace = write_trace(row("a", output=2))
    options = {"server": ONE_AT_A_TIME | {"async_scheduling": False}, "steady": True, "duration_s": 20, "itl_ms": 20}
    kept_up, behind = (dagreplay.simulate(trace, rate=rate, **options) for rate in (40, 60))  # It serves 50.
    assert (kept_up.exit_code, behind.exit_code, behind.metrics["targets"]["plain_attainment"]) == (0, 1, 1)
    assert "cannot keep up with this rate" in behind.manifest.verdict
    assert [p["attainment"] for p in dagreplay.sweep(trace, vary={"rate": [40, 60]}, jobs=1, **options).rows] == [1, 0]


def test_a_trace_whose_neighbours_share_prompts_is_warned_that_shuffling_loses_that():
    def cautions(shared_by, **load):
        trace = write_trace(*(row(f"r{n:03}", play=f"p{n:03}", ids=(n // shared_by, 1000 + n)) for n in range(100)))
        return " ".join(dagreplay.simulate(trace, server=TEN_MS, lanes=1, duration_s=0.1, **load).manifest.cautions)

    assert "understates cache reuse" in cautions(4, steady=True)
    assert cautions(4) == cautions(1, steady=True) == cautions(100, steady=True) == ""


def test_explain_covers_the_window_and_only_a_whole_play_has_a_time():
    trace = write_trace(*chain("a", 10, 90))
    run = dagreplay.simulate(trace, server=TEN_MS, steady=True, lanes=3, warmup_s=5, duration_s=2)
    spent = dagreplay.explain(run).facts
    assert spent["parts_ns"]["prefill"] == run.metrics["steady"]["measured"] * 10**7
    assert spent["duration_ns"] == sum(spent["parts_ns"].values()) == pytest.approx(3 * 2e9, rel=0.05)
    assert set(run.plays["play_time_ms"]) == {910, None}


def test_a_killed_run_keeps_its_window_and_times_no_play_that_it_left_unfinished():
    trace = write_trace(*chain("a", 10, 90))
    whole = dagreplay.simulate(trace, "run", server=TEN_MS, steady=True, lanes=3, warmup_s=1, duration_s=9)
    manifest = json.loads(Path("run/run.json").read_bytes())
    opening = {name: manifest[name] for name in Opening.__struct_fields__} | {"complete": False}
    Path("run/run.json").write_text(json.dumps(opening))
    records = read_lines("run/records.jsonl")
    write_lines("run/records.jsonl", records[: len(records) // 2])
    killed = dagreplay.load_run("run")
    assert (killed.manifest.window, killed.metrics["steady"]["priming_s"]) == (whole.manifest.window, 0.01)
    assert (killed.metrics["play_time_ms"]["mean"], set(killed.plays["play_time_ms"])) == (910, {910, None})
    assert dagreplay.verify("run").breaches == []
    write_lines("run/records.jsonl", []), write_lines("run/admissions.jsonl", [])
    assert "INCOMPLETE" in repr(dagreplay.load_run("run"))


def test_requests_that_end_in_the_same_step_as_the_last_measured_one_are_not_cancelled():
    trace = write_trace(row("a", play="a", output=2), row("b", play="b", output=6))
    for seed in range(4):
        load = {"steady": True, "lanes": 6, "duration_s": 0.1, "seed": seed}
        run = dagreplay.simulate(trace, server={"step": {"base_ms": 10}}, **load)
        assert (dagreplay.verify(run).breaches, run.counts["rejected_notices"]) == ([], 0)


def test_a_rate_on_a_finite_trace_starts_each_play_once_at_poisson_times():
    trace = synthetic("chains --plays 2000 --turns 1")
    run = dagreplay.simulate(trace, server=TEN_MS, rate=50)
    gaps_s = np.diff(run.plays["start_s"].to_numpy())
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.02, 0.02), rel=0.1)
    assert (run.counts["ok"], run.records["phase"].null_count(), bool(dagreplay.verify(run))) == (2000, 2000, True)


def forge_time(admissions, records):
    """Its records agree with it, so only the rule for a lane shows the forgery."""
    admissions[-3]["due_ns"] -= 5
    next(r for r in records if r["gated_by"] == admissions[-3]["gated_by"] and r["gate"] == "admission")[
        "due_perf_ns"
    ] -= 5


FORGERIES = {
    "the admission of": forge_time,
    "admitted 2 times": lambda admissions, records: admissions.append(admissions[-1]),
    "never admitted": lambda admissions, records: admissions.pop(-3),
    "out of its pass": lambda admissions, records: admissions[-1].update(copy=999),
    "going by its admission": lambda admissions, records: admissions[-3].update(lane=7),
    "names no play": lambda admissions, records: admissions[0].update(play_number=9),
    "names no part": lambda admissions, records: admissions[0].update(part={"rows": [99]}),
    "not warmup": lambda admissions, records: next(r for r in records if r["phase"] == "measured").update(
        phase="warmup"
    ),
    "has no record": lambda admissions, records: records.pop(),
}


@pytest.mark.parametrize("finding", FORGERIES)
def test_verify_rejects_a_forgery(cli, finding):
    dagreplay.simulate(FIXTURE, "run", server=TEN_MS, steady=True, lanes=2, duration_s=5)
    admissions, records = read_lines("run/admissions.jsonl"), read_lines("run/records.jsonl")
    write_lines("run/admissions.jsonl", admissions)
    assert cli("verify", "run").code == 0
    FORGERIES[finding](admissions, records)
    write_lines("run/admissions.jsonl", admissions), write_lines("run/records.jsonl", records)
    result = cli("verify", "run", "--json")
    assert (result.code, finding in " ".join(json.loads(result.out)["breaches"])) == (1, True)


def test_an_arrival_that_was_moved_or_a_lost_log_makes_the_folder_damaged(cli):
    dagreplay.simulate(FIXTURE, "run", server=TEN_MS, steady=True, rate=5, duration_s=5)
    *earlier, last = read_lines("run/admissions.jsonl")
    write_lines("run/admissions.jsonl", [*earlier, last | {"due_ns": last["due_ns"] + 1}])
    assert "other admissions" in cli("explain", "run").err
    Path("run/admissions.jsonl").unlink()
    assert ("is missing" in cli("explain", "run").err, cli("verify", "run").code) == (True, 1)


def test_every_command_takes_a_steady_folder(cli):
    trace, server = synthetic("agents --plays 6 --prompt-tokens 512"), {"step": {"base_ms": 5, "token_ms": 0.05}}
    run = dagreplay.simulate(trace, "run", server=server, steady=True, lanes=4, duration_s=20, seed=3)
    again = dagreplay.simulate("run", "again", server=server)
    assert Path("again/records.jsonl").read_bytes() == Path("run/records.jsonl").read_bytes()
    late = run.records.filter(pl.col("play_id").str.contains("~"), status="ok")["request_id"][-1]
    for command in ("explain run", f"explain run {late}", "report run", "compare run again", "export run --to aiperf"):
        assert cli(*command.split()).code == 0, command
    assert again.plot(play=run.records.filter(request_id=late)["play_id"][0]).data
    known = {"async_scheduling": False, "scheduler": "decode-first", "max_batched_tokens": 8192, "block_tokens": 64}
    fitted = dagreplay.calibrate(run, settings=known).server
    assert dagreplay.simulate("run", server=fitted).metrics["latency_ms"]["mean"] == pytest.approx(
        run.metrics["latency_ms"]["mean"], rel=0.02
    )
    dagreplay.simulate(trace, "run", overwrite=True)
    assert not Path("run/admissions.jsonl").exists()


def test_a_sample_is_random_seeded_and_in_play_order():
    trace = dagreplay.load(synthetic("chains --plays 50 --turns 2"))
    order = [play.id for play in trace.graph.plays]
    first, again, other = ([p.id for p in trace.transform(sample=9, seed=seed).graph.plays] for seed in (None, 0, 1))
    assert (first == again, first == other, first == order[:9], len(first)) == (True, False, False, 9)
    assert all(order.index(a) < order.index(b) for a, b in pairwise(first))
    assert dagreplay.simulate(trace, sample=9, seed=1).plays["play_id"].sort().to_list() == sorted(other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--steady", "needs a load"),
        ("--lanes 2 --rate 1", "both set the load"),
        ("--lanes 2 --warmup-s 5", "part of a steady run"),
        ("--steady --rate 0", "above 0"),
        ("--steady --rate 1e9", "plays in progress"),
        ("--steady --lanes 9999999", "at most"),
        ("--steady --lanes 1 --duration-s 1e18", "century"),
        ("--server recorded --ttft-ms 5", "no token times"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused_before_any_work(cli, options, cause):
    result = cli("simulate", FIXTURE, *options.split())
    assert (result.code, cause in result.err, Path("runs").exists()) == (2, True, False)


def test_plays_that_take_no_time_are_an_error_and_not_a_hang():
    with pytest.raises(dagreplay.InputError, match="never reach its window"):
        dagreplay.simulate(write_trace(row("a")), server=TEN_MS | {"ttft_ms": 0}, steady=True, lanes=1)
