"""A run that is cut off counts what was unfinished, and nothing that was never sent."""

import pytest

import dagreplay
from tests.support.traces import FIXTURE, edge, row, synthetic, write_trace

SLOW_SERVER = {"max_sequences": 2, "step": {"base_ms": 100}}


@pytest.fixture
def queued():
    """Two run at a time, and each takes a second."""
    return write_trace(*(row(f"{n}", play=f"p{n}", ids=(n,), output=10) for n in range(8)))


def test_waits_count_as_lower_bounds_and_tokens_when_they_arrive(queued):
    run = dagreplay.simulate(queued, "run", server=SLOW_SERVER, lanes=8, duration_s=1.55)
    ttft, measured = run.metrics["ttft_ms"], run.metrics
    assert (ttft["count"], ttft["unfinished"], ttft["p99"], "p99" in ttft["lower_bounds"]) == (8, 4, 1550, True)
    assert measured["output_tokens_per_s"] == pytest.approx((2 * 10 + 2 * 5) / 1.55)
    assert (measured["itl_ms"]["count"], measured["itl_ms"]["max"], measured["play_time_ms"]["unfinished"]) == (
        4,
        100,
        6,
    )
    assert dagreplay.verify(run)


def test_a_stateless_model_counts_the_tokens_of_a_cut_stream():
    run = dagreplay.simulate(write_trace(row("a", output=100)), server="fixed", duration_s=0.105)
    assert (run.records["streamed_tokens"].item(), run.metrics["itl_ms"]["max"], run.exit_code) == (9, 10, 1)


def test_compare_sweep_and_report_show_lower_bounds_as_such(queued):
    light, heavy = (
        dagreplay.simulate(queued, f"run{lanes}", server=SLOW_SERVER, lanes=lanes, duration_s=1.55) for lanes in (2, 8)
    )
    change = dagreplay.compare(light, heavy).metrics["ttft_ms.p99"]
    assert (change["change"] > 10, change["lower_bounds"]) == (True, ["b"])
    assert dagreplay.compare(heavy, heavy).metrics["ttft_ms.p99"]["change"] is None
    assert "&gt;= 1." in dagreplay.report(heavy).read_text(encoding="utf-8")
    sweep = dagreplay.sweep(queued, server=SLOW_SERVER, vary={"lanes": [2, 8]}, duration_s=1.55, jobs=1)
    assert sweep.table["ttft_p90_ms"].to_list() == [100, 1550]
    assert ">= 1.55 s" in repr(sweep)


def test_what_was_never_sent_is_one_figure_and_raises_no_ceiling():
    rows = row("a"), row("again", edge("a", 9000)), row("child", edge("a", 9000, "spawn"), session="c")
    run = dagreplay.simulate(write_trace(*rows), server="fixed", duration_s=1)
    assert (run.counts["never_sent"], run.metrics["ideal_cache_reuse"], run.exit_code) == (2, 0, 0)
    assert "3: 1 ok, 2 never sent\n" in repr(run)
    assert "truncated" not in repr(run)


def test_a_load_or_a_duration_that_was_not_reached_is_named():
    summary = repr(dagreplay.simulate(synthetic("chains --plays 6"), server="fixed", lanes=16, duration_s=60))
    assert "--lanes 16 was never reached" in summary
    assert "--duration-s 60 was not reached" in summary
    assert "reached:" not in repr(dagreplay.simulate(FIXTURE, server="fixed", lanes=2))


def test_a_refused_prompt_does_not_lower_the_ceiling_on_reuse():
    rows = row("a", ids=(1, 2)), row("b", edge("a"), ids=(1, 2)), row("huge", play="q", ids=range(10, 99))
    run = dagreplay.simulate(write_trace(*rows), settings={"context_tokens": 100})
    assert (run.counts["errors"], run.metrics["ideal_cache_reuse"]) == (1, 0.5)
