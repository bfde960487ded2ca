"""Separate prefill and decode pools, and speculation. test_batching.py holds both to the step-by-step model."""

from pathlib import Path

import msgspec
import pytest

import dagreplay
from dagreplay.server_files.loading import load_scenario
from dagreplay.server_files.writing import to_toml
from sim.config import Batching, Deployment
from tests.support.traces import MS, edge, records_of, row, write_trace

# A block of 4 tokens takes 4 ms on the link.
POOLS = {
    "block_tokens": 4,
    "kv_bytes_per_token": 10**6,
    "step": {"prefill_ms": 20, "decode_ms": 10},
    "prefill": {"replicas": 1},
    "transfer": {"gb_per_s": 1},
}


def simulated(*rows, server=POOLS, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    run = dagreplay.simulate(write_trace(*rows), "run", server=server, settings=settings, overwrite=True)
    assert dagreplay.verify(run)
    return run


def column(run, name):
    return run.records.sort("request_id")[name].to_list()


def test_the_first_token_follows_prefill_transfer_and_one_decode_step():
    run = simulated(row("a", ids=[1, 2, 3], tokens=10, output=5), transfer__latency_ms=2)
    assert run.records.select("ttft_ms", "itl_ms", "queued_ns", "transfer_ns", "transferred_tokens").row(0) == (
        20 + 14 + 10,
        10,
        0,
        14 * MS,
        12,
    )
    assert run.records.select("replica", "prefill_replica").row(0) == (0, 1)


def test_only_the_blocks_that_the_decode_replica_lacks_are_sent():
    turns = row("a", ids=[1, 2, 3]), row("b", edge("a"), ids=[1, 2, 3, 4])
    assert column(simulated(*turns, replicas=2, router="session"), "transferred_tokens") == [12, 4]
    elsewhere = simulated(*turns, replicas=2, router="round-robin")
    assert (column(elsewhere, "transferred_tokens"), column(elsewhere, "usage_cached_tokens")) == ([12, 16], [0, 12])


def test_the_prefill_pool_computes_a_reply_that_the_decode_pool_already_has():
    turns = row("a", ids=[1], output=9), row("b", edge("a"), ids=[1, 2, 3, 4], reply_tokens=9)
    run = simulated(*turns)
    assert (column(run, "usage_cached_tokens"), column(run, "transferred_tokens")) == ([0, 4], [4, 4])


def test_transfers_from_one_replica_share_its_link():
    run = simulated(row("a", ids=[1, 2]), row("b", play="q", ids=[3, 4]), replicas=2)
    assert column(run, "transfer_ns") == [8 * MS, 16 * MS]


def test_a_prefill_replica_holds_its_blocks_until_they_are_sent():
    run = simulated(row("a", ids=[1, 2]), row("b", play="q", ids=[3, 4]), prefill__kv_blocks=3)
    assert column(run, "queued_ns")[1] == (20 + 8) * MS


def test_a_long_prompt_does_not_slow_decoding_in_the_other_pool():
    rows = row("a", output=20), row("b", play="q", floor=50, ids=range(10, 30))
    together, apart = (simulated(*rows, prefill__replicas=count).records for count in (0, 1))
    assert together.filter(request_id="a")["itl_ms"][0] > apart.filter(request_id="a")["itl_ms"][0] == 10


def test_explain_and_the_report_show_the_transfer_and_both_pools(cli):
    run = simulated(row("a", ids=[1, 2, 3], output=5), prefill__kv_blocks=6)
    parts_ms = {part: ns / MS for part, ns in dagreplay.explain(run).facts["parts_ns"].items() if ns}
    assert parts_ms == {"prefill": 30, "transfer": 12, "decode": 40}
    assert "sent 12 tokens of KV in 12" in " ".join(cli("explain", "run", "a").out.split())
    assert "KV transfer at 1 GB/s" in run.manifest.server["description"]
    assert {line.name: max(line.y) for line in run.plot("replicas").data}["prefill replica 1"] == 0.5
    assert "transfer" not in dagreplay.explain(simulated(row("a"), prefill__replicas=0)).facts["parts_ns"]


def test_a_request_must_fit_both_pools(cli):
    trace = write_trace(row("big", ids=range(50)), row("small", play="q"))
    settings = ("--set", "prefill.replicas=1", "--set", "prefill.kv_blocks=1", "--set", "router=dynamo-kv")
    result = cli("simulate", trace, "--out", "run", *settings)
    assert (result.code, "raise prefill.kv_blocks" in " ".join(result.err.split())) == (1, True)
    assert {name: record["status"] for name, record in records_of("run").items()} == {"big": "error", "small": "ok"}


def test_each_pool_can_have_a_python_router():
    rows = [row(name, play=name) for name in "ab"]
    last = simulated(*rows, replicas=2, prefill__replicas=3, router=lambda request, replicas: replicas[-1])
    assert (column(last, "replica"), column(last, "prefill_replica")) == ([1, 1], [4, 4])
    own = simulated(*rows, replicas=2, prefill__replicas=3, prefill__router=lambda request, replicas: 1)
    assert (column(own, "replica"), column(own, "prefill_replica")) == ([0, 1], [3, 3])
    assert own.manifest.server["prefill"]["router"] == "the Python function <lambda>"


def test_the_prefill_pool_takes_each_key_that_it_leaves_out_from_the_top_level():
    config = load_scenario(POOLS, {"router": "prefix", "prefill.step.prefill_ms": 7, "prefill.block_tokens": 8}).config
    pool = config.prefill
    assert (pool.router, pool.step.prefill_ms, pool.step.decode_ms, config.step.prefill_ms) == ("prefix", 7, 10, 20)
    assert pool.kv_tokens == config.kv_tokens


def test_two_server_files_make_one_server_whose_gpus_add_up():
    decode = Batching(replicas=3, max_sequences=9, deployment=Deployment(gpus=8))
    prefill = Batching(kv_blocks=77, deployment=Deployment(gpus=2))
    Path("files").mkdir()
    Path("files/prefill.toml").write_text(to_toml(prefill))
    Path("files/both.toml").write_text('prefill = "prefill.toml"\n' + to_toml(decode))
    config = load_scenario("files/both.toml", {"prefill.replicas": 2}).config
    assert config == decode.with_prefill(msgspec.structs.replace(prefill, replicas=2))
    assert (config.total_gpus, decode.with_prefill(Batching()).total_gpus) == (3 * 8 + 2 * 2, None)
    Path("again.toml").write_text(to_toml(config))
    assert load_scenario("again.toml").config == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prefill.router": "prefix"}, "Give prefill.replicas too"),
        ({"prefill.replicas": -1}, "prefill.replicas cannot be -1"),
        ({"prefill.replica": 2}, "Did you mean 'prefill.replicas'"),
        ({"prefill.replicas": 1, "prefill.router": "best"}, "Use one of: round-robin"),
        ({"prefill": 2}, "prefill cannot be 2"),
        ({"prefill": "absent.toml"}, "--set: prefill = absent.toml: No such file"),
        ({"prefill": "fixed"}, "not one pool of the batching model"),
        ({"transfer.gb_per_s": 0}, "transfer.gb_per_s cannot be 0"),
        ({"speculation.acceptance_rate": 70}, "acceptance_rate cannot be 70"),
    ],
)
def test_impossible_pools_are_refused_by_name(settings, message):
    with pytest.raises(dagreplay.InputError, match=message):
        load_scenario(None, settings)


@pytest.mark.parametrize("settings", [{"prefill.replicas": 1}, {"speculation.draft_tokens": 2}])
def test_calibrate_refuses_what_it_cannot_fit(settings):
    with pytest.raises(dagreplay.InputError, match="cannot fit"):
        dagreplay.calibrate(simulated(row("a")), settings=settings)


def test_a_sweep_compares_one_pool_with_two():
    sweep = dagreplay.sweep(write_trace(row("a")), server=POOLS | {"prefill": {}}, vary={"prefill.replicas": [0, 1]})
    assert sweep.table.sort("prefill.replicas")["ttft_p50_ms"].to_list() == [20, 34]


@pytest.mark.parametrize(("rate", "steps"), [(0, 100), (0.5, 40), (1, 25)])
def test_speculation_takes_fewer_and_dearer_steps(rate, steps):
    server = {"step": {"decode_ms": 10, "token_ms": 1}}
    speculation = {"draft_tokens": 3, "acceptance_rate": rate, "draft_ms": 2}
    record = simulated(row("a", output=101), server=server, speculation=speculation).records.row(0, named=True)
    assert (record["latency_ms"] - record["ttft_ms"], record["streamed_tokens"]) == (steps * (10 + 4 + 3 * 2), 101)


@pytest.mark.parametrize("prefill_replicas", [0, 1])
def test_the_cost_follows_events_so_a_reply_of_any_length_can_be_simulated(prefill_replicas):
    run = simulated(
        row("a", output=4 * 10**7 + 1),
        kv_blocks=10**9,
        context_tokens=10**9,
        prefill__replicas=prefill_replicas,
        speculation={"draft_tokens": 2, "acceptance_rate": 0.5},
    )
    assert column(run, "itl_ms") == [5]
