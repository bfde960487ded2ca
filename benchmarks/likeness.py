"""Compares the capacity of traces with that of the plays that `generate --like` makes of them.

Capacity is the answer of `sweep --find lanes`: the most lanes at which 90% of requests meet 5 s TTFT and 50 ms ITL,
with the session router and `--floors roots --max-idle-s 10`.
"""

import argparse
import logging
import tempfile
from contextlib import chdir
from pathlib import Path

import dagreplay
from benchmarks.measure import heading, row


def capacity(trace: dagreplay.Trace, replicas: int, jobs: int | None) -> str:
    (answer,) = dagreplay.sweep(
        trace,
        find="lanes",
        floors="roots",
        max_idle_s=10,
        ttft_ms=5000,
        itl_ms=50,
        settings={"replicas": replicas, "router": "session"},
        jobs=jobs,
    ).answers
    value, low, high = ("?" if lanes is None else f"{lanes:g}" for lanes in (answer.value, answer.low, answer.high))
    return f"{value} ({low} to {high}{'' if answer.settled else ', not settled'})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--plays", type=int, help="how many to generate; by default as many as the trace has")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=8)
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    heading("Trace", "Its lanes", *(f"Seed {seed}" for seed in range(arguments.seeds)))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for path in arguments.traces:
            real = dagreplay.load(path)
            plays = arguments.plays or len(real.graph.plays)
            made = [dagreplay.generate(like=real, plays=plays, seed=seed) for seed in range(arguments.seeds)]
            row(path.name, *(capacity(trace, arguments.replicas, arguments.jobs) for trace in (real, *made)))


if __name__ == "__main__":
    main()
