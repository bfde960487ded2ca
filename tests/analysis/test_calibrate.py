import json
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

import dagreplay
from dagreplay.calibration.limits import limits_in_metrics
from dagreplay.runs.writer import writing_run
from tests.support.traces import synthetic

HIDDEN = {"base_ms": 7, "token_ms": 0.02, "attention_ms": 1.2e-6, "context_ms": 3e-5}


def agents(plays, seed):
    return dagreplay.example_trace(plays, seed=seed).transform(floors="roots", max_idle_s=2)


def hide_what_real_servers_hide():
    hidden = dict.fromkeys(("usage_cached_tokens", "queued_ns", "requeued_ns", "preemptions", "device_hit_tokens"))
    simulated = dagreplay.load_run("run")
    records, manifest = simulated.read_records(), simulated.manifest
    with writing_run(dagreplay.Trace(simulated.graph), "live", "run", overwrite=True) as writer:
        writer.begin(manifest.origin_perf_ns, manifest.replay, {}, {"description": "live", "endpoints": [{}]}, [])
        for record in records:
            writer.add(simulated.graph.index_of[record.request_id], replace(record, **hidden, replica=0))
        writer.finish(manifest.ending(), None)


@pytest.mark.parametrize(("base", "blind"), [({}, False), ({"max_sequences": 4}, False), ({"replicas": 2}, True)])
def test_a_fit_predicts_another_trace_within_3_percent(base, blind):
    dagreplay.simulate(agents(24, 1), "run", server={**base, "step": HIDDEN}, lanes=12)
    if blind:
        hide_what_real_servers_hide()
    fit = dagreplay.calibrate("run", "fit.toml", server=base)
    assert (fit.exit_code, len(fit.notes)) == (0, blind)
    assert not {"token_ms", "context_ms"} & {*fit.undetermined}
    truth, predicted = (
        dagreplay.simulate(agents(60, 2), server=server, lanes=6).metrics
        for server in ({**base, "step": HIDDEN}, "fit.toml")
    )
    for metric in ("latency_ms", "ttft_ms"):
        assert predicted[metric]["mean"] == pytest.approx(truth[metric]["mean"], rel=0.03)


def test_coefficients_that_the_run_cannot_determine_are_named():
    dagreplay.simulate(synthetic("chains --plays 8 --turns 5"), "run", server={"step": HIDDEN}, lanes=1)
    assert {"base_ms", "decode_ms", "attention_ms", "context_ms"} <= set(
        dagreplay.calibrate("run", server={}).undetermined
    )


def test_a_poor_fit_fails_and_writes_nothing(cli):
    dagreplay.simulate(agents(4, 1), "run", server="random", settings={"ttft_spread": 3, "itl_spread": 3}, lanes=3)
    result = cli("calibrate", "run", "--out", "fit.toml")
    assert (result.code, "FAILED" in result.out, Path("fit.toml").exists()) == (1, True, False)


def test_a_run_with_too_few_requests_is_refused(cli):
    dagreplay.simulate(synthetic("chains --plays 1 --turns 3"), "run")
    result = cli("calibrate", "run")
    assert (result.code, "--repeat" in result.err) == (2, True)


def test_a_measurement_that_cannot_be_fitted_is_refused_with_its_own_way_out(cli):
    Path("table.csv").write_text("start_s,end_s,input_tokens,output_tokens\n" + "0,1,9,9\n" * 8)
    dagreplay.import_run("table.csv", "run")
    for given, remedy in (("table.csv", "dagreplay import"), ("run", "ttft_s")):
        result = cli("calibrate", given)
        assert (result.code, remedy in result.err) == (2, True)


def test_a_file_that_cannot_be_written_is_refused_before_the_server_is_loaded():
    Path("file").touch()
    with dagreplay.serve("fixed") as server, pytest.raises(dagreplay.InputError, match="cannot be written"):
        dagreplay.calibrate(url=server.url, out="file/fit.toml", budget_s=1)
    assert not Path("runs").exists()


def test_the_file_that_is_written_gives_the_errors_that_are_reported_and_not_the_bases_claims():
    dagreplay.simulate(agents(8, 1), "run", server={"replicas": 2, "router": "session", "step": HIDDEN}, lanes=4)
    fit = dagreplay.calibrate("run", "fit.toml", server={"basis": {"source": "a guess", "tpot_error": 0.3}})
    predicted = dagreplay.simulate("run", server="fit.toml")
    assert {name: miss.simulated_ms for name, miss in fit.checks[0].misses.items()} == pytest.approx(
        {name: predicted.metrics[f"{name}_ms"]["p50" if name == "ttft" else "mean"] for name in fit.checks[0].misses}
    )
    assert "Outside the range" not in repr(predicted) and "a guess" not in Path("fit.toml").read_text()


def test_a_base_too_small_for_the_run_is_refused():
    dagreplay.simulate(agents(8, 1), "run", lanes=2)
    with pytest.raises(dagreplay.InputError, match="Raise context_tokens"):
        dagreplay.calibrate("run", settings={"context_tokens": 12_000})


REAL_SERVER = {
    "block_tokens": 16,
    "kv_blocks": 80_000,
    "async_scheduling": True,
    "frontend_ms": 6,
    "step": {"base_ms": 8, "context_ms": 2e-5, "prefill_floor_ms": 45, "token_curve": [[128, 1], [2048, 50]]},
}


def test_two_loads_predict_a_third_and_a_load_beyond_them_is_said_to_be_unknown(cli):
    for lanes in (2, 24):
        dagreplay.simulate(agents(lanes + 8, lanes), f"at-{lanes}", server=REAL_SERVER, lanes=lanes)
    assert cli("calibrate", "at-2", "at-24", "--set", "kv_blocks=80000", "--out", "fit.toml").code == 0
    written = tomllib.loads(Path("fit.toml").read_text())
    assert written["step"]["prefill_floor_ms"] == pytest.approx(45, rel=0.05)
    assert written["fitted"]["batch"][1] <= 2 * 24
    truth, predicted = (
        dagreplay.simulate(agents(40, 9), server=server, lanes=8) for server in (REAL_SERVER, "fit.toml")
    )
    for metric in ("latency_ms", "itl_ms", "ttft_ms"):
        assert predicted.metrics[metric]["p50"] == pytest.approx(truth.metrics[metric]["p50"], rel=0.03)
    assert "Outside the range" not in repr(predicted)
    assert "Outside the range" in repr(dagreplay.simulate(agents(80, 9), server="fit.toml", lanes=80))
    swept = dagreplay.sweep(agents(80, 9), server="fit.toml", vary={"lanes": [8, 80]}, jobs=1)
    assert repr(swept).count("outside the fit") == 1


@pytest.mark.parametrize(
    "hidden",
    [
        {"replicas": 3, "router": "session"},
        {"scheduler": "prefill-first"},
        {"max_sequences": 3},
        {"async_scheduling": False},
    ],
)
def test_the_switches_that_the_base_leaves_open_are_found(hidden):
    dagreplay.simulate(agents(16, 1), "run", server={"async_scheduling": True, "step": HIDDEN, **hidden}, lanes=8)
    fit = dagreplay.calibrate("run")
    expected = {"async_scheduling": True, "scheduler": "decode-first", "max_batched_tokens": 8192, **hidden}
    assert ({key: fit.server[key] for key in expected}, fit.error < 0.05) == (expected, True)


def test_a_run_that_thrashes_predicts_a_lighter_load():
    base = {"kv_blocks": 2000, "async_scheduling": False, "scheduler": "decode-first", "max_batched_tokens": 8192}
    run = dagreplay.simulate(agents(32, 1), server={**base, "step": HIDDEN}, lanes=16)
    assert run.records["preemptions"].sum() > 0
    truth, predicted = (
        dagreplay.simulate(agents(24, 2), server=server, lanes=3).metrics
        for server in ({**base, "step": HIDDEN}, dagreplay.calibrate(run, server=base).server)
    )
    for metric in ("latency_ms", "itl_ms"):
        assert predicted[metric]["mean"] == pytest.approx(truth[metric]["mean"], rel=0.03)


def test_a_server_whose_requests_and_context_are_as_dear_as_on_a_cpu_is_fitted():
    base = {"async_scheduling": False, "max_sequences": 4, "block_tokens": 16}
    step = {"base_ms": 10, "token_ms": 3, "sequence_ms": 15, "context_ms": 0.06, "attention_ms": 2e-3}
    server = {**base, "step": step}

    def simulated(server, prompt_tokens, lanes):
        trace = synthetic(f"agents --plays 6 --prompt-tokens {prompt_tokens} --output-tokens 16 --seed {lanes}")
        return dagreplay.simulate(trace, server=server, lanes=lanes, time_scale=0)

    fit = dagreplay.calibrate([simulated(server, 512, 1), simulated(server, 128, 4)], server=base)
    truth, predicted = (simulated(either, 256, 3).metrics for either in (server, fit.server))
    for metric in ("latency_ms", "itl_ms"):
        assert predicted[metric]["mean"] == pytest.approx(truth[metric]["mean"], rel=0.03)


def test_a_router_that_the_base_names_is_the_one_that_is_validated():
    dagreplay.simulate(agents(8, 1), "run", server={"replicas": 3, "router": "session", "step": HIDDEN}, lanes=6)
    fit = dagreplay.calibrate("run", "fit.toml", server={"replicas": 3, "router": "round-robin"})
    measured, simulated = fit.checks[0].cache_reuse
    assert (fit.server["router"], measured - simulated > 0.1, "router" in fit.notes[0]) == ("round-robin", True, True)


def test_a_server_is_measured_with_no_trace_within_the_time_given():
    quick = {"block_tokens": 32, "kv_blocks": 300, "context_tokens": 900, "step": {"base_ms": 3, "token_ms": 0.05}}
    with dagreplay.serve(quick) as server:
        fit = dagreplay.calibrate(url=server.url, budget_s=4, settings={"max_sequences": 4})
    limits = ("block_tokens", "kv_blocks", "context_tokens")
    assert {key: (fit.server[key], fit.origins[key]) for key in limits} == {
        key: (quick[key], "read from the server") for key in limits
    }
    runs = [dagreplay.load_run(check.run) for check in fit.checks]
    assert sum(run.manifest.replay.duration_s for run in runs) <= 4
    assert {run.manifest.replay.lanes for run in runs} >= {1, 4}


def test_runs_and_a_url_are_not_given_together(cli):
    for arguments in ((), ("run", "--url", "http://127.0.0.1:1")):
        result = cli("calibrate", *arguments)
        assert (result.code, "either" in result.err) == (2, True)


def test_limits_are_read_from_real_servers_metrics(public_data):
    vllm, dynamo = (
        limits_in_metrics((public_data / f"wire/{name}-metrics.txt").read_text()) for name in ("vllm", "dynamo")
    )
    assert vllm == {"block_tokens": 32, "kv_blocks": 677}
    sizes = {"context_tokens": 8192, "block_tokens": 64, "kv_blocks": 200}
    assert dynamo == {**sizes, "max_sequences": 256, "max_batched_tokens": 8192}


@pytest.mark.parametrize(
    ("page", "limits"),
    [
        (
            'sglang:max_total_num_tokens{tp_rank="0"} 6400.0\nsglang:page_size 64\n',
            {"block_tokens": 64, "kv_blocks": 100},
        ),
        ('vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1\n', {}),
        ("<html>{Not found}</html>", {}),
        (None, {}),
    ],
)
def test_a_metrics_page_gives_only_what_it_really_says(page, limits):
    assert limits_in_metrics(page) == limits


def test_a_fit_to_real_gpu_runs_predicts_another_load(public_data):
    folder = public_data / "gpu/b200-deepseek-r1-fp4-tp8"
    facts = json.loads((folder / "server.json").read_text())
    facts |= facts["runs"]["c8"]
    base = {
        "block_tokens": facts["block_size"],
        "kv_blocks": facts["kv_blocks"],
        "max_batched_tokens": facts["max_num_batched_tokens"],
    }
    low, middle, high = (dagreplay.import_run(folder / f"{name}.csv.gz", name) for name in ("c1", "c2", "c8"))
    predicted = dagreplay.simulate(middle, server=dagreplay.calibrate([low, high], server=base).server)
    for metric, figure in (("latency_ms", "mean"), ("itl_ms", "mean"), ("ttft_ms", "p50")):
        assert predicted.metrics[metric][figure] == pytest.approx(middle.metrics[metric][figure], rel=0.1)
