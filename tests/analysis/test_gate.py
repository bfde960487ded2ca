import json

import pytest

import dagreplay
from tests.support.scripted import paced, scripted
from tests.support.traces import FIXTURE, read_lines, row, synthetic, write_trace


def simulated(out, trace=FIXTURE, server="fixed", **settings):
    return dagreplay.simulate(trace, out, server=server, settings=settings, lanes=2, time_scale=0)


@pytest.mark.parametrize(
    ("rules", "code"),
    [
        (["ttft_ms.p90>10%"], 1),
        (["ttft_ms.p90 > 50%"], 0),
        (["ttft_ms.p90>49.9%"], 1),
        (["itl_ms.mean>0%"], 0),
        (["itl_ms.mean>0%", "output_tokens_per_s>5%"], 1),
        (["output_tokens_per_s<-5%"], 1),
        (["output_tokens_per_s>20%"], 0),
        ([], 0),
    ],
)
def test_a_limit_fails_only_what_got_worse_by_more(cli, rules, code):
    simulated("a"), simulated("b", ttft_ms=30)
    flags = [part for rule in rules for part in ("--fail-if", rule)]
    result = cli("compare", "a", "b", *flags)
    assert (result.code, "REGRESSION" in result.out) == (code, bool(code))
    assert cli("compare", "b", "a", *flags).code == 0


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("ttft_ms.p90", "in quotes"),
        ("ttft_ms.p90>10", "percentage"),
        ("ttft_ms>10%", "Did you mean ttft_ms.p90?"),
        ("ttft_ms.p90<-10%", "no regression"),
        ("connect_ms.p90>10%", "a has no connection set-up"),
    ],
)
def test_a_rule_that_could_never_fail_is_refused(cli, rule, said):
    simulated("a")
    result = cli("compare", "a", "a", "--fail-if", rule)
    assert (result.code, said in result.err) == (2, True)


def test_chance_is_never_marked_and_a_slowdown_always_is():
    trace = synthetic("chains --plays 20 --turns 50")
    baseline = simulated("base", trace, "random", seed=0)
    for seed in range(1, 6):
        repeat = dagreplay.compare(baseline, simulated(f"same{seed}", trace, "random", seed=seed))
        assert {change["mark"] for change in repeat.metrics.values()} <= {"unclear", "same", None}
        slower = simulated(f"slow{seed}", trace, "random", seed=seed, itl_ms=11.5, ttft_ms=23)
        result = dagreplay.compare(baseline, slower, fail_if="itl_ms.p90>10%")
        marks = {result.metrics[key]["mark"] for key in ("itl_ms.p90", "ttft_ms.mean", "output_tokens_per_s")}
        assert (result.exit_code, marks) == (1, {"worse"})
        assert dagreplay.compare(slower, baseline).metrics["requests_per_s"]["mark"] == "better"


def test_a_change_within_the_noise_does_not_fail_the_gate_and_says_so(cli):
    for seed, name in enumerate("ab", 1):
        simulated(name, server="random", seed=seed, ttft_spread=2)
    worse, better = sorted("ab", key=lambda name: -dagreplay.load_run(name).metrics["ttft_ms"]["p90"])
    result = cli("compare", better, worse, "--fail-if", "ttft_ms.p90>1%", "--json")
    gate = json.loads(result.out)["gate"]
    assert (result.code, gate["checks"][0]["result"], gate["verdict"][:7]) == (0, "unclear", "UNCLEAR")


def test_failing_requests_is_no_way_to_look_faster():
    trace = synthetic("chains --plays 40 --turns 5")
    whole = simulated("a", trace, "random")
    failing = simulated("b", trace, "random", error_rate=0.05, itl_ms=5)
    result = dagreplay.compare(whole, failing, fail_if="itl_ms.p50>10%")
    assert (result.exit_code, result.metrics["itl_ms.p50"]["mark"]) == (1, "unclear")
    assert "B: Latency metrics leave out" in repr(result)
    codes = [dagreplay.compare(whole, failing, fail_if=f"ok_share>{n}%").exit_code for n in (1, 50)]
    assert codes == [1, 0]


def test_short_replies_are_no_way_to_look_faster():
    for name, usage in (("a", {}), ("b", {"completion_tokens": 1})):
        with scripted(paced({"content": "x"}, usage=usage)) as (url, _):
            dagreplay.run(write_trace(row("only", output=5)), name, url=url)
    assert "token counts in B" in dagreplay.compare("a", "b", fail_if="ttft_ms.p50>900%").gate.verdict


def test_a_metric_that_the_second_run_lacks_breaks_its_limit():
    recorded = simulated("b", server="recorded", stand_in_ms=1)
    assert dagreplay.compare(simulated("a"), recorded, fail_if=["ttft_ms.p50>10%"]).exit_code == 1


def test_settings_are_printed_as_words(cli):
    simulated("a")
    dagreplay.simulate(FIXTURE, "b", server="fixed", settings={"ttft_ms": 1500}, time_scale=0)
    shown = cli("compare", "a", "b").out
    assert "lanes: 2 in A, not set in B" in shown
    assert "server TTFT: 20 ms in A, 1,500 ms in B" in shown


def steady(out, **options):
    trace = dagreplay.example_trace(8).transform(floors="roots", max_idle_s=2)
    return dagreplay.simulate(trace, out, steady=True, lanes=8, duration_s=300, ttft_ms=2000, **options)


def test_steady_runs_compare_over_their_windows_whatever_their_seeds():
    baseline, repeat = steady("a"), steady("b", seed=1, warmup_s=30)
    result = dagreplay.compare(baseline, repeat, fail_if=["requests_per_s>1%", "goodput_per_s>1%", "attainment>1%"])
    assert (result.exit_code, result.metrics["requests_per_s"]["noise"] > 0) == (0, True)
    measured = baseline.records.filter(phase="measured")
    assert (result.metrics["ok"]["a"], set(result.joined["request_id"]) <= set(measured["request_id"])) == (
        len(measured),
        True,
    )
    slower = steady("c", seed=2, settings={"step.base_ms": 30})
    assert dagreplay.compare(baseline, slower, fail_if="itl_ms.p50>10%").exit_code == 1
    assert dagreplay.compare(baseline, steady("d", seed=3, token_scale=0.5)).metrics["ok"]["b"]


def test_the_plots_and_the_export_of_a_steady_run_cover_its_window():
    run = steady("a")
    for curve, metric in zip(
        run.plot("latency").data, ("ttft_ms", "itl_ms", "latency_ms", "play_time_ms"), strict=True
    ):
        assert curve.x[100] == pytest.approx(run.metrics[metric]["p50"])
    assert run.metrics["play_time_ms"]["unfinished"]
    assert sum(len(bars.y) for bars in run.plot("plays").data) == len(run.plays.drop_nulls("end_s"))
    assert run.plays["lane"].null_count() == 0
    assert run.plot("load").layout.shapes[0].x1 == pytest.approx(run.window_s[0])
    spent = dagreplay.explain(run).facts
    assert sum(spent["parts_ns"].values()) == spent["duration_ns"] < 1.2 * 8 * 300e9
    folder = dagreplay.export(run, "aiperf")
    totals = json.loads((folder / "profile_export_aiperf.json").read_text())
    assert totals["time_to_first_token"]["p90"] == pytest.approx(run.metrics["ttft_ms"]["p90"])
    lines = [line["metadata"] for line in read_lines(folder / "profile_export.jsonl")]
    profiled = [line for line in lines if line["benchmark_phase"] == "profiling"]
    assert len(lines) > len(profiled) == run.metrics["steady"]["measured"]
    assert any(line["agent_depth"] and line["parent_correlation_id"][0].isdigit() for line in profiled)
    assert "not measured" in dagreplay.report(run).read_text(encoding="utf-8")


def test_a_goodput_that_falls_to_nothing_fails_the_gate():
    trace = synthetic("chains --plays 200 --turns 1")
    runs = (dagreplay.simulate(trace, rate=2, ttft_ms=200, settings={"frontend_ms": ms}) for ms in (5, 300))
    quick, slow = runs
    assert dagreplay.compare(quick, slow, fail_if=["goodput_per_s>5%"]).exit_code == 1
    assert slow.replicas["waiting"].mean() < 0.1  # The front end is no queue.
