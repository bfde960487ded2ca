import asyncio
import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from aiohttp import web

import dagreplay
from benchmarks.measure import DAGREPLAY
from dagreplay.support.service import Service
from live.server_load import LoadSample, load_in
from tests.support.scripted import exact, scripted
from tests.support.traces import FIXTURE, edge, row, synthetic, write_trace

SGLANG = """
sglang:num_running_reqs{dp_rank="0",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="0",tp_rank="1"} 3.0
sglang:num_running_reqs{dp_rank="1",tp_rank="2"} 5.0
sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 1.0
sglang:token_usage{dp_rank="1",tp_rank="2"} 0.25
sglang:prompt_tokens_total{is_streaming="true"} 900.0
sglang:prompt_tokens_total{is_streaming="false"} 100.0
sglang:cached_tokens_total{cache_source="device"} 400.0
sglang:cached_tokens_total{cache_source="host"} 50.0
"""
DYNAMO = """
dynamo_frontend_inflight_requests{model="m"} 9
dynamo_frontend_queued_requests{model="m"} 2
dynamo_frontend_model_total_kv_blocks{model="m"} 200
dynamo_frontend_worker_active_decode_blocks{dp_rank="0",worker_id="1"} 20
dynamo_frontend_worker_active_decode_blocks{dp_rank="0",worker_id="2"} 80
"""


@pytest.mark.parametrize(
    ("page", "figures"),
    [
        (SGLANG, [(0, 3, 1, None, 1000, 450, None), (1, 5, None, 0.25, None, None, None)]),
        (SGLANG.replace(":", "_"), [(0, 3, 1, None, 1000, 450, None), (1, 5, None, 0.25, None, None, None)]),
        (DYNAMO, [(0, 7, 2, 0.25, None, None, None)]),
        ("llamacpp:requests_processing 2\r\nllamacpp:requests_deferred 6\r\n", [(0, 2, 6, None, None, None, None)]),
        ("vllm:num_requests_running NaN\nvllm:num_requests_waiting 4 1700000000", [(0, None, 4, *[None] * 4)]),
        ("<html>Not found</html>", []),
        ("vllm:num_requests_running{ oops", []),
        ("python_gc_collections_total 4", []),
    ],
)
def test_a_page_gives_each_engines_load_and_nothing_that_it_lacks(page, figures):
    assert load_in(page, 0, 0) == [LoadSample(0, 0, *engine) for engine in figures]


@pytest.mark.parametrize(
    ("name", "figures"), [("vllm", (0, 0, 0, 52457, 42336, 0)), ("dynamo", (0, 0, 0, 657323, 536256, None))]
)
def test_the_pages_of_real_servers_are_read(public_data, name, figures):
    assert load_in((public_data / f"wire/{name}-metrics.txt").read_text(), 0, 0) == [LoadSample(0, 0, 0, *figures)]


def test_what_is_scraped_from_serve_agrees_with_the_simulation(cli):
    server = {"replicas": 2, "router": "session", "block_tokens": 16, "max_sequences": 2, "step": {"base_ms": 10}}
    trace = synthetic("tools --plays 12 --turns 6 --output-tokens 8 --delay-ms 0")
    simulated = dagreplay.simulate(trace, "simulated", server=server, lanes=12)
    with dagreplay.serve(server) as endpoint:
        live = dagreplay.run(trace, "live", url=endpoint.url, lanes=12, scrape_s=0.05)
    seen, predicted = live.server_view, simulated.server_view
    assert (seen["replicas"], seen["preemptions"]) == (2, 0)
    assert seen["hit_share"] == pytest.approx(live.metrics["cache_reuse"])
    for figure in ("mean_running", "mean_waiting", "mean_kv_used"):
        assert seen[figure] == pytest.approx(predicted[figure], rel=0.3)
    assert json.loads(cli("compare", "simulated", "live", "--json").out)["metrics"]["server.mean_waiting"]["b"] > 3
    assert "The server's view" in repr(live)
    assert "requests in a queue" in dagreplay.report(live).read_text(encoding="utf-8")
    assert dagreplay.verify(live)
    dagreplay.simulate(trace, "live", overwrite=True)
    assert not Path("live/scraped.jsonl").exists()


@contextmanager
def metrics_server(answer):
    requests = []

    async def get(request):
        requests.append(request)
        return await answer(len(requests))

    def app():
        made = web.Application()
        made.router.add_get("/{path:.*}", get)
        return made

    with Service(app, "127.0.0.1", 0) as service:
        yield service.url.removesuffix("/v1"), requests


async def counting(number):
    """The server restarts before its fourth page."""
    hits = [1000, 1000, 1010][number - 1] if number < 4 else 5
    lines = f"vllm:num_requests_running 1\nvllm:prefix_cache_hits_total {hits}\nvllm:num_preemptions_total {hits}\n"
    return web.Response(text=lines)


async def slowly(call):
    await asyncio.sleep(0.5 if call.id else 0)
    return await exact(call)


def test_another_host_gets_no_key_and_its_counters_survive_a_restart(monkeypatch):
    monkeypatch.setenv("DAGREPLAY_API_KEY", "secret-key")
    with scripted(slowly) as (url, _), metrics_server(counting) as (elsewhere, requests):
        page = f"{elsewhere}/stats?token=secret-query"
        options = {"metrics_url": page, "scrape_s": 0.05, "headers": {"x-team": "secret-header"}}
        run = dagreplay.run(write_trace(row("a")), "run", url=url, **options)
    assert {request.path_qs for request in requests} == {"/stats?token=secret-query"}
    assert not [value for request in requests for value in request.headers.values() if "secret" in value]
    assert not [path for path in Path("run").iterdir() if b"secret-" in path.read_bytes()]
    assert run.server_load["preemptions"].sum() == 15


def test_a_server_without_metrics_is_no_error_and_no_redirect_is_followed(cli):
    with scripted() as (url, _), metrics_server(counting) as (target, reached):

        async def redirect(_):
            raise web.HTTPFound(f"{target}/metrics")

        plain = cli("run", FIXTURE, "--url", url, "--time-scale", 0, "--out", "plain")
        with metrics_server(redirect) as (first, _):
            named = cli("run", FIXTURE, "--url", url, "--time-scale", 0, "--metrics-url", first, "--out", "named")
    assert (plain.code, named.code, reached) == (0, 0, [])
    assert ("metrics" in plain.err, f"{first}/metrics has no metrics" in named.err) == (False, True)
    assert dagreplay.load_run("plain").server_view is None
    assert not list(Path().glob("*/scraped.jsonl"))


def test_the_scraper_ends_with_a_run_that_is_killed_and_its_samples_are_kept():
    with scripted() as (url, _), metrics_server(counting) as (page, requests):
        trace = write_trace(row("a"), row("b", edge("a", 60_000)))
        command = [*DAGREPLAY, "run", trace, "--url", url, "--metrics-url", page, "--scrape-s", "0.05", "--out", "run"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            while len(requests) < 10 and process.poll() is None:
                time.sleep(0.02)
            process.kill()
            process.communicate(timeout=30)  # The scraper holds the same pipe open for as long as it lives.
    assert len(dagreplay.load_run("run").server_load) >= 8


def test_scraping_can_be_turned_off():
    with dagreplay.serve("fixed") as endpoint:
        assert dagreplay.run(FIXTURE, url=endpoint.url, time_scale=0, scrape_s=0).server_load.is_empty()
