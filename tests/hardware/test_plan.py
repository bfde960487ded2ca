"""`plan`, with the real kernel library."""

import json
import signal
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace

import dagreplay
from dagreplay.hardware.estimator import estimate_server, pooled_server
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware
from dagreplay.planning.deploying import commands_of
from tests.hardware.test_estimate import flags
from tests.integration.test_ray import cluster  # noqa: F401
from tests.support.processes import line_count, started, wait_until
from tests.support.traces import synthetic

pytestmark = pytest.mark.integration
pytest.importorskip("aiconfigurator_core")

MODEL = "Qwen/Qwen3-32B"
SMALL = {"model": MODEL, "lanes": 12, "ttft_ms": 1000, "itl_ms": 40, "duration_s": 10, "budget_requests": 500}
SMALL |= {"router": "session", "max_gpus": 8, "top": 1, "jobs": 1}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def trace():
    return synthetic("tools --plays 12 --turns 6 --prompt-tokens 1024 --output-tokens 40 --delay-ms 200")


def test_each_choices_file_does_as_planned_in_a_run_of_its_own_and_prices_decide_the_order(cli, trace):
    outcome = cli("plan", trace, *FLAGS, "--gpu", "h100,H200", "--out", "plan", "--json")
    found = json.loads(outcome.out)
    assert outcome.code == 0 and {choice["gpu"] for choice in found["choices"]} == {"h100", "h200"}
    assert [choice["cost"] for choice in found["choices"]] == [None, None]
    assert "Cost is unknown without --gpu-price" in repr(dagreplay.load_plan("plan"))
    for choice in found["choices"]:
        server = Path("plan", choice["file"])
        run = dagreplay.simulate(trace, server=server, steady=True, lanes=12, duration_s=120, ttft_ms=1000, itl_ms=40)
        keys = tomllib.loads(server.read_text())
        assert choice["figures"]["attainment"] >= 0.9
        assert run.metrics["targets"]["attainment"] == pytest.approx(choice["figures"]["attainment"], abs=0.05)
        assert keys["replicas"] * keys["deployment"]["gpus"] == choice["gpus"]
        assert flags(next(iter(choice["commands"].values())))["--tensor-parallel-size"] == str(
            keys["deployment"]["gpus"]
        )

    simulations = line_count("plan/points.jsonl")
    for prices in ({"h100": 1, "h200": 50}, {"h100": 50, "h200": 1}):
        priced = dagreplay.plan(trace, "plan", gpu=["h100", "h200"], gpu_price=prices, **SMALL)
        assert (prices[priced.best.gpu], priced.best.cost.hour) == (1, priced.best.gpus)
    assert line_count("plan/points.jsonl") == simulations
    assert len(list(Path("plan").glob("*.toml"))) == 2
    priced.best.window_attainments = [0.99, 0.85, 0.95]
    assert "missed them in 1 of 3 windows, down to 85.0%" in " ".join(priced.warnings())
    assert {line.name for line in priced.plot().data} >= {"h100", "h100 frontier", "h200", "h200 frontier"}
    assert cli("report", "plan", "--out", "page.html").code == 0
    assert Path("page.html").read_bytes() == Path("plan/report.html").read_bytes()


def test_an_interrupted_plan_resumes_to_the_same_answer(cli, trace):
    with started("plan", trace, *FLAGS, "--gpu", "h100", "--out", "cut") as process:
        wait_until(lambda: line_count("cut/points.jsonl") >= 2)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and "INCOMPLETE" in process.stdout.read()
    assert dagreplay.load_plan("cut").choices == []
    assert "Resuming" in cli("plan", trace, *FLAGS, "--gpu", "h100", "--out", "cut").err
    dagreplay.plan(trace, "whole", gpu="h100", **SMALL)
    assert Path("cut/plan.csv").read_text() == Path("whole/plan.csv").read_text()


def test_a_plan_on_ray_gives_the_local_table(cluster, trace):  # noqa: F811
    with started("plan", trace, *FLAGS, "--gpu", "h200", "--out", "ray", "--ray", cluster[0].address) as process:
        assert process.wait() == 0, process.stderr.read()
    dagreplay.plan(trace, "local", gpu="h200", **SMALL)
    assert Path("ray/plan.csv").read_text() == Path("local/plan.csv").read_text()


def test_an_edited_server_file_is_kept_and_another_plan_is_not_mixed_in(cli, trace):
    first = dagreplay.plan(trace, "plan", gpu="h200", **SMALL)
    (edited := Path("plan", first.best.file)).write_text("replicas = 3\n")
    refusal = cli("plan", trace, *FLAGS, "--gpu", "h200", "--attainment", 0.5, "--out", "plan")
    assert refusal.code == 2 and "differs in its targets" in refusal.err
    second = dagreplay.plan(trace, "plan", overwrite=True, gpu="h200", **SMALL)
    assert edited.read_text() == "replicas = 3\n" and second.best.file != first.best.file


def test_targets_that_no_idle_server_meets_give_exit_1_and_the_nearest_that_one_would(trace):
    found = dagreplay.plan(trace, gpu="h100", **SMALL | {"itl_ms": 0.5})
    assert (found.exit_code, found.best, found.manifest.tried) == (1, None, [])
    assert "NO ANSWER" in repr(found) and "it would meet TTFT" in repr(found)
    assert 0.5 < found.to_dict()["reachable"]["h100"]["itl_ms"] < 25


def test_requests_beyond_the_context_are_left_out_loudly_and_long_contexts_have_an_unknown_error():
    trace = synthetic("tools --plays 6 --turns 12 --prompt-tokens 16000 --output-tokens 40 --delay-ms 200")
    longest = max(request.input_length for request in dagreplay.load(trace).graph.requests)
    options = SMALL | {"rate": 0.1, "lanes": None, "ttft_ms": 5000, "itl_ms": 100, "context_tokens": longest}
    found = dagreplay.plan(trace, gpu="h200", gpu_price=2, **options)
    assert found.best.server["context_tokens"] == longest and found.best.cost.lane_month > 0
    for text in (repr(found), (found.folder / "report.html").read_text()):
        assert "REQUESTS ARE PLANNED FOR" in text and f"--max-context {longest}" in text
        assert "the error is unknown" in text


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("--gpu h100,h200 --gpu-price h100=2", 2, "no price for h200"),
        ("--gpu h100,h200 --gpu-price 2", 2, "which GPU each price is for"),
        ("--gpu h300", 2, "no kernel timings for that GPU"),
        ("--gpu a100 --precision fp8", 2, "has no fp8 arithmetic"),
        ("--gpu h200 --context-tokens 2000000 --token-scale 800 --kv-precision bf16", 1, "--max-context"),
    ],
)
def test_what_cannot_be_planned_says_why(cli, trace, arguments, code, said):
    own = [flag for flag in FLAGS if not flag.startswith("--max-gpus")]
    outcome = cli("plan", trace, *own, "--max-gpus", 2, *arguments.split())
    assert outcome.code == code and said in outcome.err + outcome.out


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_pools_start_as_dynamos_workers_behind_its_router(engine):
    copy = replace(estimate_server(Hardware(model=MODEL, gpu="h200", engine=engine), Layout(2)), router="dynamo-kv")
    commands = commands_of(pooled_server(replace(copy, replicas=2), replace(copy, replicas=3)))
    assert list(commands) == ["2 x prefill", "3 x decode", "router"]
    for name in list(commands)[:2]:
        assert commands[name].startswith(f"python -m dynamo.{engine} ")
        assert flags(commands[name])["--disaggregation-mode"] == name.split()[-1]
    assert "kv-events" in commands["2 x prefill"]


def test_types_that_get_different_kv_precisions_are_not_compared_in_silence(trace):
    options = SMALL | {"model": "openai/gpt-oss-120b", "max_gpus": 1, "lanes": 2}
    assert "fp8 on b200" in " ".join(dagreplay.plan(trace, gpu="h200,b200", **options).warnings())
