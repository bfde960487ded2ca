"""Against `serve`: how a live steady sweep agrees with its simulation, and what watching costs in lateness."""

import argparse
import os
import pty
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, row
from benchmarks.servers import announcing_server

_SERVER = {"replicas": 2, "router": "session", "max_sequences": 4, "block_tokens": 16}
_SHRUNK = {"floors": "roots", "max_idle_s": 1, "time_scale": 0.1, "token_scale": 0.03}
_SERVE = (*DAGREPLAY, "serve", "--port", 0, *(f"--set={key}={value}" for key, value in _SERVER.items()))


def sweep(trace: Path, folder: Path, window_s: float) -> None:
    with announcing_server(_SERVE) as url:
        load = {"vary": {"lanes": [8, 24, 48]}, "steady": True, "warmup_s": 5, "duration_s": window_s}
        live = dagreplay.sweep(trace, folder / "sweep", url=url, settings=_SERVER, ttft_ms=500, **load, **_SHRUNK)
    assert live.prediction
    heading("Lanes", "Requests/s, live / simulated", "Output tokens/s", "Requests waiting")
    for measured, predicted in zip(live.rows, live.prediction.rows, strict=True):
        names = ("requests_per_s", "output_tokens_per_s", "mean_waiting")
        row(measured["lanes"], *(f"{measured[name]:.1f} / {predicted[name]:.1f}" for name in names))


def _lateness_ms(trace: Path, out: Path, url: str, *, watched: bool) -> tuple[float, float]:
    command = [*DAGREPLAY, "run", trace, "--url", url, "--out", out, "--overwrite", "--scrape-s", 0.5 * watched]
    ours, theirs = pty.openpty()
    errors, environment = theirs if watched else subprocess.DEVNULL, {**os.environ, "TERM": "xterm"}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors, env=environment):
        os.close(theirs)
        with suppress(OSError):
            while os.read(ours, 2**16):
                pass
    os.close(ours)
    spread = dagreplay.load_run(out).metrics["lateness_ms"]
    assert spread
    return spread["p50"], spread["p99"]


def lateness(folder: Path, runs: int) -> None:
    trace = make_trace(folder / "trace.jsonl", "chains --plays 32 --turns 40 --output-tokens 8")
    with announcing_server([*DAGREPLAY, "serve", "--port", 0, "--server", "fixed"]) as url:
        pairs = [[_lateness_ms(trace, folder / "run", url, watched=w) for w in (False, True)] for _ in range(runs)]
    heading("Run", "Lateness p50, ms", "p99")
    for name, results in zip(("Unwatched", "With the panel and scraping"), zip(*pairs, strict=True), strict=True):
        row(name, *(f"{median(figures):.3f}" for figures in zip(*results, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="real plays, for the sweep. Without it, lateness is measured.")
    parser.add_argument("--window-s", type=float, default=40)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the results in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        if args.trace:
            sweep(args.trace, folder, args.window_s)
        else:
            lateness(folder, args.runs)


if __name__ == "__main__":
    main()
