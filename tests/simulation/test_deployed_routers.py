"""The documented rules of Dynamo's and SGLang's routers, on cases small enough to follow by hand."""

import pytest

import dagreplay
from tests.support.traces import edge, row, write_trace

SERVER = {"replicas": 2, "block_tokens": 4, "step": {"prefill_ms": 20, "decode_ms": 10}}


def routed(rows, router, **sections):
    settings = {"router": router, **sections}
    run = dagreplay.simulate(write_trace(*rows), "run", server=SERVER, settings=settings, overwrite=True)
    return dict(run.records.select("request_id", "replica").rows())


@pytest.mark.parametrize(("busy_blocks", "scale", "follows_the_cache"), [(3, 1, True), (5, 1, False), (5, 2, True)])
def test_dynamo_weighs_the_prefill_that_a_cache_saves_against_the_blocks_in_use(busy_blocks, scale, follows_the_cache):
    """Beside "a", "b" saves 4 blocks of prefill, but meets the blocks that "a" has alone."""
    rows = (
        row("a", ids=[1, 2, 3, 4, *range(10, 10 + busy_blocks)], output=50),
        row("b", play="q", floor=100, ids=[1, 2, 3, 4, 5]),
    )
    replicas = routed(rows, "dynamo-kv", dynamo={"prefill_load_scale": scale})
    assert (replicas["a"] == replicas["b"]) == follows_the_cache


@pytest.mark.parametrize(("floor_ms", "joins"), [(10, False), (30, True)])
def test_dynamo_counts_a_prompt_as_load_until_its_first_token(floor_ms, joins):
    rows = row("a", ids=[1, 2, 3, 4, 9], output=50), row("b", play="q", floor=floor_ms, ids=[1, 2, 3, 4, 5])
    replicas = routed(rows, "dynamo-kv")
    assert (replicas["a"] == replicas["b"]) == joins


def test_sglang_piles_a_shared_prefix_on_one_replica_until_the_load_is_lopsided():
    rows = [row(f"r{number}", play=f"p{number}", ids=[1, 10 + number], output=9) for number in range(5)]
    assert list(routed(rows, "sglang-cache-aware").values()) == [0] * 5
    assert sorted(routed(rows, "sglang-cache-aware", sglang={"balance_abs_threshold": 2}).items()) == [
        (f"r{number}", replica) for number, replica in enumerate([0, 0, 0, 1, 0])
    ]


def test_sglang_follows_a_prefix_that_the_replica_has_evicted():
    rows = (
        row("a", ids=[1, 2, 3]),
        row("evicts", edge("a"), ids=range(10, 17), output=4),
        row("b", edge("evicts", 35, "spawn", "dispatch"), session="t", ids=[1, 2, 4]),
    )
    assert routed(rows, "sglang-cache-aware", kv_blocks=8) == {"a": 0, "evicts": 0, "b": 0}
    assert routed(rows, "prefix", kv_blocks=8)["b"] == 1
