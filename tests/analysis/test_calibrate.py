from pathlib import Path

import pytest
from msgspec.structs import replace

import dagreplay
from dagreplay.runs.writer import writing_run
from tests.support.traces import FIXTURE, synthetic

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
    dagreplay.simulate(agents(40, 1), "run", server={**base, "step": HIDDEN}, lanes=12)
    if blind:
        hide_what_real_servers_hide()
    fit = dagreplay.calibrate("run", "fit.toml", server=base)
    assert (fit.exit_code, fit.undetermined, len(fit.notes)) == (0, [], 2 * blind)
    truth, predicted = (
        dagreplay.simulate(agents(120, 2), server=server, lanes=6).metrics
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
    dagreplay.simulate(agents(12, 1), "run", server="random", settings={"ttft_spread": 3, "itl_spread": 3}, lanes=3)
    result = cli("calibrate", "run", "--out", "fit.toml")
    assert (result.code, "FAILED" in result.out, Path("fit.toml").exists()) == (1, True, False)


def test_a_run_with_no_play_to_hold_out_is_refused(cli):
    dagreplay.simulate(FIXTURE, "run", plays=1)
    result = cli("calibrate", "run")
    assert (result.code, "--repeat" in result.err) == (2, True)


def test_a_base_too_small_for_the_run_is_refused():
    dagreplay.simulate(agents(8, 1), "run", lanes=2)
    with pytest.raises(dagreplay.InputError, match="Raise context_tokens"):
        dagreplay.calibrate("run", settings={"context_tokens": 12_000})
