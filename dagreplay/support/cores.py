"""Worker processes for simulations."""

import signal
from collections.abc import Callable
from typing import TypeVar

import loky

_IDLE_EXIT_S = 20  # Also how long a worker outlives a parent that was killed outright.
Shared = TypeVar("Shared")


def process_pool(jobs: int, load: Callable[[Shared], None], shared: Shared) -> loky.ProcessPoolExecutor:
    """Each worker calls `load(shared)` once.

    loky, unlike multiprocessing, takes a notebook's functions and needs no __main__ guard.
    """
    return loky.ProcessPoolExecutor(jobs, timeout=_IDLE_EXIT_S, initializer=_start, initargs=(load, shared))


def _start(load: Callable[[Shared], None], shared: Shared) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
    load(shared)
