import asyncio
import json

import pytest

import dagreplay
from benchmarks.servers import referee
from tests.support.oracle import judge_folder
from tests.support.scripted import exact, scripted
from tests.support.traces import DATA, FIXTURE, MS, long_fixture, records_of, synthetic

TOKEN_IDS = {"endpoint": "completions", "prompts": "tokens"}


@pytest.mark.parametrize(
    ("trace", "lanes", "options"),
    [(lambda: FIXTURE, 2, {}), (lambda: FIXTURE, 1, TOKEN_IDS), (long_fixture, 2, {}), (long_fixture, 2, TOKEN_IDS)],
)
def test_the_acceptance_graph_is_anchored_to_body_eof(trace, lanes, options):
    with referee("--usage-ms", 30, "--hold-ms", 100) as server:
        run = dagreplay.run(trace := trace(), "run", url=server.url, lanes=lanes, **options)
    judge_folder(trace, "run", server.replayed)
    assert {name: count for name, count in run.counts.items() if count} == {
        "requests": 9,
        "ok": 9,
        "children_spawned": 3,
        "children_completed": 3,
    }
    for record in records_of("run").values():
        assert record["end_perf_ns"] - record["start_perf_ns"] > 125 * MS
    assert dagreplay.verify(run)


@pytest.mark.parametrize(("lanes", "workers"), [(None, 1), (3, 1), (None, 2), (3, 2)])
def test_agents_drain_with_none_early(lanes, workers):
    trace = dagreplay.convert(
        synthetic("agents --plays 8 --gap-ms 500 --prompt-tokens 1024"), "fast.jsonl", time_scale=0.02
    )
    with referee("--ttft-ms", 2) as server:
        run = dagreplay.run(trace, "run", url=f"{server.url}/v1/", lanes=lanes, workers=workers)
    judge_folder(trace, "run", server.replayed)
    assert (run.exit_code, len({entry["session"] for entry in server.replayed})) == (0, 24)


def test_a_cold_start_sends_its_child_once():
    with referee() as server:
        dagreplay.run(DATA / "cold-start.jsonl", "run", url=server.url)
    judge_folder(DATA / "cold-start.jsonl", "run", server.replayed)


def test_bodies_are_the_same_whether_or_not_they_were_built_ahead():
    trace, digests = long_fixture(), []
    with referee("--ttft-ms", 5, "--light") as server:
        for name, options in {"a": {"salt": "s"}, "b": {"salt": "s", "body_budget_mb": 0, "plays": 1}, "c": {}}.items():
            dagreplay.run(trace, name, url=server.url, time_scale=0.1, **options)
            digests.append({record["body_sha256"] for record in records_of(name).values()})
    assert digests[1] < digests[0]
    assert not digests[0] & digests[2]


def test_simulated_and_live_folders_have_the_same_files_and_fields():
    with referee() as server:
        runs = dagreplay.run(FIXTURE, "live", url=server.url, time_scale=0), dagreplay.simulate(FIXTURE, "sim")
    live, sim = (
        (
            sorted(p.name for p in run.folder.iterdir()),
            list(records_of(run.folder)["a:root:000"]),
            list(json.loads((run.folder / "run.json").read_text())),
            list(run.metrics),
        )
        for run in runs
    )
    assert live == sim


def test_a_run_works_inside_a_running_event_loop():
    async def notebook_cell(url):
        return dagreplay.run(FIXTURE, "run", url=url, time_scale=0)

    with referee() as server:
        assert asyncio.run(notebook_cell(server.url)).counts["ok"] == 9


def test_no_connection_pool_holds_requests_back():
    """The server answers nobody until all have arrived."""
    waiting, all_here = [], asyncio.Event()

    async def answer(call):
        if call.id:
            waiting.append(call)
            if len(waiting) == 300:
                all_here.set()
            await all_here.wait()
        return await exact(call)

    with scripted(answer) as (url, _):
        assert dagreplay.run(synthetic("chains --plays 300 --turns 1"), "run", url=url, stall_s=60).counts["ok"] == 300


def test_real_plays_drain_live(public_data):
    with referee("--light") as server:
        run = dagreplay.run(public_data / "weka/traces", "run", url=server.url, time_scale=0)
    assert (run.counts["ok"], len(server.replayed), bool(dagreplay.verify(run))) == (817, 817, True)
