import csv
import gzip
import json
import random
import statistics
from contextlib import suppress
from pathlib import Path

import pytest

import dagreplay
from tests.support.traces import FIXTURE, read_lines
from tests.traces.results import (
    WRITERS,
    Timed,
    aiperf,
    aiperf_row,
    closed_loop,
    guidellm,
    guidellm_benchmark,
    open_loop,
    saved,
    table,
    vllm_bench,
)

THREE = [Timed(10, 0.25, 11.25, 100, 11), Timed(10.5, 0.5, 13, 200, 5), Timed(15, 0.125, 15.125, 300, 1)]
FAILURE = Timed(12, 0, 12, 50, 0, "Too Many Requests")
TOOLS = [name for name in WRITERS if name != "request table"]


def imported(text, **options):
    run = dagreplay.import_run(saved(text), "run", overwrite=True, **options)
    assert dagreplay.verify("run")
    return run


def column(run, name):
    return run.records.sort("start_perf_ns")[name].to_list()


def load_of(run):
    return run.manifest.server["description"].partition("under ")[2]


@pytest.mark.parametrize("tool", WRITERS)
def test_each_request_keeps_its_start_its_times_and_its_lengths(tool):
    run = imported(WRITERS[tool](THREE[::-1]))
    assert run.manifest.sources == [{"path": "results", "format": tool.removesuffix(", older")}]
    assert [(at - run.manifest.origin_perf_ns) / 1e9 for at in column(run, "start_perf_ns")] == [0, 0.5, 5]
    assert column(run, "ttft_ms") == pytest.approx([250, 500, 125])
    assert column(run, "itl_ms") == pytest.approx([100, 500, None])
    assert column(run, "latency_ms") == pytest.approx([1250, 2500, 125])
    assert column(run, "usage_prompt_tokens") + column(run, "usage_completion_tokens") == [100, 200, 300, 11, 5, 1]


@pytest.mark.parametrize("tool", TOOLS)
def test_a_failed_request_is_in_the_run_and_in_no_latency_and_the_import_succeeds(cli, tool):
    assert cli("import", saved(WRITERS[tool]([*THREE, FAILURE])), "--out", "run").code == 0
    run = dagreplay.load_run("run")
    assert (run.counts["ok"], run.counts["errors"], bool(dagreplay.verify(run))) == (3, 1, True)
    assert run.manifest.first_failure.endswith(": Too Many Requests")
    assert run.metrics["latency_ms"]["mean"] == pytest.approx(3875 / 3)


@pytest.mark.parametrize("tool", TOOLS)
def test_results_that_are_given_as_a_trace_are_named_with_the_way_out(tool):
    with pytest.raises(dagreplay.InputError, match=f"result file of {tool.partition(',')[0]}.*dagreplay import"):
        dagreplay.load(saved(WRITERS[tool](THREE)))


@pytest.mark.parametrize("tool", WRITERS)
def test_results_as_people_save_them_give_the_same_run(tool):
    clean = imported(text := WRITERS[tool](THREE)).metrics
    Path("saved").write_bytes(gzip.compress((text.replace("\n", "\r\n") + "\r\n\r\n").encode("utf-8-sig")))
    assert dagreplay.import_run("saved").metrics == clean


@pytest.mark.parametrize("tool", WRITERS)
def test_damaged_results_are_imported_or_refused_and_never_crash(tool):
    chance, text = random.Random(tool), WRITERS[tool]([*THREE, *[FAILURE] * (tool in TOOLS)])
    digits = [at for at, character in enumerate(text) if character.isdigit()]
    for _ in range(40):
        at = chance.choice(digits)
        scrap = chance.choice(["", "0", "-1", "9e30", "99999", "null", "NaN", "[]", '"', "\n"])
        with suppress(dagreplay.InputError):
            imported(text[:at] + scrap + text[at + chance.choice([1, 1, 2, 10_000]) :])


def test_vllm_marks_a_failure_by_an_empty_reason_or_a_traceback_and_only_the_cause_is_kept():
    traceback = 'Traceback (most recent call last):\n  File "/home/ottoline/x.py"\nTimeoutError\n'
    run = imported(vllm_bench([*THREE, FAILURE._replace(error=""), Timed(16, 0, 16, 9, 0, traceback)]))
    assert [error for error in column(run, "error") if error] == ["no reply", "TimeoutError"]
    assert not any(b"ottoline" in path.read_bytes() for path in Path("run").iterdir())


@pytest.mark.parametrize("rate", ["inf", float("inf")])
def test_without_start_times_an_unlimited_rate_gives_them_and_the_summary_says_so(rate):
    run = imported(vllm_bench(THREE, start_times=None, request_rate=rate, max_concurrency=2))
    assert [(at - run.manifest.origin_perf_ns) / 1e9 for at in column(run, "start_perf_ns")] == [0, 0, 1.25]
    assert "no start_times" in repr(run) and "no start_times" in repr(dagreplay.simulate(run))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (vllm_bench(THREE, start_times=None), "arrivals are unknown"),
        ('{"mean_ttft_ms": 5, "total_input_tokens": 9}', "--save-detailed"),
        (vllm_bench(THREE, ttfts=[1]), "different lengths"),
        (vllm_bench(THREE, ttfts=[1, float("nan"), 1]), r"ttfts\[1\] is negative or not finite"),
        (vllm_bench(THREE) + "\n" + vllm_bench(THREE), "holds 2 benchmarks"),
        (aiperf([THREE[0], THREE[1]._replace(end_s=10.25, ttft_s=0)]).replace("-250.0", "1"), "results:2: .*before"),
        (aiperf(THREE).replace("input_sequence_length", "x"), "results:1: the request has no token counts"),
        ('[{"start_time": 1, "end_time": 2, "request": "x"}]', "no token counts"),
        (guidellm(), "no request"),
        (table([THREE[0]._replace(ttft_s=250)]), "results:2: ttft_s does not lie"),
        ("start_s,end_s,input_tokens,output_tokens,cached_tokens\n0,1,5,5,6\n", "cached_tokens is over"),
        (FIXTURE.read_text(), "holds no results for each request"),
        ("", "holds no results for each request"),
    ],
    ids=lambda value: value[:24],
)
def test_what_cannot_be_imported_is_refused_with_the_cause_and_leaves_no_folder(text, cause):
    with pytest.raises(dagreplay.InputError, match=cause):
        imported(text)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("requests", "load"),
    [
        (closed_loop(1, 30), "1 client "),
        (closed_loop(8, 12), "8 clients"),
        (closed_loop(8, 200, ramp_s=5), "8 clients"),
        (closed_loop(64, 300, spread=0), "64 clients"),
        (closed_loop(200, 1000, latency_s=0.2, overhead_s=0.01), "200 clients"),
        (open_loop(0.5, 30, even=True), "open"),
        (open_loop(20, 200, 1.02, even=True, spread=0), "open"),
        (open_loop(20, 300), "open"),
        (open_loop(1000, 2000, 0.5), "open"),
        (open_loop(100, 1000, growth=0.3), "open"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_times_tell_a_closed_loop_from_an_open_one_even_if_that_is_fast_even_or_overloaded(requests, load):
    assert load in load_of(imported(aiperf(requests)))


def test_what_the_file_says_of_its_load_wins_over_the_times_and_the_user_over_both(cli):
    requests = closed_loop(4, 40)
    assert load_of(imported(vllm_bench(requests))) == "an open loop"
    assert load_of(imported(guidellm(guidellm_benchmark(THREE, "concurrent")))) == "a closed loop of 2 clients"
    assert load_of(imported(vllm_bench(requests, max_concurrency=4))).endswith("4 clients (judged from the times)")
    assert load_of(imported(aiperf(requests), loop="open")) == "an open loop"
    assert "a closed loop of 4 clients" in cli("import", saved(table(requests)), "--loop", "closed").out


def test_aiperfs_turns_go_on_from_their_replies_and_its_warm_up_and_connection_time_are_left_out():
    text = (
        aiperf_row(Timed(1, 0.5, 2, 999, 9), benchmark_phase="warmup")
        + aiperf_row(Timed(3, 0.5, 4, 64, 32), {"http_req_connection_overhead": 100}, x_correlation_id="s")
        + aiperf_row(Timed(9, 0.5, 10, 1, 4), {"usage_prompt_tokens": 120}, x_correlation_id="s")
    )
    run = imported(text)
    assert column(run, "ttft_ms") == pytest.approx([400, 500])
    assert [(r.input_length, r.reply_tokens, [e.delay_ns for e in r.edges]) for r in run.graph.requests] == [
        (64, 0, []),
        (120, 32, [5 * 10**9]),
    ]


@pytest.mark.parametrize(("cached", "hit_tokens"), [(None, 96), (96, 96), (0, 0)])
def test_a_prompt_that_aiperf_sends_again_is_a_cache_hit_unless_the_server_says_otherwise(cached, hit_tokens):
    usage = {} if cached is None else {"usage_prompt_cache_read_tokens": cached}
    rows = (
        aiperf_row(Timed(5 * n, 0.5, 5 * n + 1, 100, 4), usage if n == 2 else {}, conversation_id=entry)
        for n, entry in enumerate("aba")
    )
    predicted = dagreplay.simulate(imported("".join(rows)), settings={"block_tokens": 16})
    assert column(predicted, "usage_cached_tokens") == [0, 0, hit_tokens]
    assert ("more than once" in repr(predicted)) == (cached is None)


def test_what_was_in_flight_at_the_end_is_cut_off_and_what_was_given_up_before_has_failed():
    run = imported(guidellm(guidellm_benchmark(THREE, incomplete=[Timed(11, 1, 12, 9, 0), Timed(14, 1, 20, 9, 3)])))
    assert column(run, "status") == ["ok", "ok", "error", "cancelled", "ok"]
    assert run.metrics["play_time_ms"]["max"] == 6000


def test_one_of_several_benchmarks_is_chosen_and_taking_all_is_said():
    later = [request._replace(start_s=request.start_s + 99, end_s=request.end_s + 99) for request in THREE]
    text = guidellm(guidellm_benchmark(THREE[:2], "synchronous"), guidellm_benchmark(later, "concurrent"))
    assert [imported(text, benchmark=number).counts["ok"] for number in (1, 2, None)] == [2, 3, 5]
    assert "2 benchmarks are taken as one run" in repr(dagreplay.load_run("run"))
    assert imported(vllm_bench(THREE) + "\n" + vllm_bench(THREE[:1]), benchmark=2).counts["ok"] == 1
    for other in (text, table(THREE), aiperf(THREE)):
        with pytest.raises(dagreplay.InputError, match="Choose one"):
            imported(other, benchmark=3)


@pytest.mark.parametrize("older", [False, True])
def test_a_sample_of_a_benchmarks_requests_is_said_to_be_one_even_by_calibrate(older):
    run = imported(guidellm(guidellm_benchmark(open_loop(1, 8), total=500, older=older)))
    assert "only a sample" in repr(run) and "only a sample" in dagreplay.calibrate(run).notes[0]


def test_a_tables_session_without_prefix_tokens_shares_what_was_cached_with_its_own_history():
    rows = "0,1,64,9,a,0\n0,1,64,9,b,0\n5,6,100,9,a,64\n5,6,100,9,b,64\n"
    run = imported("start_s,end_s,input_tokens,output_tokens,session,cached_tokens\n" + rows)
    assert column(dagreplay.simulate(run, settings={"block_tokens": 16}), "usage_cached_tokens") == [0, 0, 64, 64]
    assert "no prefix_tokens" in repr(run)


def test_a_run_survives_an_export_to_aiperf_and_an_import():
    original = dagreplay.simulate(dagreplay.example_trace(4), "original", lanes=2)
    again = dagreplay.import_run(dagreplay.export(original, "aiperf"))
    for metric in ("ttft_ms", "itl_ms", "latency_ms"):
        assert again.metrics[metric]["mean"] == pytest.approx(original.metrics[metric]["mean"])


def test_a_real_aiperf_export_gives_aiperfs_own_figures_less_the_time_to_connect(public_data):
    run = dagreplay.import_run(folder := public_data / "aiperf-export")
    theirs = {name: found["avg"] for name, found in read_summary(folder).items()}
    connecting_ms = theirs["http_req_connection_overhead"]
    assert run.metrics["itl_ms"]["mean"] == pytest.approx(theirs["inter_token_latency"])
    assert run.metrics["ttft_ms"]["mean"] == pytest.approx(theirs["time_to_first_token"] - connecting_ms)
    assert run.metrics["latency_ms"]["mean"] == pytest.approx(theirs["request_latency"] - connecting_ms)
    assert (run.counts["ok"], bool(dagreplay.verify(run))) == (len(read_lines(folder / "profile_export.jsonl")), True)


def read_summary(folder):
    summary = json.loads((folder / "profile_export_aiperf.json").read_text())
    return {name: found for name, found in summary.items() if isinstance(found, dict) and "avg" in found}


def test_real_guidellm_and_inference_perf_files_give_their_own_times(public_data):
    path = public_data / "other-tools/guidellm.sample.json"
    listed = json.loads(path.read_text())["benchmarks"][0]["requests"]["successful"]
    theirs = [request["time_to_first_token_ms"] for request in listed]
    assert column(dagreplay.import_run(path, benchmark=1), "ttft_ms") == pytest.approx(theirs, abs=1e-3)
    run = dagreplay.import_run(public_data / "other-tools/inference-perf.per_request_lifecycle_metrics.json")
    assert (run.counts["ok"], run.counts["errors"], bool(dagreplay.verify(run))) == (5, 1, True)
    assert column(run, "ttft_ms")[:2] == pytest.approx([1000 / 9, 100])


@pytest.mark.parametrize(
    ("name", "load"),
    [("b200-llama-3.3-70b-fp4-tp2/c16", "16 clients"), ("rtx4090-llama-3.1-8b-tp1/sharegpt-10rps", "open")],
)
def test_a_real_request_table_keeps_its_figures_and_its_load(public_data, name, load):
    run = dagreplay.import_run(path := public_data / f"gpu/{name}.csv.gz")
    rows = list(csv.DictReader(gzip.decompress(path.read_bytes()).decode().splitlines()))
    latency_s = statistics.mean(float(row["end_s"]) - float(row["start_s"]) for row in rows)
    assert run.metrics["latency_ms"]["mean"] == pytest.approx(1000 * latency_s)
    assert run.metrics["ttft_ms"]["p50"] == pytest.approx(1000 * statistics.median(float(r["ttft_s"]) for r in rows))
    assert (run.counts["ok"], load in load_of(run), bool(dagreplay.verify(run))) == (len(rows), True, True)
