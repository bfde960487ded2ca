import os
import signal
from collections import Counter

import pytest

import dagreplay
from benchmarks.servers import referee
from tests.support.processes import children_of, line_count, linux_only, started, wait_until
from tests.support.steady_oracle import judge_steady_folder
from tests.support.traces import read_lines, records_of, row, synthetic, write_trace

BRIEFLY = {"steady": True, "warmup_s": 0.2, "duration_s": 0.8}


@pytest.fixture
def trace():
    return dagreplay.convert(synthetic("agents --plays 3 --prompt-tokens 256"), "fast.jsonl", time_scale=0.005)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("load", [{"lanes": 5}, {"rate": 20}])
def test_the_server_sees_each_request_once_and_each_pass_with_prompts_of_its_own(trace, load, workers):
    with referee("--ttft-ms", 3) as server:
        run = dagreplay.run(trace, "run", url=server.url, workers=workers, ttft_ms=10_000, **load, **BRIEFLY)
    judge_steady_folder(trace, "run")
    records = records_of("run")
    assert (run.exit_code, bool(dagreplay.verify(run)), run.metrics["targets"]["attainment"]) == (0, True, 1)
    assert set(Counter(entry["request_id"] for entry in server.replayed).values()) == {1}
    assert {entry["request_id"] for entry in server.replayed} >= {n for n, r in records.items() if r["status"] == "ok"}
    copy_of_text, header_of_session = {}, {}
    for entry in server.replayed:
        record, copy = records[entry["request_id"]], entry["request_id"].rpartition("~")[0]
        assert entry["max_tokens"] == record["output_length"]
        assert copy_of_text.setdefault(entry["blocks"][0], copy) == copy
        assert (
            header_of_session.setdefault((record["play_id"], record["session_id"]), entry["session"])
            == entry["session"]
        )
    assert len(set(header_of_session.values())) == len(header_of_session)
    assert len(set(copy_of_text.values())) > 2


@pytest.mark.parametrize("workers", [1, 2])
def test_a_session_resumes_on_the_url_that_its_primer_went_to(workers):
    trace = synthetic("chains --plays 2 --turns 50 --delay-ms 20")
    with referee() as first, referee() as second:
        run = dagreplay.run(trace, url=[first.url, second.url], lanes=7, workers=workers, **BRIEFLY)
    sent = run.records.drop_nulls("replica")
    assert sum(admission.primes for admission in run.admissions) >= 6
    assert (sent["replica"].n_unique(), sent.n_unique(["play_id", "replica"])) == (2, sent["play_id"].n_unique())


@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_that_stops_answering_is_waited_for_only_through_the_grace(workers):
    trace = write_trace(row("a"))
    with referee("--fault", "a=stall", "--fault", "1~a=stall") as server:
        options = {"warmup_s": 0, "duration_s": 0.3, "grace_s": 0.3, "workers": workers}
        run = dagreplay.run(trace, url=server.url, steady=True, lanes=2, **options)
    assert (run.exit_code, run.metrics["steady"]["unfinished"], run.metrics["latency_ms"]["p50"] > 300) == (1, 2, True)
    assert dagreplay.verify(run)


@linux_only
@pytest.mark.parametrize("victim", ["run", "worker"])
def test_an_interrupt_or_a_dead_worker_leaves_a_folder_that_verifies(trace, victim):
    with referee("--ttft-ms", 3) as server:
        options = "--steady", "--lanes", 4, "--workers", 2, "--warmup-s", 0, "--duration-s", 2
        with started("run", trace, "--out", "run", "--url", server.url, *options) as process:
            wait_until(lambda: line_count("run/records.jsonl") > 40)
            if victim == "run":
                process.send_signal(signal.SIGINT)
            else:
                os.kill(children_of(process.pid)[0], signal.SIGKILL)
            assert process.wait() == (130 if victim == "run" else 1)
    assert dagreplay.verify("run").breaches == []
    assert all(record["phase"] for record in read_lines("run/records.jsonl"))
    assert (dagreplay.load_run("run").metrics["duration_s"] == 2) == (victim == "worker")


def test_the_time_that_a_lane_backs_off_counts_as_the_requests_that_it_would_have_sent():
    with referee("--ttft-ms", 20, "--fault", "5~a=http429") as server:
        options = {"warmup_s": 0, "duration_s": 0.8, "ttft_ms": 10_000, "attainment": 0.7}
        run = dagreplay.run(write_trace(row("a")), url=server.url, steady=True, lanes=1, **options)
    attained = run.metrics["targets"]
    served_s = run.records.filter(status="error")["end_s"].item()
    assert (attained["requests_met"], attained["requests_judged"], attained["met"]) == (5, 6, False)
    assert attained["attainment"] == pytest.approx(served_s / 0.8, abs=0.1)


@linux_only
@pytest.mark.parametrize(("warmup_s", "verdict"), [(60, "before anything was measured"), (0, "the targets are met")])
def test_an_interrupt_is_not_blamed_on_the_server(warmup_s, verdict):
    trace = synthetic("chains --plays 2 --turns 5 --delay-ms 0 --output-tokens 2")
    with referee("--ttft-ms", 20, "--itl-ms", 5) as server:
        options = "--steady", "--lanes", 4, "--warmup-s", warmup_s, "--ttft-ms", 1000, "--attainment", 1
        with started("run", trace, "--out", "run", "--url", server.url, *options) as process:
            wait_until(lambda: line_count("run/records.jsonl") > 250)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
    assert verdict in dagreplay.load_run("run").manifest.verdict
