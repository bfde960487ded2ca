"""Cache reuse through the real sglang-router and Dynamo, beside the simulator's models of them."""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, chdir
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import heading, row
from benchmarks.router_programs import dynamo_router, sglang_router
from dagreplay.serving.endpoint import MODEL_NAME

_SERVER = {"block_tokens": 64, "context_tokens": 8192, "step": {"prefill_ms": 20.0, "decode_ms": 10.0}}
_NETWORK_DELAYS_MS = range(10)
"""In a cache that thrashes, one different choice changes all that follow, so one simulation says little."""
Program = Callable[[dict[str, Any]], AbstractContextManager[str]]
Case = tuple[str, dagreplay.Trace, int, int, int]
"""A name, a trace, lanes, workers, and blocks for each worker."""


def _cases(weka: Path) -> Iterator[Case]:
    file = make_trace(Path("agents.jsonl"), "agents --plays 24 --prompt-tokens 2048 --output-tokens 12 --seed 7")
    agents = dagreplay.load(file)
    real = dagreplay.load(weka, plays=24, token_scale=0.03, max_idle_s=10).transform(max_context=8000, time_scale=0.01)
    yield "Synthetic agents", agents, 8, 2, 7000
    yield "Synthetic agents", agents, 8, 2, 300
    yield "Synthetic agents", agents, 12, 4, 300
    yield "Weka plays", real, 8, 2, 200
    yield "Weka plays", real, 12, 4, 300


def _reuse_percent(run: dagreplay.Run) -> float:
    if run.counts["ok"] != run.counts["requests"] or (reuse := run.metrics["cache_reuse"]) is None:
        raise RuntimeError(f"{run.folder}: {run.manifest.verdict}")
    return 100 * reuse


def _spread(percents: list[float]) -> str:
    return f"{fmean(percents):.1f}% ({min(percents):.1f}-{max(percents):.1f})"


def compare(router: str, program: Program, cases: Iterable[Case], runs: int) -> None:
    # Token ids give the workers the simulator's very blocks, but sglang-router takes only text.
    prompts: dict[str, Any] = {"endpoint": "completions", "prompts": "tokens"} if router == "dynamo-kv" else {}
    heading("Trace", "Lanes", "Workers x blocks", "Real", f"`{router}`", "Difference", "`prefix`")
    for name, trace, lanes, workers, blocks in cases:
        server, real = {**_SERVER, "replicas": workers, "kv_blocks": blocks}, []
        for _ in range(runs):
            with program(server) as url:
                real.append(_reuse_percent(dagreplay.run(trace, url=url, model=MODEL_NAME, lanes=lanes, **prompts)))
        modelled, ideal = (
            [
                _reuse_percent(
                    dagreplay.simulate(trace, server=server | {"router": choice, "frontend_ms": ms}, lanes=lanes)
                )
                for ms in _NETWORK_DELAYS_MS
            ]
            for choice in (router, "prefix")
        )
        figures = _spread(real), _spread(modelled), f"{fmean(modelled) - fmean(real):+.1f}", f"{fmean(ideal):.1f}%"
        row(name, lanes, f"{workers} x {blocks:,}", *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("router", choices=("sglang-cache-aware", "dynamo-kv"))
    parser.add_argument("--peer-python", type=Path, required=True, help="the Python of the router's environment")
    parser.add_argument("--weka", type=Path, required=True, help="a folder of Weka plays")
    parser.add_argument(
        "--tokenizer", type=Path, help="for Dynamo: a folder with a model's configuration and tokenizer"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--case", type=int, help="only this row of the table, from 1")
    arguments = parser.parse_args()
    python, weka = str(arguments.peer_python.absolute()), arguments.weka.absolute()
    program: Program = partial(sglang_router, python)
    if arguments.router == "dynamo-kv":
        if not arguments.tokenizer:
            parser.error("dynamo-kv needs --tokenizer")
        program = partial(dynamo_router, python, tokenizer=arguments.tokenizer.absolute())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        cases = [case for number, case in enumerate(_cases(weka), 1) if arguments.case in (None, number)]
        compare(arguments.router, program, cases, arguments.runs)


if __name__ == "__main__":
    main()
