"""The live driver at its edges: light load, many streams, long runs and sudden endings."""

import resource
import signal
import subprocess
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

import dagreplay
from benchmarks.make_trace import make_trace
from benchmarks.measure import DAGREPLAY, heading, measure, row
from benchmarks.servers import referee


def light_load() -> None:
    trace = make_trace(Path("light.jsonl"), "agents --plays 8 --gap-ms 130")
    with referee("--ttft-ms", 20, "--usage-ms", 30, "--hold-ms", 100) as server:
        before_s = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
        run = dagreplay.run(trace, url=server.url)
        busy = (sum(resource.getrusage(resource.RUSAGE_SELF)[:2]) - before_s) / run.metrics["duration_s"]
    seen, records = {entry["request_id"]: entry for entry in server.replayed}, run.read_records()
    eof_lag_ns = {r.request_id: (r.end_perf_ns or 0) - seen[r.request_id]["eof_ns"] for r in records}
    late_ns = [
        seen[r.request_id]["arrival_ns"]
        - (r.due_perf_ns or 0)
        + (eof_lag_ns[r.gated_by or ""] if r.gate == "completion" else 0)
        for r in records
    ]
    for name, values_ns in (
        ("lateness at the server", late_ns),
        ("EOF stamp after the server's", [*eof_lag_ns.values()]),
    ):
        row(f"Light load: {name}, p50 / p99", "{:.2f} / {:.2f} ms".format(*np.percentile(values_ns, [50, 99]) / 1e6))
    row("Light load: share of a core, set-up included", f"{busy:.0%}")


def stale_sockets() -> None:
    trace = make_trace(Path("idle.jsonl"), "chains --plays 200 --turns 4 --delay-ms 5000 --gap-ms 1")
    with referee("--idle-close-ms", 5000) as server:
        counts = dagreplay.run(trace, url=server.url).counts
    row(
        "5 s think times, sockets closed after 5 s",
        f"{counts['ok']} of {counts['requests']} ok, {len(server.replayed)} arrived",
    )


def many_streams() -> None:
    trace = make_trace(Path("wide.jsonl"), "chains --plays 5000 --turns 1 --output-tokens 8")
    with referee("--ttft-ms", 100, "--itl-ms", 1000, "--light") as server:
        counts = dagreplay.run(trace, url=server.url).counts
    first_end_ns = min(entry["eof_ns"] for entry in server.replayed)
    row(
        "Streams open at once", f"{sum(e['arrival_ns'] < first_end_ns for e in server.replayed):,}, {counts['ok']:,} ok"
    )


def long_run() -> None:
    trace = make_trace(Path("long.jsonl"), "chains --plays 25000 --turns 20 --delay-ms 0")
    with referee("--light") as server:
        cost = measure([*DAGREPLAY, "run", trace, "--url", server.url, "--lanes", 64], watch_tree=True)
    memory_mb = [cost.memory_mb[int(share * len(cost.memory_mb))] for share in (0.25, 0.5, 0.9)]
    row("500,000 requests: memory at 25%, 50% and 90% of the run", ", ".join(f"{mb:,.0f}" for mb in memory_mb) + " MB")
    with referee("--light") as server:
        command = [*DAGREPLAY, "run", str(trace), "--url", server.url, "--lanes", "64", "--out", "stopped"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (
                Path("stopped/run.json").exists() and Path("stopped/records.jsonl").stat().st_size
            ):
                time.sleep(0.05)
            signalled_s = time.time()
            process.send_signal(signal.SIGINT)
    row(
        "Ctrl-C with 500,000 left: until the folder is complete",
        f"{Path('stopped/run.json').stat().st_mtime - signalled_s:.1f} s",
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        heading("Case", "Result")
        for case in (light_load, stale_sockets, many_streams, long_run):
            case()


if __name__ == "__main__":
    main()
