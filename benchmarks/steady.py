"""How well short windows stand for long ones, how far searches agree, and whether a long live run's memory is flat."""

import argparse
import signal
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, measure, row
from benchmarks.servers import referee

_SHAPE: dict[str, Any] = {"floors": "roots", "max_idle_s": 10}
_SEARCH = "--floors roots --max-idle-s 10 --set replicas=8 --set router=session --find lanes --ttft-ms 5000 --itl-ms 50"
_SEEDS_AND_WINDOWS_S = ((0, 600), (1, 600), (2, 1800), (3, 3600), (4, 36_000))
_LIVE_REQUESTS = 1_000_000


def windows(weka: str) -> None:
    trace = dagreplay.load(weka, **_SHAPE)

    def figures(duration_s: int, seed: int) -> tuple[float, float]:
        settings = {"replicas": 64, "router": "session"}
        run = dagreplay.simulate(trace, steady=True, lanes=200, duration_s=duration_s, seed=seed, settings=settings)
        steady, reuse = run.metrics["steady"], run.metrics["cache_reuse"]
        assert steady and steady["mean_prompt_tokens"] and reuse
        return steady["mean_prompt_tokens"], reuse

    long_tokens, long_reuse = figures(7200, 0)
    tokens, reuse = np.array([figures(60, seed) for seed in range(20)]).T
    heading("200 lanes on 64 replicas", "Two hours", "60 s, median and worst difference of 20 seeds")
    off, points = np.abs(tokens / long_tokens - 1), 100 * np.abs(reuse - long_reuse)
    row("Mean prompt", f"{long_tokens:,.0f} tokens", f"{np.median(off):.1%}, {off.max():.1%}")
    row("Cache reuse", f"{long_reuse:.1%}", f"{np.median(points):.1f}, {points.max():.1f} points")


def _search(weka: str, *options: object) -> list[object]:
    cost = measure([*DAGREPLAY, "sweep", weka, *_SEARCH.split(), *options, "--out", "search", "--overwrite"])
    (answer,) = dagreplay.load_sweep("search").answers
    return [answer.value, f"{answer.low} to {answer.high}", f"{cost.seconds:.0f} s"]


def searches(weka: str) -> None:
    heading("`--seed`", "`--duration-s`", "Lanes", "Interval", "Time")
    for seed, window_s in _SEEDS_AND_WINDOWS_S:
        row(seed, f"{window_s:,}", *_search(weka, "--seed", seed, "--duration-s", window_s))


def samples(weka: str) -> None:
    varied: dict[str, Any] = {"vary": {"seed": [1, 2, 3, 4]}, "sample": 50, "budget_requests": 150_000}
    settings = {"replicas": 8, "router": "session"}
    found = dagreplay.sweep(weka, find="lanes", ttft_ms=5000, itl_ms=50, settings=settings, **varied, **_SHAPE)
    for answer in found.answers:
        print(answer.text)


def live_memory(_: str) -> None:
    """A tally takes 136 bytes for each record."""
    trace = make_trace(Path("short.jsonl"), "chains --plays 100 --turns 20 --delay-ms 0")
    heading("Records so far", "Memory", "Less the tally")
    with referee("--light") as server:
        load = "--steady", "--lanes", "64", "--duration-s", "3600", "--out", "long"
        command = [*DAGREPLAY, "run", str(trace), "--url", server.url, *load]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not Path("long/run.json").exists():
                time.sleep(0.1)
            records, shown = 0, 0
            with Path("long/records.jsonl").open("rb") as file:
                while process.poll() is None and records < _LIVE_REQUESTS:
                    time.sleep(0.5)
                    records += file.read().count(b"\n")
                    if 4 * records // _LIVE_REQUESTS > shown:
                        shown += 1
                        mb = int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024
                        row(f"{records:,}", f"{mb:.0f} MB", f"{mb - 136 * records / 2**20:.0f} MB")
            process.send_signal(signal.SIGINT)


def main() -> None:
    parts = {part.__name__: part for part in (windows, searches, samples, live_memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weka", type=lambda name: str(Path(name).resolve()))
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in arguments.only:
            parts[name](arguments.weka)


if __name__ == "__main__":
    main()
