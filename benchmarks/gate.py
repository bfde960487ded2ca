"""How often `compare` calls a repeat a regression, and how often it catches a slowdown, live against `serve`."""

import argparse
import tempfile
from pathlib import Path

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, row
from benchmarks.servers import announcing_server

_STEP_MS = {"base_ms": 8, "token_ms": 0.1, "context_ms": 0.0002}
_TRACE = "tools --plays 16 --turns 8 --prompt-tokens 512 --output-tokens 16 --delay-ms 20"
_RULES = ("ttft_ms.p90>10%", "itl_ms.p50>10%", "latency_ms.mean>10%", "output_tokens_per_s>10%")


def _runs(trace: Path, folder: Path, count: int, slowdown: float) -> list[dagreplay.Run]:
    steps = [f"--set=step.{key}={value * (1 + slowdown)}" for key, value in _STEP_MS.items()]
    server = folder.with_suffix(".toml")
    server.write_text('model = "batching"\n')
    command = [*DAGREPLAY, "serve", "--server", server, "--port", 0, *steps]
    with announcing_server(command) as url:
        return [dagreplay.run(trace, folder / str(number), url=url, lanes=8) for number in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--comparisons", type=int, default=10)
    parser.add_argument("--slowdown", type=float, default=0.15, help="of every step of the server")
    parser.add_argument("--keep", type=Path, help="a new folder to leave the runs in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        trace = make_trace(folder / "trace.jsonl", _TRACE)
        baseline, *repeats = _runs(trace, folder / "same", args.comparisons + 1, 0)
        slowed = _runs(trace, folder / "slower", args.comparisons, args.slowdown)
        heading("Second run", "Comparisons", "Failed the gate", "With any metric marked worse")
        for name, runs in (("A repeat", repeats), (f"Steps {args.slowdown:.0%} slower", slowed)):
            results = [dagreplay.compare(baseline, run, fail_if=_RULES) for run in runs]
            marked = sum(any(change["mark"] == "worse" for change in r.metrics.values()) for r in results)
            row(name, len(results), sum(result.exit_code for result in results), marked)


if __name__ == "__main__":
    main()
