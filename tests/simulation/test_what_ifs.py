"""Routers and queue orders that a user writes in Python, and the built-in orders."""

import pytest

import dagreplay
from tests.support.traces import edge, records_of, row, write_trace

ONE_AT_A_TIME = {"max_sequences": 1, "block_tokens": 4, "step": {"prefill_ms": 20, "decode_ms": 10}}


def crowd():
    """Three requests arrive, in this order, while a fourth has the only slot."""
    return write_trace(
        row("running", play="running", output=10),
        row("long", play="long", floor=1, ids=range(10, 19), priority=1, output=2),
        row("short", play="short", floor=2, ids=[20], output=5),
        row("urgent", play="urgent", floor=3, ids=range(30, 35), priority=5, output=3),
    )


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        ("first-come", ["long", "short", "urgent"]),
        ("priority", ["urgent", "long", "short"]),
        ("shortest-first", ["short", "urgent", "long"]),
        (lambda request: -request.now_s, ["urgent", "short", "long"]),
        (lambda request: (request.priority == 0, request.output_length), ["long", "urgent", "short"]),
    ],
)
def test_waiting_requests_are_admitted_in_the_queues_order(queue, expected):
    run = dagreplay.simulate(crowd(), "run", server=ONE_AT_A_TIME, settings={"queue": queue})
    assert run.records.sort("end_s")["request_id"].to_list() == ["running", *expected]
    assert ("queue" in run.manifest.server["description"]) == (queue != "first-come")


@pytest.mark.parametrize("rank", [None, "first", float("nan"), (1, None)])
def test_a_queue_function_that_gives_no_rank_is_refused(rank):
    with pytest.raises(dagreplay.InputError, match=r"The queue function gave .* for request 'running'"):
        dagreplay.simulate(crowd(), "run", settings={"queue": lambda request: rank})


def test_a_priority_queue_says_when_the_trace_has_no_priorities(cli):
    result = cli("simulate", write_trace(row("a")), "--out", "run", "--set", "queue=priority")
    assert (result.code, "has a priority" in result.err) == (0, True)
    assert "has a priority" not in cli("simulate", crowd(), "--out", "other", "--set", "queue=priority").err


def test_a_router_sees_the_clock_the_play_and_free_memory():
    seen = []

    def roomiest(request, replicas):
        assert isinstance(request, dagreplay.Request)
        seen.append((request.id, request.play_id, request.now_s, [replica.free_tokens for replica in replicas]))
        return max(replicas, key=lambda replica: replica.free_tokens)

    rows = row("a", ids=[1, 2], output=30), row("b", play="q", floor=105), row("c", edge("a", 5))
    settings = {"replicas": 2, "kv_blocks": 10, "router": roomiest}
    dagreplay.simulate(write_trace(*rows), "run", server=ONE_AT_A_TIME, settings=settings)
    # By 105 ms, "a" has its prompt of 8 tokens and is in its ninth decode step: 17 tokens, or 5 blocks.
    assert seen == [("a", "p", 0, [40, 40]), ("b", "q", 0.105, [20, 40]), ("c", "p", 0.315, [40, 40])]
    assert [records_of("run")[name]["replica"] for name in "abc"] == [0, 1, 0]


@pytest.mark.parametrize("curve", ["5", "[1, 2]", "[[1, 2, 3]]", "[[0, 0], [8, 2]]", "[[8, 2], [4, 3]]", '"steep"'])
def test_a_bad_token_curve_is_refused_with_an_example(cli, tmp_path, curve):
    (tmp_path / "server.toml").write_text(f"[step]\ntoken_curve = {curve}\n")
    result = cli("simulate", write_trace(row("a")), "--server", "server.toml")
    assert result.code == 2
    assert "server.toml: step.token_curve cannot be" in result.err
    assert "[[1, 6.5], [128, 23.5]]" in " ".join(result.err.split())
