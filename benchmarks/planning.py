"""`plan` for 500 lanes of real plays over two types of GPU: its time, and its best layout checked with other seeds."""

import argparse
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import dagreplay
from benchmarks.measure import DAGREPLAY, heading, row
from dagreplay.capacity.sweep_folder import read_points

_LOAD = {"lanes": 500, "floors": "roots", "max_idle_s": 10, "ttft_ms": 5000, "itl_ms": 50}
_CHECKING_SEEDS = (101, 102, 103)


def _timed_plan(arguments: argparse.Namespace) -> None:
    command = [*DAGREPLAY, "plan", arguments.trace, "--model", arguments.model, "--gpu", arguments.gpu]
    command += ["--out", arguments.out, *(f"--{name.replace('_', '-')}={value}" for name, value in _LOAD.items())]
    before, start_s = read_points(arguments.out), time.perf_counter()
    with subprocess.Popen(command) as process:
        try:
            process.wait(arguments.stop_after_s)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
    wall_s, usage = time.perf_counter() - start_s, resource.getrusage(resource.RUSAGE_CHILDREN)
    new = [point for key, point in read_points(arguments.out).items() if key not in before]
    heading("Resumed from", "Simulations", "Requests", "User", "System", "Wall")
    times = (f"{seconds:.0f} s" for seconds in (usage.ru_utime, usage.ru_stime, wall_s))
    row(len(before), len(new), f"{sum(point.row.records or 0 for point in new):,}", *times)


def _check(trace: Path, plan: dagreplay.Plan) -> None:
    """Through `simulate` and the server files, as a user would."""
    heading("Layout", "Planned attainment", "With other seeds")
    for choice in plan.choices:
        shares = []
        for seed in _CHECKING_SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                server, context = plan.folder / choice.file, choice.server["context_tokens"]
                run = dagreplay.simulate(
                    trace, folder, server=server, steady=True, seed=seed, max_context=context, **_LOAD
                )
                assert run.metrics["targets"]
                shares.append(f"{run.metrics['targets']['attainment']:.1%}")
        row(f"{choice.gpus} {choice.gpu}, {choice.layout}", f"{choice.figures.attainment:.1%}", ", ".join(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="the plan's folder, which is resumed")
    parser.add_argument("--model", default="openai/gpt-oss-120b")
    parser.add_argument("--gpu", default="h200,b200")
    parser.add_argument("--stop-after-s", type=float, help="interrupt it then, as Ctrl-C would")
    parser.add_argument("--check", action="store_true", help="check the finished plan in --out, and time nothing")
    arguments = parser.parse_args()
    if arguments.check:
        _check(arguments.trace, dagreplay.load_plan(arguments.out))
    else:
        _timed_plan(arguments)


if __name__ == "__main__":
    main()
