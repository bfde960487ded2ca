"""Times whole processes, and prints results as Markdown. Memory is read from /proc, so this needs Linux."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import attrs

DAGREPLAY = (sys.executable, "-m", "dagreplay")
_MEMORY_POLL_S = 0.5


@attrs.frozen
class Cost:
    launched_ns: int
    seconds: float
    peak_mb: float
    memory_mb: list[float]
    """Samples of the whole process tree, if asked for."""


def measure(command: Sequence[object], *, watch_tree: bool = False, cwd: Path | None = None) -> Cost:
    samples: list[float] = []
    over = threading.Event()
    with tempfile.TemporaryFile() as output:
        launched_ns = time.perf_counter_ns()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, cwd=cwd)

        def watch() -> None:
            while watch_tree and not over.wait(_MEMORY_POLL_S):
                samples.append(_tree_mb(process.pid))

        threading.Thread(target=watch, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = (time.perf_counter_ns() - launched_ns) / 1e9
        over.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{output.read()[-3000:].decode()}")
    return Cost(launched_ns, seconds, max([usage.ru_maxrss / 1024, *samples]), samples)


def median_cost(command: Sequence[object], runs: int) -> Cost:
    return sorted((measure(command) for _ in range(runs)), key=lambda cost: cost.seconds)[runs // 2]


def _tree_mb(pid: int) -> float:
    """Proportional set size, so that pages shared between processes count once."""
    total_mb = 0.0
    with suppress(OSError, StopIteration):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        total_mb = int(next(line for line in lines if line.startswith("Pss:")).split()[1]) / 1024
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total_mb += sum(_tree_mb(int(child)) for child in children.read_text().split())
    return total_mb


def make_trace(path: Path, arguments: str) -> Path:
    with path.open("w") as file:
        script = Path(__file__).with_name("make_trace.py")
        subprocess.run([sys.executable, script, *arguments.split()], stdout=file, check=True)
    return path


def heading(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.1f}x (target {target:g}x{'' if ratio >= target else ', missed'})"
