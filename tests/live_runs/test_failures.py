import asyncio
from collections import Counter

import pytest
from aiohttp import web

import dagreplay
from benchmarks.servers import referee
from tests.support.oracle import judge_folder
from tests.support.scripted import event, exact, scripted
from tests.support.traces import FIXTURE, edge, records_of, row, synthetic, write_trace

CHAIN = row("a", output=4), row("b", edge("a")), row("other", play="q")


@pytest.mark.parametrize(
    ("fault", "status", "cause", "code"),
    [
        ("http500", "error", "HTTP 500", 1),
        ("http429", "error", "HTTP 429", 1),
        ("drop", "error", "connection broke", 1),
        ("error-event", "error", "injected", 1),
        ("no-finish", "error", "without a finish reason", 1),
        ("stall", "timeout", "--stall-s", 1),
        ("short", "ok", None, 1),
        ("no-usage", "ok", None, 0),
    ],
)
def test_a_broken_reply_is_never_reported_as_good_or_sent_again(cli, fault, status, cause, code):
    with referee("--fault", f"a={fault}") as server:
        result = cli(
            "run",
            write_trace(*CHAIN),
            "--out",
            "run",
            "--url",
            server.url,
            "--stall-s",
            1.5 if fault == "stall" else 60,
        )
    records = records_of("run")
    assert (result.code, records["a"]["status"], records["other"]["status"]) == (code, status, "ok")
    assert cause in records["a"]["error"] if cause else records["a"]["error"] is None
    assert (records["b"]["status"], records["b"]["error"]) == (
        ("skipped", "request a failed") if cause else ("ok", None)
    )
    assert set(Counter(entry["request_id"] for entry in server.replayed).values()) == {1}
    assert records["a"]["usage_completion_tokens"] == (2 if fault == "short" else None)
    assert dagreplay.verify("run")


def test_loose_lengths_accepts_a_mismatch_and_still_counts_it():
    with referee("--fault", "a=short") as server:
        run = dagreplay.run(write_trace(*CHAIN), "run", url=server.url, loose_lengths=True)
    assert (run.exit_code, run.counts["length_mismatches"]) == (0, 1)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("policy", "statuses"), [("continue", ["error", "ok", "timeout"]), ("abort", ["error", "cancelled", "cancelled"])]
)
def test_error_policies_hold_live(policy, statuses, workers):
    with referee("--fault", "a=http500", "--fault", "other=stall") as server:
        dagreplay.run(
            trace := write_trace(*CHAIN),
            "run",
            url=server.url,
            on_error=policy,
            workers=workers,
            timeout_s=1.5 if policy == "continue" else None,
        )
    judge_folder(trace, "run")
    assert [records_of("run")[name]["status"] for name in ("a", "b", "other")] == statuses
    assert dagreplay.verify("run")


def test_awkward_framing_changes_nothing():
    with referee("--framing", "awkward", "--itl-ms", 1) as server:
        run = dagreplay.run(FIXTURE, "run", url=server.url, time_scale=0)
    assert (run.exit_code, run.records["usage_completion_tokens"].sum()) == (0, 54)


def test_a_server_that_closes_after_each_stream_causes_no_failure():
    with referee("--idle-close-ms", 1) as server:
        run = dagreplay.run(synthetic("chains --plays 2 --turns 50 --delay-ms 0"), "run", url=server.url)
    assert (run.counts["ok"], len(server.replayed)) == (100, 100)


@pytest.mark.parametrize(
    ("options", "think_ms", "reused"), [({}, 0, True), ({}, 200, False), ({"fresh_connections": True}, 0, False)]
)
def test_only_a_briefly_idle_connection_is_reused(options, think_ms, reused):
    with scripted() as (url, calls):
        dagreplay.run(synthetic(f"chains --plays 1 --turns 4 --delay-ms {think_ms}"), "run", url=url, **options)
    assert (len({id(call.request.protocol) for call in calls if call.id}) < 4) == reused


def test_a_reply_that_ends_just_past_the_time_limit_is_a_timeout():
    with referee("--ttft-ms", 30) as server:
        run = dagreplay.run(
            synthetic("chains --plays 1 --turns 5"), "run", url=server.url, timeout_s=0.02, on_error="continue"
        )
    assert run.counts["timeouts"] == 5


def test_a_stream_event_that_never_ends_is_refused():
    async def endless(call):
        if not call.id:
            return await exact(call)
        response = web.StreamResponse()
        await response.prepare(call.request)
        await response.write(b"data: ")
        for _ in range(64):
            await response.write(b"x" * 2**20)
        await asyncio.sleep(60)
        return response

    with scripted(endless) as (url, _):
        dagreplay.run(write_trace(row("a")), "run", url=url)
    assert "over 16 MiB" in records_of("run")["a"]["error"]


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (lambda: web.Response(status=307, headers={"location": "/elsewhere"}), "redirects are not followed"),
        (lambda: web.json_response({"choices": [{"finish_reason": "stop"}]}), "no stream events"),
        (lambda: web.Response(body=event(choices=[{"finish_reason": "abort"}])), "abnormal finish reason: abort"),
    ],
)
def test_other_replies_that_prove_nothing_are_errors(response, cause):
    async def answer(call):
        return response() if call.id else await exact(call)

    with scripted(answer) as (url, calls):
        dagreplay.run(write_trace(row("a")), "run", url=url)
    assert cause in records_of("run")["a"]["error"]
    assert [call.id for call in calls if call.id] == ["a"]
