import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dagreplay
from tests.support.step_model import ROUTERS, run_steps
from tests.support.traces import MS, edge, records_of, row, synthetic, write_trace

SIMPLE_STEP = {"prefill_ms": 20, "decode_ms": 10}
FINE_STEP = {"token_ms": 0.0313, "attention_ms": 8.063e-4, "context_ms": 4.4687e-3, "sequence_ms": 0.017}
TRIGGERS = ("completion", "completion", "dispatch")


def next_turn(before, trace_block, chance):
    """Its prompt goes on with part or all of the reply."""
    reply_tokens = chance.choice([before["output_length"], before["output_length"] // 2])
    tokens = before["input_length"] + reply_tokens + chance.randint(0, 9)
    ids = before["hash_ids"][: before["input_length"] // trace_block]
    ids += [chance.randint(0, 1) for _ in range(-(-tokens // trace_block) - len(ids))]
    waits = edge(before["request_id"], chance.choice([0, 5]))
    place = {"play": before["play_id"], "session": before["session_id"]}
    lengths = {"ids": ids, "tokens": tokens, "output": chance.choice([1, 9]), "reply_tokens": reply_tokens}
    return row(f"{before['request_id']}-next", waits, **place, **lengths)


def random_workload(chance):
    trace_block, rows, histories = chance.choice([2, 4, 6]), [], [[]]
    new_play_share = chance.choice([0.2, 0.5, 1])
    for number in range(chance.randint(2, 18)):
        base = chance.choice(histories)
        ids = [
            *base[: chance.randint(len(base) // 2, len(base))],
            *(chance.randint(0, 2) for _ in range(chance.randint(0, 5))),
        ] or [0]
        histories.append(ids)
        tokens = len(ids) * trace_block - chance.choice([0, chance.randrange(trace_block)])
        play = [] if chance.random() < new_play_share else [r for r in rows if r["play_id"] == rows[-1]["play_id"]]
        # Most delays are 0, so that a completion and the arrival that it releases tie.
        waits = [
            edge(parent["request_id"], chance.choice([0, 0, 0, 3, 10]), "spawn", chance.choice(TRIGGERS))
            for parent in chance.sample(play, min(len(play), chance.randint(1, 2)))
        ]
        rows.append(
            row(
                f"r{number:02}",
                *waits,
                play=play[0]["play_id"] if play else f"p{number:02}",
                session=chance.choice("aab"),
                floor=chance.randint(0, 150) * bool(number and not play),
                ids=ids,
                tokens=tokens,
                output=chance.choice([0, 1, 3, 20, 45]),
                priority=chance.randint(-1, 2),
                strict_priority=chance.choice([0, 0, 0, 1]),
            )
        )
        if chance.random() < 0.4:
            rows.append(next_turn(rows[-1], trace_block, chance))
            histories.append(rows[-1]["hash_ids"])
    drafts = chance.choice([0, 0, 0, 1, 3, 5])
    largest_tokens = drafts + max(item["input_length"] + item["output_length"] for item in rows)
    config = random_pool(chance, largest_tokens) | {
        "speculation": {"draft_tokens": drafts, "acceptance_rate": chance.choice([0, 0.37, 0.8, 1]), "draft_ms": 1},
        "transfer": {"gb_per_s": chance.choice([1, 16]), "latency_ms": chance.choice([0, 0, 3])},
    }
    if chance.random() < 0.4:
        config["prefill"] = random_pool(chance, largest_tokens)
        config["prefill"]["step"] = dict.fromkeys(FINE_STEP, 0) | {"token_curve": []} | config["prefill"]["step"]
    return rows, trace_block, config


def random_pool(chance, largest_tokens):
    step = {"base_ms": 1, "prefill_ms": 2, "decode_ms": 1}
    if chance.random() < 0.7:  # Otherwise steps end on whole milliseconds, so ties with arrivals are common.
        step |= FINE_STEP | ({"token_curve": [[2, 1], [4, 1], [12, 3]]} if chance.random() < 0.5 else {})
    step["prefill_floor_ms"] = chance.choice([0, 0, 4, 6])
    step["short_prompt_tokens"] = chance.choice([0, 0, 5, 20])
    return {
        "replicas": chance.randint(1, 3),
        "router": chance.choice(list(ROUTERS)),
        "prefix_load_weight": 0.25,
        "dynamo": {"prefill_load_scale": chance.choice([1, 1, 0.5, 4])},
        "sglang": {
            "cache_threshold": chance.choice([0, 0.3, 0.75]),
            "balance_abs_threshold": chance.choice([0, 1, 64]),
            "balance_rel_threshold": chance.choice([1, 2]),
        },
        "block_tokens": (block := chance.choice([2, 3, 4, 8])),
        "kv_blocks": (kv_blocks := -(-largest_tokens // block) + chance.choice([0, 3, 15, 500])),
        "host_blocks": chance.choice([0, kv_blocks // 2, kv_blocks + 6, kv_blocks + 100]),
        "scheduler": chance.choice(["decode-first", "decode-first", "prefill-first"]),
        "queue": chance.choice(["first-come", "first-come", "priority", "shortest-first"]),
        "async_scheduling": chance.random() < 0.5,
        "frontend_ms": chance.choice([0, 0, 2, 5.5]),
        "frontend_token_ms": chance.choice([0, 0, 0.25]),
        "host_gb_per_s": 2,
        "kv_bytes_per_token": chance.choice([100_001, 500_000]),
        "max_batched_tokens": chance.choice([2, 5, 16, 1000]),
        "max_sequences": chance.choice([2, 5, 100]),
        "step": step,
    }


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_the_fast_model_equals_the_step_by_step_model(chance):
    rows, trace_block, config = random_workload(chance)
    lanes, trace = chance.choice([None, 1, 3, 6]), write_trace(*rows, block_size=trace_block)
    run = dagreplay.simulate(trace, "run", server=config, lanes=lanes, overwrite=True)
    records, results = records_of("run"), run_steps(rows, lanes, run.manifest.origin_perf_ns, trace_block, config)
    assert results.keys() == records.keys()
    for request_id, job in results.items():
        assert {field: records[request_id][field] for field in job.result} == job.result, (request_id, config)
    # Cut off at any moment, each request has the tokens of the steps that had ended.
    cut_ms = chance.randint(1, round(1000 * run.metrics["duration_s"]))
    cut = dagreplay.simulate(trace, "run", server=config, lanes=lanes, duration_s=cut_ms / 1000, overwrite=True)
    for request_id, record in records_of("run").items():
        times_ns = [at for at in results[request_id].token_times_ns if at <= cut.manifest.origin_perf_ns + cut_ms * MS]
        assert (record["streamed_tokens"] or 0, record["first_token_perf_ns"]) == (
            len(times_ns),
            min(times_ns, default=None),
        )
    assert dagreplay.verify(cut)


CASES = ("one-replica", "chunked-prefill", "eviction", "preemption")


@pytest.mark.parametrize(
    ("folder", "case"),
    [
        *(("batching", case) for case in (*CASES, "lanes-four-replicas", "few-sequences")),
        *(("vllm-async", case) for case in CASES),
    ],
)
def test_results_equal_those_of_aisimulate_and_of_vllms_async_scheduler(public_data, folder, case):
    expected = json.loads((public_data / folder / f"{case}.json").read_text())
    run = dagreplay.simulate(
        synthetic(expected["make_trace"]),
        "run",
        server={**expected["server"], "step": SIMPLE_STEP, "async_scheduling": folder == "vllm-async"},
        lanes=expected["lanes"],
    )
    origin_ns = run.manifest.origin_perf_ns
    assert expected["requests"] == {
        request_id: [
            *((r[f"{event}_perf_ns"] - origin_ns) / MS for event in ("start", "first_token", "end")),
            r["usage_cached_tokens"],
        ]
        for request_id, r in records_of("run").items()
    }


def test_a_cache_aware_router_keeps_the_reuse_that_round_robin_loses():
    trace = dagreplay.example_trace(16)

    def stickiest(request, replicas):
        return max(replicas, key=lambda replica: (replica.cached_tokens, -replica.load))

    def reuse(router):
        settings = {"replicas": 8, "router": router}
        return dagreplay.simulate(trace, "run", settings=settings, lanes=8, overwrite=True).metrics["cache_reuse"]

    assert min(reuse("session"), reuse("prefix"), reuse(stickiest)) > reuse("round-robin") + 0.15


def test_a_router_that_picks_no_replica_is_refused():
    with pytest.raises(dagreplay.InputError, match="chose 7 for request"):
        dagreplay.simulate(dagreplay.example_trace(1), "run", settings={"router": lambda request, replicas: 7})


def test_evicted_blocks_come_back_from_the_host_at_its_bandwidth():
    rows = (
        row("a", ids=[1, 2, 3], tokens=9),
        row("b", edge("a"), ids=[4, 5, 6], tokens=11),
        row("c", edge("b"), ids=[1, 2, 3], tokens=9),
    )
    server = {"block_tokens": 4, "kv_blocks": 3, "host_gb_per_s": 1, "kv_bytes_per_token": 10**6, "step": SIMPLE_STEP}
    without, with_host = (
        dagreplay.simulate(write_trace(*rows), str(size), server={**server, "host_blocks": size}).records.row(
            2, named=True
        )
        for size in (0, 9)
    )
    assert (without["evicted_tokens"], without["host_hit_tokens"], without["ttft_ms"]) == (8, 0, 20)
    assert (with_host["evicted_tokens"], with_host["host_hit_tokens"], with_host["ttft_ms"]) == (0, 8, 28)


def test_a_request_that_cannot_fit_is_announced_and_fails(cli):
    result = cli(
        "simulate",
        write_trace(row("big", ids=range(50)), row("small", play="q")),
        "--out",
        "run",
        "--set",
        "context_tokens=100",
    )
    assert (result.code, "--max-context 100" in result.err, "--token-scale" in result.err) == (1, True, True)
    assert {name: record["status"] for name, record in records_of("run").items()} == {"big": "error", "small": "ok"}


def test_replica_samples_show_running_waiting_and_cache_use():
    rows = [row(name, play=name, ids=[number], output=30) for number, name in enumerate("abc")]
    run = dagreplay.simulate(
        write_trace(*rows), "run", server={"max_sequences": 2, "block_tokens": 4, "step": SIMPLE_STEP}
    )
    assert run.replicas.select("running", "waiting", "held_blocks").row(0) == (2, 1, 2)
    assert run.replicas["cached_blocks"][-1] == 16
