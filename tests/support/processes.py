"""The real command, in a process of its own."""

import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

COMMAND = (sys.executable, "-m", "dagreplay")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc or resource limits")


@contextmanager
def started(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, timeout_s=60):
    give_up_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < give_up_s, "the condition never held"
        time.sleep(0.02)


def line_count(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0


def children_of(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
