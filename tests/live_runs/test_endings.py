import os
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

import dagreplay
from benchmarks.servers import referee
from tests.support.processes import children_of, is_alive, line_count, linux_only, started, wait_until
from tests.support.traces import edge, records_of, row, synthetic, write_trace

LONG_WAIT = (
    row("done"),
    row("hung", edge("done")),
    row("later", edge("done", 600_000)),
    row("unstarted", play="q", floor=600_000),
)


@linux_only
@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGINT, 2)])
def test_a_signal_leaves_a_complete_folder_and_no_process(number, workers):
    with referee("--fault", "hung=stall") as server:
        arguments = "run", write_trace(*LONG_WAIT), "--out", "run", "--url", server.url, "--workers", workers
        with started(*arguments, start_new_session=True) as process:
            wait_until(lambda: line_count("run/records.jsonl"))
            children = children_of(process.pid)
            os.killpg(process.pid, number)
            assert process.wait() == 128 + number
            assert "CUT OFF" in process.stdout.read()
    assert [record["status"] for record in records_of("run").values()] == ["ok", "cancelled", "cancelled", "cancelled"]
    assert dagreplay.verify("run")
    assert (len(children), any(map(is_alive, children))) == (workers * (workers > 1), False)


@pytest.mark.parametrize("workers", [1, 2])
def test_duration_cancels_what_is_left_and_is_no_failure(workers):
    with referee("--fault", "hung=stall") as server:
        run = dagreplay.run(write_trace(*LONG_WAIT), "run", url=server.url, duration_s=1, workers=workers)
    hung = records_of("run")["hung"]
    assert (run.exit_code, run.counts["cancellations"], run.manifest.plays_never_started) == (0, 3, ["q"])
    assert hung["start_perf_ns"] < run.manifest.origin_perf_ns + 10**9 <= hung["end_perf_ns"]
    assert hung["body_sha256"] == server.replayed[-1]["body_sha256"]


@linux_only
@pytest.mark.parametrize("workers", [1, 2])
def test_after_kill_9_the_records_so_far_are_there_and_called_incomplete(cli, workers):
    with referee("--fault", "hung=stall") as server:
        arguments = "run", write_trace(*LONG_WAIT), "--out", "run", "--url", server.url, "--workers", workers
        with started(*arguments) as process:
            wait_until(lambda: line_count("run/records.jsonl"))
            children = children_of(process.pid)
        wait_until(lambda: not any(map(is_alive, children)))
    with Path("run/records.jsonl").open("a") as file:
        file.write('{"request_id":"hu')
    assert dagreplay.load_run("run").records["request_id"].to_list() == ["done"]
    verified = cli("verify", "run")
    assert (verified.code, "INCOMPLETE" in verified.out, "INCOMPLETE" in cli("explain", "run").out) == (1, True, True)
    assert "INCOMPLETE" in dagreplay.report("run").read_text(encoding="utf-8")


@linux_only
def test_a_dead_worker_fails_its_plays_and_the_others_finish():
    trace = synthetic("chains --plays 6 --turns 10 --delay-ms 30")
    with (
        referee() as server,
        started("run", trace, "--out", "run", "--url", server.url, "--workers", 2, "--lanes", 2) as process,
    ):
        wait_until(lambda: line_count("run/records.jsonl"))
        os.kill(children_of(process.pid)[0], signal.SIGKILL)
        assert process.wait() == 1
    failed = [record for record in records_of("run").values() if record["status"] != "ok"]
    assert len({record["play_id"] for record in failed}) == 1
    assert all("died" in record["error"] for record in failed)
    assert set(Counter(entry["request_id"] for entry in server.replayed).values()) == {1}
    assert dagreplay.verify("run")


@linux_only
def test_a_disk_that_takes_no_more_stops_the_run_with_a_clear_error():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    trace = synthetic("chains --plays 1 --turns 300 --delay-ms 5")
    with (
        referee() as server,
        started("run", trace, "--out", "run", "--url", server.url, preexec_fn=limit_file_size) as process,
    ):
        assert process.wait() == 1
        assert process.stderr.readlines()[-1].startswith("error: The run stopped because run cannot be written")
    assert len(dagreplay.load_run("run").records) < len(server.replayed) < 300


@linux_only
@pytest.mark.parametrize(("hard_limit", "code"), [(1000, 0), (100, 2)])
def test_the_open_file_limit_is_raised_or_the_need_is_named(hard_limit, code):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard_limit))

    trace = synthetic("chains --plays 150 --turns 1")
    with (
        referee("--ttft-ms", 200) as server,
        started("run", trace, "--url", server.url, preexec_fn=limit_files) as process,
    ):
        assert (process.wait(), "ulimit -n" in process.stderr.read()) == (code, bool(code))


@linux_only
def test_a_late_client_says_so_and_names_the_remedy():
    trace = write_trace(row("a"), row("late", edge("a", 1000)))
    with referee() as server, started("run", trace, "--out", "run", "--url", server.url) as process:
        wait_until(lambda: line_count("run/records.jsonl"))
        process.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        process.send_signal(signal.SIGCONT)
        assert "The client was a bottleneck" in (summary := process.stdout.read())
    assert "--workers" in summary
    slow_model = dagreplay.simulate(trace, server="fixed", settings={"client.prepare_ms": 50})
    assert "--workers" not in repr(slow_model)
