import asyncio

import pytest
from aiohttp import web

import dagreplay
from tests.support.scripted import event, exact, paced, scripted, streamed
from tests.support.traces import edge, row, write_trace


@pytest.fixture
def trace():
    return write_trace(row("a", output=16))


def journal_of(model, **details):
    with dagreplay.Journal("agent.db") as journal:
        journal.commit("a", "agent", None, {"model": model, "messages": [{"role": "user", "content": "hi"}]}, **details)
    return "agent.db"


def test_probes_ask_for_enough_tokens_for_a_reasoning_model(trace):
    async def reasoning(call):
        return await exact(call) if call.body.get("max_tokens", 0) >= 16 else web.Response(status=400)

    with scripted(reasoning) as (url, _):
        assert dagreplay.run(trace, url=url).exit_code == 0


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_probe_outlasts_one_refusal(trace, status):
    async def flaky(call):
        return web.Response(status=status) if len(calls) in (1, 3) else await exact(call)

    with scripted(flaky) as (url, calls):
        assert dagreplay.run(trace, url=url).exit_code == 0


def test_a_server_that_keeps_refusing_is_described_as_it_is(trace):
    async def limited(call):
        return web.Response(status=429)

    with scripted(limited) as (url, _), pytest.raises(dagreplay.InputError, match=r"HTTP 429.*limiting requests"):
        dagreplay.run(trace, url=url)


@pytest.mark.parametrize("status", [401, 503])
def test_a_named_model_needs_no_list(trace, status):
    with scripted(models=status) as (url, _):
        assert dagreplay.run(trace, url=url, model="m").exit_code == 0
        with pytest.raises(dagreplay.InputError, match=f"HTTP {status}.*--model"):
            dagreplay.run(trace, url=url)


@pytest.mark.parametrize("limit", ["timeout_s", "stall_s"])
def test_a_probe_obeys_the_time_limits(trace, limit):
    async def slow(call):
        await asyncio.sleep(4)
        return await exact(call)

    with scripted(slow) as (url, _), pytest.raises(dagreplay.InputError, match="timed out"):
        dagreplay.run(trace, url=url, **{limit: 1})


async def without_stream_options(call):
    if "stream_options" in call.body:
        return web.json_response({"error": "unknown field stream_options"}, status=400)
    return await exact(call) if "max_tokens" in call.body else streamed()


def test_a_field_that_the_server_refuses_is_dropped(trace):
    with scripted(without_stream_options) as (url, calls):
        assert dagreplay.run(trace, url=url).exit_code == 0
    assert calls[-1].body["ignore_eos"]


def test_a_null_removes_a_field_from_synthetic_and_frozen_bodies(trace):
    with scripted(without_stream_options) as (url, calls):
        dagreplay.run(trace, url=url, extra_body={"stream_options": None, "min_tokens": None})
        assert calls[-1].body.keys() == {"model", "stream", "max_tokens", "ignore_eos", "messages"}
        assert '"stream_options": null' in repr(dagreplay.run(journal_of("served"), url=url))
        assert dagreplay.run("agent.db", url=url, extra_body={"stream_options": None}).exit_code == 0


@pytest.mark.parametrize(("reason", "ok"), [("eos", 1), ("eos_token", 1), ("repetition", 1), ("cancelled", 0)])
def test_run_and_record_agree_on_finish_reasons(trace, reason, ok):
    async def answer(call):
        chunk = event(choices=[{"delta": {"content": "x"}, "finish_reason": reason}])
        return web.Response(body=chunk) if call.id else await exact(call)

    with scripted(answer) as (url, calls), dagreplay.record(url, "agent.db") as proxy:
        assert dagreplay.run(trace, url=proxy.url).counts["ok"] == ok
    assert dagreplay.inspect("agent.db").requests == len(calls) - 1 + ok


@pytest.mark.parametrize("delta", [{"reasoning": [{"text": "hm"}]}, {"reasoning_details": [{"text": "hm"}]}])
def test_other_spellings_of_reasoning_and_cached_tokens_are_read(delta):
    with scripted(paced(delta, usage={"prompt_cache_hit_tokens": 3})) as (url, _):
        run = dagreplay.run(write_trace(row("a")), "run", url=url)
    assert (run.exit_code, run.metrics["cache_reuse"], run.metrics["ttft_ms"]["count"]) == (0, 0.75, 1)


@pytest.mark.parametrize(
    ("entry", "output", "remedy"),
    [({"max_input_tokens": 39}, 1, "--max-context 39"), ({"max_model_len": 40}, 0, "--max-context 39")],
)
def test_a_prompt_that_leaves_no_room_is_refused_before_the_origin(entry, output, remedy):
    with scripted(models=[{"id": "m", **entry}]) as (url, _), pytest.raises(dagreplay.InputError, match=remedy):
        dagreplay.run(write_trace(row("a", ids=range(10), output=output)), url=url)


def test_a_frozen_input_that_the_server_cannot_take_is_refused_before_the_origin():
    async def strict(call):
        return streamed() if call.body["model"] == "served" else web.Response(status=404, text="no such model")

    journal = journal_of("retired", prompt_tokens=50, completion_tokens=1)
    with scripted(strict, [{"id": "served", "max_model_len": 40}]) as (url, calls):
        with pytest.raises(dagreplay.InputError, match=r"'retired'.*lists served.*--model"):
            dagreplay.run(journal, url=url)
        with pytest.raises(dagreplay.InputError, match="--max-context 40"):
            dagreplay.run(journal, url=url, model="served")
    assert not any(call.id for call in calls)


def test_a_router_that_lists_a_placeholder_needs_a_model(cli, trace):
    with scripted(models=[{"id": "unknown"}]) as (url, calls):
        result = cli("run", trace, "--url", url)
        assert (result.code, "--model" in result.err, calls) == (2, True, [])
        assert cli("run", trace, "--url", url, "--model", "real").code == 0


def test_routers_get_the_session_under_the_names_that_they_read(cli):
    with scripted() as (url, calls):
        for _ in range(2):
            trace = write_trace(row("a"), row("b", edge("a")))
            assert cli("run", trace, "--url", url, "--session-header", "X-User").code == 0
    headers = [call.request.headers for call in calls if call.id]
    for name in ("x-smg-routing-key", "x-sgl-routing-key", "x-user"):
        assert [sent[name] for sent in headers] == [sent["x-session-id"] for sent in headers]
    assert len({sent["x-request-id"] for sent in headers}) == 4
