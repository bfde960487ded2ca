"""How well the simulator predicts: hidden coefficients, its own model over HTTP, and a real llama.cpp server."""

import argparse
import tempfile
from contextlib import chdir
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import dagreplay
from benchmarks.measure import DAGREPLAY, heading, make_trace, row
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
_LLAMA_BASE = {
    "block_tokens": 16,
    "kv_blocks": 512,
    "context_tokens": 2048,
    "max_sequences": 4,
    "max_batched_tokens": 2048,
}
_LLAMA_WORK = (
    ("tools", "--plays 16 --turns 3 --prompt-tokens 256 --output-tokens 12", "--plays 9 --turns 4 --output-tokens 16"),
    ("agents", "--plays 4 --prompt-tokens 256 --output-tokens 10", "--plays 3 --prompt-tokens 192 --output-tokens 14"),
)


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
    heading(f"Hidden coefficients, {len(errors['ttft_ms'])} servers", "Median error", "Worst", "Target")
    for metric, found in errors.items():
        row(f"mean {metric}", f"{np.median(found):.1%}", f"{max(found):.1%}", "3%")


def against_serve() -> None:
    trace = make_trace(Path("agents.jsonl"), "agents --plays 12 --prompt-tokens 1024 --seed 9")
    Path("round.toml").write_text("replicas = 2\n[step]\nprefill_ms = 20\ndecode_ms = 10\n")
    heading("Live on `serve`, 4 lanes", "Time scale", "Simulated", "Live", "Difference (target 3%)")
    for server, scale in product(("qwen3-32b-2xh200", "round.toml", "fixed"), (1, 0)):
        simulated_s = dagreplay.simulate(trace, server=server, lanes=4, time_scale=scale).metrics["duration_s"]
        with announcing_server([*DAGREPLAY, "serve", "--port", 0, "--server", server]) as url:
            live_s = dagreplay.run(trace, url=url, lanes=4, time_scale=scale).metrics["duration_s"]
        row(server, scale, f"{simulated_s:.2f} s", f"{live_s:.2f} s", f"{live_s / simulated_s - 1:+.1%}")


def against_llama(program: str, model: str) -> None:
    def live(shape: str, lanes: int) -> dagreplay.Run:
        with llama_server(program, model) as url:
            return dagreplay.run(make_trace(Path("trace.jsonl"), shape), url=url, lanes=lanes, time_scale=0)

    heading(
        "llama.cpp, fitted at 2 lanes",
        "Error on the fitted run",
        "Lanes",
        "Duration error (target 5%)",
        "Median latency error (target 10%)",
    )
    for shape, fitted_on, tried_on in _LLAMA_WORK:
        fit = dagreplay.calibrate(live(f"{shape} {fitted_on} --seed 1", 2), server=_LLAMA_BASE)
        for lanes in (1, 3):
            real = live(f"{shape} {tried_on} --seed {1 + lanes}", lanes)
            comparison = dagreplay.compare(real, dagreplay.simulate(real.trace, server=fit.server, lanes=lanes))
            duration, latency = (
                comparison.metrics["duration_s"]["change"],
                comparison.errors["latency_ms"]["absolute_p50"],
            )
            row(f"`{shape}`", f"{fit.error:.1%}", lanes, f"{duration:+.1%}", f"{latency:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", help="the program; without it, that part is left out")
    parser.add_argument("--gguf", type=lambda name: str(Path(name).resolve()), help="the output of make_gguf.py")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        hidden_coefficients()
        against_serve()
        if arguments.llama_server:
            against_llama(arguments.llama_server, arguments.gguf)


if __name__ == "__main__":
    main()
