import os
import signal
from pathlib import Path

import polars as pl
import pytest

import dagreplay
from tests.support.processes import line_count, started, wait_until
from tests.support.traces import FIXTURE, synthetic

ONE_AT_A_TIME = {"max_sequences": 1, "step": {"base_ms": 10}}


@pytest.fixture
def closed_loop():
    """Each request takes 10 ms alone, so with N lanes on R replicas its TTFT is 10 N / R ms."""
    return synthetic("chains --plays 40 --turns 10 --delay-ms 0 --output-tokens 1")


def test_each_point_equals_a_simulation_of_it(cli):
    result = cli(
        "sweep", FIXTURE, "--out", "sweep", "--vary", "time_scale=0,0.5", "--vary", "step.base_ms=1,20", "--lanes", 1
    )
    table = pl.read_csv("sweep/sweep.csv")
    assert (result.code, len(table), Path("sweep/report.html").exists()) == (0, 4, True)
    for scale, base_ms, duration_s in table.select("time_scale", "step.base_ms", "duration_s").rows():
        run = dagreplay.simulate(FIXTURE, time_scale=scale, settings={"step.base_ms": base_ms}, lanes=1)
        assert duration_s == run.metrics["duration_s"]


def test_a_cut_off_does_not_excuse_what_was_already_too_slow(closed_loop):
    result = dagreplay.sweep(closed_loop, vary={"lanes": [2, 20]}, ttft_ms=50, duration_s=0.055, server=ONE_AT_A_TIME)
    assert result.table["plain_attainment"].to_list() == [1, 0.25]
    assert result.table["meets_targets"].to_list() == [True, False]


def test_an_underloaded_point_is_never_the_answer(closed_loop):
    result = dagreplay.sweep(closed_loop, vary={"lanes": [20, 21]}, ttft_ms=1e6, server=ONE_AT_A_TIME)
    assert (result.table["underloaded"].to_list(), result.answers[0].value) == ([False, True], 20)
    assert "--repeat 2" in repr(result)


@pytest.mark.parametrize("ending", ["raise", "die"])
def test_a_failed_point_loses_no_other(ending):
    def fragile(request, replicas):
        if len(replicas) == 2:
            return os._exit(1) if ending == "die" else 1 / 0
        return 0

    result = dagreplay.sweep(FIXTURE, vary={"replicas": [1, 2, 3]}, settings={"router": fragile})
    assert (result.table["status"].to_list(), result.exit_code) == (["ok", "failed", "ok"], 1)


def test_an_interrupted_sweep_resumes_and_another_sweep_is_refused(cli):
    arguments = [
        "sweep",
        synthetic("agents --plays 100"),
        "--out",
        "sweep",
        "--jobs",
        1,
        "--vary",
        "lanes=" + ",".join(map(str, range(1, 17))),
    ]
    with started(*arguments) as process:
        wait_until(lambda: line_count("sweep/points.jsonl"))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    done = Path("sweep/points.jsonl").read_bytes()
    Path("sweep/points.jsonl").write_bytes(done + b'{"values":{"la')
    assert not dagreplay.load_sweep("sweep").manifest.complete
    assert "Resuming" in cli(*arguments).err
    assert Path("sweep/points.jsonl").read_bytes().startswith(done)
    assert (line_count("sweep/points.jsonl"), pl.read_csv("sweep/sweep.csv")["lanes"].to_list()) == (
        16,
        list(range(1, 17)),
    )
    assert cli(*arguments, "--set", "replicas=2").code == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "nothing to sweep"),
        (["--vary", "lane=1"], "'lane'"),
        (["--vary", "lanes=0"], "lanes"),
        (["--find", "lanes"], "needs a target"),
        (["--vary", "lanes=1", "--lanes", "2"], "two ways"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(cli, options, cause):
    result = cli("sweep", FIXTURE, *options)
    assert (result.code, cause in result.err, Path("runs").exists()) == (2, True, False)
