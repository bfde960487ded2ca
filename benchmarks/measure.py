"""Times whole processes, and prints results as Markdown. Memory is read from /proc, so this needs Linux."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import attrs

DAGREPLAY = (sys.executable, "-m", "dagreplay")
_MEMORY_POLL_S = 0.5
# A child's peak memory starts at its parent's, so the parent must be a small process.
_LAUNCHER = """
import os, sys, time
launched = time.perf_counter_ns()
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(launched, time.perf_counter_ns(), usage.ru_maxrss, status)
"""


@attrs.frozen
class Cost:
    launched_ns: int
    seconds: float
    peak_mb: float
    memory_mb: list[float]
    """Samples of the whole process tree, if asked for."""


def measure(command: Sequence[object], *, watch_tree: bool = False, cwd: Path | None = None) -> Cost:
    samples: list[float] = []
    with tempfile.TemporaryFile() as output:
        launcher = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
        with subprocess.Popen(launcher, stdout=subprocess.PIPE, stderr=output, cwd=cwd) as process:
            while watch_tree and process.poll() is None:
                samples.append(_descendants_mb(process.pid))
                time.sleep(_MEMORY_POLL_S)
            launched_ns, ended_ns, peak_kb, status = map(int, process.communicate()[0].split())
        if status:
            output.seek(0)
            raise RuntimeError(f"{command} failed:\n{output.read()[-3000:].decode()}")
    return Cost(launched_ns, (ended_ns - launched_ns) / 1e9, max([peak_kb / 1024, *samples]), samples)


def median_cost(command: Sequence[object], runs: int) -> Cost:
    return sorted((measure(command) for _ in range(runs)), key=lambda cost: cost.seconds)[runs // 2]


def _descendants_mb(pid: int) -> float:
    """Proportional set size, so that pages shared between processes count once."""
    total_mb = 0.0
    with suppress(OSError, IndexError):
        for child in [
            child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
        ]:
            total_mb += int(Path(f"/proc/{child}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
            total_mb += _descendants_mb(int(child))
    return total_mb


def heading(*columns: str) -> None:
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.1f}x (target {target:g}x{'' if ratio >= target else ', missed'})"
