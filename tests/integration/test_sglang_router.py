import sys

import pytest

import dagreplay
from benchmarks.router_programs import sglang_router
from tests.support.traces import row, synthetic, write_trace

pytestmark = pytest.mark.integration

SERVER = {"replicas": 3, "block_tokens": 16, "step": {"prefill_ms": 4, "decode_ms": 2}}


def test_reuse_through_the_real_router_is_what_its_model_predicts():
    pytest.importorskip("sglang_router")
    trace = synthetic("tools --plays 12 --turns 6 --prompt-tokens 512 --delay-ms 10")

    def predicted(router):
        return dagreplay.simulate(trace, server=SERVER, settings={"router": router}, lanes=5).metrics["cache_reuse"]

    with sglang_router(sys.executable, SERVER, "--policy", "cache_aware") as url:
        live = dagreplay.run(trace, url=url, model="simulated", lanes=5)
    assert (live.exit_code, bool(dagreplay.verify(live))) == (0, True)
    assert live.metrics["cache_reuse"] == pytest.approx(predicted("sglang-cache-aware"), abs=0.03)
    assert live.metrics["cache_reuse"] > predicted("round-robin") + 0.1


@pytest.mark.parametrize("threshold", [0.3, 0.9])
def test_the_real_router_follows_a_shared_prefix_only_above_its_threshold(threshold):
    """Six plays at once share two thirds of their prompts, so they meet on one worker or spread over three."""
    pytest.importorskip("sglang_router")
    rows = [
        row(f"r{n}", play=f"p{n}", floor=150 * n, ids=[*range(32), *range(100 * n + 100, 100 * n + 116)], output=1500)
        for n in range(6)
    ]
    trace = write_trace(*rows, block_size=4)
    settings = {"router": "sglang-cache-aware", "sglang.cache_threshold": threshold}
    with sglang_router(sys.executable, SERVER, "--policy", "cache_aware", "--cache-threshold", threshold) as url:
        live = dagreplay.run(trace, url=url, model="simulated")
    simulated = dagreplay.simulate(trace, server=SERVER, settings=settings)
    live_hits, simulated_hits = ((run.records["usage_cached_tokens"] > 64).sum() for run in (live, simulated))
    assert live_hits == simulated_hits == (5 if threshold < 2 / 3 else 3)
