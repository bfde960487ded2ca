"""How well the simulator predicts: hidden coefficients, its own model over HTTP, and a real llama.cpp server."""

import argparse
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, row
from benchmarks.servers import announcing_server, llama_server
from dagreplay.runs.results import RequestMetric

_HIDDEN_STEPS = (
    {"base_ms": 7, "token_ms": 0.02, "attention_ms": 1.2e-6, "context_ms": 3e-5},
    {"base_ms": 3, "prefill_ms": 5, "decode_ms": 4, "token_ms": 0.05, "attention_ms": 3e-6, "context_ms": 1e-4},
    {"prefill_ms": 20, "decode_ms": 10},
)
_BASES: tuple[tuple[dict[str, int], int], ...] = (
    ({}, 8),
    ({"replicas": 3, "max_batched_tokens": 2048}, 24),
    ({"max_sequences": 4}, 16),
    ({"kv_blocks": 2000}, 16),
)
_LLAMA_WORK = (
    "tools --plays 9 --turns 4 --prompt-tokens 256 --output-tokens 16",
    "agents --plays 3 --prompt-tokens 192 --output-tokens 14",
)
_SERVED = """block_tokens = 16
kv_blocks = 60000
max_sequences = 128
context_tokens = 131072
async_scheduling = true
frontend_ms = 4
frontend_token_ms = 0.002
[step]
base_ms = 9
sequence_ms = 0.04
attention_ms = 1e-6
context_ms = 2e-5
token_curve = [[200, 1.5], [2000, 45]]
"""


def hidden_coefficients() -> None:
    def agents(plays: int, seed: int) -> dagreplay.Trace:
        return dagreplay.example_trace(plays, seed=seed).transform(floors="roots", max_idle_s=2)

    seen, unseen = agents(60, 11), agents(400, 12)
    errors: dict[RequestMetric, list[float]] = {"latency_ms": [], "ttft_ms": []}
    for step, (base, lanes) in product(_HIDDEN_STEPS, _BASES):
        truth: dict[str, Any] = {**base, "step": step}
        fit = dagreplay.calibrate(dagreplay.simulate(seen, server=truth, lanes=lanes), server=base)
        real, predicted = (dagreplay.simulate(unseen, server=server, lanes=6).metrics for server in (truth, fit.server))
        for metric, found in errors.items():
            guess, truly = predicted[metric], real[metric]
            assert guess and truly
            found.append(abs(guess["mean"] / truly["mean"] - 1))
    heading(f"Hidden coefficients, {len(errors['ttft_ms'])} servers", "Median error", "Worst")
    for metric, found in errors.items():
        row(f"mean {metric}", f"{np.median(found):.1%}", f"{max(found):.1%}")


def against_serve() -> None:
    trace = make_trace(Path("agents.jsonl"), "agents --plays 12 --prompt-tokens 1024 --seed 9")
    Path("round.toml").write_text("replicas = 2\n[step]\nprefill_ms = 20\ndecode_ms = 10\n")
    heading("Live on `serve`, 4 lanes", "Time scale", "Simulated", "Live", "Difference")
    for server, scale in product(("qwen3-32b-2xh200", "round.toml", "fixed"), (1, 0)):
        simulated_s = dagreplay.simulate(trace, server=server, lanes=4, time_scale=scale).metrics["duration_s"]
        with announcing_server([*DAGREPLAY, "serve", "--port", 0, "--server", server]) as url:
            live_s = dagreplay.run(trace, url=url, lanes=4, time_scale=scale).metrics["duration_s"]
        row(server, scale, f"{simulated_s:.2f} s", f"{live_s:.2f} s", f"{live_s / simulated_s - 1:+.1%}")


def measured_serve() -> None:
    Path("hidden.toml").write_text(_SERVED)
    with announcing_server([*DAGREPLAY, "serve", "--port", 0, "--server", "hidden.toml"]) as url:
        fit = dagreplay.calibrate(url=url)
    trace = dagreplay.example_trace(200, seed=4).transform(floors="roots", max_idle_s=2)
    heading("`calibrate --url` on `serve`, lanes", "Duration", "Median latency", "Mean ITL", "Median TTFT")
    for lanes in (1, 8, 24):
        real, predicted = (
            dagreplay.simulate(trace, server=server, lanes=lanes) for server in ("hidden.toml", fit.server)
        )
        row(lanes, *_errors(real, predicted))


def measured_llama(program: str, model: str) -> None:
    with llama_server(program, model) as url:
        fit = dagreplay.calibrate(url=url)
    print(fit)
    heading("`calibrate --url` on llama.cpp", "Lanes", "Duration", "Median latency", "Mean ITL", "Median TTFT")
    for shape, lanes in product(_LLAMA_WORK, (1, 3)):
        trace = make_trace(Path("trace.jsonl"), f"{shape} --seed {1 + lanes}")
        with llama_server(program, model) as url:
            real = dagreplay.run(trace, url=url, lanes=lanes, time_scale=0)
        row(f"`{shape.split()[0]}`", lanes, *_errors(real, dagreplay.simulate(real, server=fit.server)))


def _errors(real: dagreplay.Run, predicted: dagreplay.Run) -> list[str]:
    def figures(run: dagreplay.Run) -> list[float]:
        latency, itl, ttft = run.metrics["latency_ms"], run.metrics["itl_ms"], run.metrics["ttft_ms"]
        assert latency and itl and ttft
        return [run.metrics["duration_s"], latency["p50"], itl["mean"], ttft["p50"]]

    return [f"{ours / theirs - 1:+.1%}" for ours, theirs in zip(figures(predicted), figures(real), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="the program; without it, that part is left out")
    parser.add_argument("--gguf", type=lambda name: str(Path(name).resolve()), help="the output of make_gguf.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        hidden_coefficients()
        against_serve()
        measured_serve()
        if arguments.llama_server:
            measured_llama(arguments.llama_server, arguments.gguf)


if __name__ == "__main__":
    main()
