import json
import signal
import subprocess
from pathlib import Path

import pytest
from aiohttp import web

import dagreplay
from benchmarks.measure import DAGREPLAY
from benchmarks.servers import free_port
from tests.support.scripted import exact, scripted
from tests.support.traces import FIXTURE, synthetic

SLOTS = {"block_tokens": 16, "max_sequences": 4, "step": {"base_ms": 20}}
QUICK = ("--time-scale", 0, "--repeat", 3)


def test_a_live_grid_agrees_with_its_prediction_and_each_point_is_a_run():
    trace = synthetic("chains --plays 6 --turns 6 --output-tokens 5 --delay-ms 20")
    steady = {"steady": True, "warmup_s": 0.3, "duration_s": 1.5, "ttft_ms": 120, "scrape_s": 0.05, "jobs": 1}
    with dagreplay.serve(SLOTS) as endpoint:
        sweep = dagreplay.sweep(trace, "sweep", url=endpoint.url, server=SLOTS, vary={"lanes": [2, 16]}, **steady)
    assert [row["meets_targets"] for row in sweep.rows] == [True, False]
    assert (sweep.exit_code, sweep.answers[0].value, sweep.prediction.answers[0].value) == (0, 2, 2)
    heavy, predicted = sweep.rows[1], sweep.prediction.rows[1]
    assert heavy["requests_per_s"] == pytest.approx(predicted["requests_per_s"], rel=0.15)
    assert heavy["mean_waiting"] == pytest.approx(predicted["mean_waiting"], rel=0.15)
    runs = [dagreplay.load_run(sweep.folder / row["run"]) for row in sweep.rows]
    assert [run.metrics["requests_per_s"] for run in runs] == sweep.table["requests_per_s"].to_list()
    assert all(map(dagreplay.verify, runs))
    assert "Measured / predicted" in repr(dagreplay.load_sweep("sweep"))
    assert {"measured", "predicted"} <= {trace.name for trace in sweep.plot().data}


def test_a_live_search_starts_from_the_prediction_and_keeps_to_its_budget():
    trace = synthetic("chains --plays 6 --turns 6 --output-tokens 5 --delay-ms 0")
    search = {"find": "lanes", "ttft_ms": 160, "warmup_s": 0.2, "duration_s": 0.4, "jobs": 1, "scrape_s": 0}
    with dagreplay.serve(SLOTS) as endpoint:
        search |= {"url": endpoint.url, "server": SLOTS, "budget_requests": 20_000}
        first = dagreplay.sweep(trace, "sweep", budget_windows=1, **search)
        assert first.table["lanes"].to_list() == [first.prediction.answers[0].value]
        assert "--budget-windows" in first.answers[0].text
        longer = dagreplay.sweep(trace, "sweep", budget_windows=3, **search)
    assert (sum(longer.table["windows"]), len(list(Path("sweep/points").iterdir()))) == (3, 3)
    assert len(longer.points) == 2


def test_points_never_share_a_prompt_or_the_server_and_no_secret_is_stored(cli):
    with scripted() as (url, calls):
        flags = ("--url", url.replace("//", "//me:secret-word@"), "--header", "x-team: secret-team", "--salt", "s")
        assert cli("sweep", FIXTURE, *QUICK, *flags, "--vary", "lanes=1,2", "--out", "sweep").code == 0
    bodies = [call.raw for call in calls if call.id]
    assert (len(bodies), set(bodies[:27]) & set(bodies[27:])) == (54, set())
    first, second = (dagreplay.load_run(f"sweep/points/lanes={n}").records for n in (1, 2))
    assert first["end_perf_ns"].max() < second["start_perf_ns"].min()
    assert not [path for path in Path("sweep").rglob("*.*") if b"secret-" in path.read_bytes()]


def test_a_point_lost_to_an_outage_is_measured_again_and_no_other_is(cli):
    async def answer(call):
        is_down = outage and sum(bool(earlier.id) for earlier in calls) > 27
        return web.Response(status=500, text="down") if call.id and is_down else await exact(call)

    with scripted(answer) as (url, calls):
        command = ("sweep", FIXTURE, *QUICK, "--url", url, "--vary", "lanes=1,2", "--out", "sweep", "--json")
        outage = True
        broken = cli(*command)
        outage = False
        calls.clear()
        resumed = cli(*command)
        assert sum(bool(call.id) for call in calls) == 27
        Path("sweep/points/notes.txt").write_text("mine")
        assert (
            cli("sweep", FIXTURE, *QUICK, "--url", url, "--vary", "lanes=3", "--out", "sweep", "--overwrite").code == 0
        )
    statuses = [[point["status"] for point in json.loads(result.out)["points"]] for result in (broken, resumed)]
    assert (broken.code, resumed.code, statuses) == (1, 0, [["ok", "failed"], ["ok", "ok"]])
    assert sorted(path.name for path in Path("sweep/points").iterdir()) == ["lanes=3", "notes.txt"]


def test_an_interrupted_sweep_keeps_its_finished_points_and_resumes(cli):
    with dagreplay.serve("fixed") as endpoint:
        flags = ["--url", endpoint.url, "--vary", "time_scale=0,1", "--scrape-s", "0", "--out", "sweep"]
        with subprocess.Popen([*DAGREPLAY, "sweep", FIXTURE, *flags], stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if "Measuring time_scale=1" in line)
            next(line for line in process.stderr if "Replaying" in line)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130
        assert len(dagreplay.load_sweep("sweep").points) == 1
        resumed = cli("sweep", FIXTURE, *flags)
    assert (resumed.code, resumed.err.count("Measuring"), len(dagreplay.load_sweep("sweep").points)) == (0, 1, 2)


def test_what_a_live_sweep_cannot_do_is_refused_and_a_wrong_url_can_be_corrected(cli):
    nowhere = ("--url", f"http://127.0.0.1:{free_port()}", "--out", "sweep")
    for flags, said in (
        ((*nowhere, "--vary", "replicas=1,2"), "not the server's replicas"),
        ((*nowhere, "--find", "replicas", "--lanes", 2, "--ttft-ms", 9), "not the server's replicas"),
        (("--vary", "lanes=1,2", "--workers", 2), "need --url"),
        ((*nowhere, "--vary", "lanes=1,2"), "127.0.0.1"),
    ):
        result = cli("sweep", FIXTURE, *flags)
        assert (result.code, said in result.err) == (2, True)
    with scripted() as (url, _):
        assert cli("sweep", FIXTURE, *QUICK, "--url", url, "--out", "sweep", "--vary", "lanes=1").code == 0
    assert "another mode" in cli("sweep", FIXTURE, *QUICK, "--out", "sweep", "--vary", "lanes=1").err
