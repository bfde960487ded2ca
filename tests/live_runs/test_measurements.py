"""A figure is right, or it is null with the reason."""

import asyncio
import json
import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from aiohttp import web

import dagreplay
from benchmarks.servers import referee
from tests.support.processes import children_of, line_count, linux_only, started, wait_until
from tests.support.scripted import event, exact, paced, scripted
from tests.support.traces import MS, edge, records_of, row, synthetic, write_trace

TEXT, EMPTY = {"content": "x"}, {"content": ""}


def one_request(answer, output):
    with scripted(answer) as (url, _):
        run = dagreplay.run(write_trace(row("a", output=output)), "run", url=url)
    assert dagreplay.verify(run)
    return run, run.records.row(0, named=True)


def streaming_ms(record):
    return (record["last_token_perf_ns"] - record["first_token_perf_ns"]) / MS


@pytest.mark.parametrize("chunks", [[TEXT] * 2 + [EMPTY] * 18, [TEXT] + [{}] * 19, [EMPTY] * 20, [TEXT] + [EMPTY] * 20])
def test_an_empty_delta_after_the_role_chunk_is_a_token(chunks):
    run, record = one_request(paced(*chunks), 20)
    assert (record["stream_chunks"], run.metrics["latency_ms"]["p50"] > 150) == (20, True)
    assert run.metrics["itl_ms"]["p50"] == pytest.approx(streaming_ms(record) / 19)


def test_a_gateways_empty_heartbeats_are_not_tokens():
    _, record = one_request(paced(*[EMPTY] * 10, TEXT, TEXT), 2)
    assert (record["stream_chunks"], record["ttft_ms"] > 90) == (2, True)


@pytest.mark.parametrize(("reasoning", "streamed_tokens"), [([], 5), ([{"reasoning_content": "hm"}] * 15, 20)])
def test_itl_divides_by_the_tokens_that_were_streamed(reasoning, streamed_tokens):
    usage = {"completion_tokens_details": {"reasoning_tokens": 15}}
    run, record = one_request(paced(*reasoning, *[TEXT] * 5, usage=usage), 20)
    assert (
        run.metrics["itl_ms"]["p50"] == record["itl_ms"] == pytest.approx(streaming_ms(record) / (streamed_tokens - 1))
    )
    assert record["streamed_tokens"] == streamed_tokens


def test_a_summary_of_the_reasoning_leaves_itl_unknown():
    run, _ = one_request(paced({"reasoning": "in short"}, *[TEXT] * 5, usage={"reasoning_tokens": 15}), 20)
    assert (run.metrics["itl_ms"], "only part of the reasoning" in repr(run)) == (None, True)


def test_a_reply_in_one_chunk_has_no_itl_and_the_summary_says_why():
    run, record = one_request(exact, 20)
    assert (run.metrics["itl_ms"], record["itl_ms"], run.metrics["ttft_ms"]["count"]) == (None, None, 1)
    assert "ITL is unknown for 1 request: the whole reply arrived in one chunk" in repr(run)


def test_a_reply_with_no_token_keeps_its_row_and_the_summary_says_why():
    run, _ = one_request(paced(), 20)
    assert run.metrics["ttft_ms"] is None
    assert any(line.split()[:2] == ["TTFT", "-"] for line in repr(run).splitlines())
    assert "unknown for 1 request: no token was streamed" in repr(run)


def test_more_cached_tokens_than_the_prompt_has_is_unknown():
    run, record = one_request(paced(TEXT, usage={"prompt_tokens_details": {"cached_tokens": 20}}), 1)
    assert (run.metrics["cache_reuse"], record["usage_cached_tokens"]) == (None, None)
    assert "above the prompt" in repr(run)


@pytest.mark.parametrize(("workers", "limit"), [(1, "duration_s"), (2, "duration_s"), (1, "timeout_s")])
def test_an_overloaded_server_never_shows_a_better_ttft(workers, limit):
    async def overloaded(call):
        if call.id in (None, "done"):
            return await exact(call)
        response = web.StreamResponse()
        await response.prepare(call.request)
        for _ in range(7 * (call.id == "streaming")):
            await asyncio.sleep(0.02)
            await response.write(event(choices=[{"delta": TEXT}]))
        await asyncio.sleep(60)
        return response

    rows = [row(name, play=name, output=1 if name == "done" else 50) for name in ("done", "streaming", "waiting")]
    with scripted(overloaded) as (url, _):
        run = dagreplay.run(write_trace(*rows), "run", url=url, workers=workers, **{limit: 1.5})
    ttft, measured = run.metrics["ttft_ms"], run.metrics
    assert (ttft["count"], ttft["unfinished"], ttft["lower_bounds"]) == (3, 1, ["mean", "p90", "p95", "p99", "max"])
    assert (ttft["max"] > 1000, measured["latency_ms"]["unfinished"], measured["itl_ms"]["count"]) == (True, 2, 1)
    assert measured["output_tokens_per_s"] * measured["duration_s"] == pytest.approx(1 + 7)
    assert ">= 1." in repr(run)
    assert dagreplay.verify(run)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_server_that_never_answers_fails_the_run(cli, workers):
    async def hangs(call):
        await asyncio.sleep(60 * bool(call.id))
        return await exact(call)

    trace = write_trace(row("a"), row("b", play="q"))
    with scripted(hangs) as (url, _):
        result = cli("run", trace, "--url", url, "--duration-s", 0.5, "--workers", workers)
    assert (result.code, "FAILED (2 sent, and none completed)" in result.out) == (1, True)


@linux_only
@pytest.mark.parametrize("workers", [1, 2])
def test_a_stalled_client_is_named_and_its_pause_is_not_the_servers_time(workers):
    trace = write_trace(row("first"), row("paused", edge("first")), row("other", play="q"))
    with referee("--ttft-ms", 600) as server:
        arguments = "run", trace, "--out", "run", "--url", server.url, "--workers", workers, "--timeout-s", 1.4
        with started(*arguments) as process:
            wait_until(lambda: line_count("run/records.jsonl"))
            paused = [process.pid, *children_of(process.pid)]
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for pid in paused:
                    os.kill(pid, number)
                time.sleep(1.5 * (number == signal.SIGSTOP))
            process.wait()
    run = dagreplay.load_run("run")
    assert run.manifest.verdict.startswith("STALLED: the client was stalled for 1.")
    assert records_of("run")["paused"]["client_stall_ns"] > 1000 * MS
    assert run.records.filter(request_id="paused")["ttft_ms"].to_list() == [None]
    assert run.metrics["ttft_ms"]["max"] < 1400
    assert dagreplay.verify(run)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_lane_that_is_turned_away_waits_as_long_as_it_is_told(workers):
    async def limited(call):
        if call.id == "0":
            return web.Response(status=429, headers={"Retry-After": "0.3"})
        if call.id == "1":
            return web.Response(body=event(error={"message": "The request queue is full.", "code": 503}))
        return web.Response(status=500) if call.id == "2" else await exact(call)

    trace = write_trace(*(row(f"{number}", play=f"p{number}") for number in range(6)))
    with scripted(limited) as (url, calls):
        dagreplay.run(trace, "run", url=url, lanes=2, workers=workers)
    records = records_of("run")
    for later in records.values():
        if earlier := records.get(later["gated_by"]):
            waits = {"0": ("backoff", 300 * MS), "1": ("backoff", 1000 * MS)}
            expected = waits.get(earlier["request_id"], ("admission", 0))
            assert (later["gate"], later["due_perf_ns"] - earlier["end_perf_ns"]) == expected
    assert [record["gate"] for record in records.values()].count("backoff") == 2
    assert sorted(call.id for call in calls if call.id) == list("012345")
    assert dagreplay.verify("run")
    assert dagreplay.explain("run").facts["plays"] == 6
    Path("run/records.jsonl").write_text(Path("run/records.jsonl").read_text().replace(":300000000,", ":400000000,"))
    assert any("early" in breach for breach in dagreplay.verify("run").breaches)


def test_a_short_outage_costs_only_a_few_plays():
    trace = synthetic("chains --plays 200 --turns 2 --delay-ms 20")
    with ExitStack() as running:
        with scripted() as (url, calls):
            process = running.enter_context(started("run", trace, "--out", "run", "--url", url, "--lanes", 4))
            wait_until(lambda: len(calls) > 20)
        time.sleep(1)
        with scripted(port=int(url.rpartition(":")[2])):
            assert process.wait() == 1
    run = dagreplay.load_run("run")
    assert 4 <= run.counts["errors"] <= 16
    records = records_of("run")
    waits_ns = {
        r["due_perf_ns"] - records[r["gated_by"]]["end_perf_ns"] for r in records.values() if r["gate"] == "backoff"
    }
    assert 1000 * MS in waits_ns <= {1000 * MS, 2000 * MS, 4000 * MS}
    assert dagreplay.verify(run)


@pytest.mark.parametrize(("options", "code"), [((), 2), (("--loose-lengths",), 0)])
def test_a_template_that_would_distort_the_prompts_is_refused(cli, options, code):
    with referee("--template-tokens", 1500) as server:
        result = cli("run", write_trace(row("a", ids=range(256))), "--out", "run", "--url", server.url, *options)
    assert (result.code, "adds 1,500 tokens" in result.err, len(server.replayed)) == (code, True, int(not code))
    assert code or json.loads(Path("run/run.json").read_text())["counts"]["length_mismatches"] == 1


def test_copies_of_a_frozen_input_are_refused_live(cli):
    with dagreplay.Journal("agent.db") as journal:
        journal.commit("a", "agent", None, {"model": "served", "messages": [{"role": "user", "content": "hi"}]})
    with scripted() as (url, calls):
        result = cli("run", "agent.db", "--url", url, "--repeat", 8)
        with pytest.raises(dagreplay.InputError, match="convert"):
            dagreplay.run(dagreplay.load("agent.db", repeat=2).transform(time_scale=0), url=url)
    assert (result.code, "dagreplay convert" in result.err, calls) == (2, True, [])
