"""Work that must be done now and then, and waits for a gap between deadlines to do it."""

import asyncio
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from time import perf_counter_ns

from graphcore.units import NS_PER_MS
from live.alarm import Alarm

RETRY_S = 0.001
_SETTLE_NS = 500_000  # A request that has just started is still being written.
_EVERY_S = 0.1
_NEEDS_NS = 2 * NS_PER_MS
_DEFERRED_AT_MOST_NS = 200 * NS_PER_MS


class Gaps:
    def __init__(self, next_deadline: Alarm) -> None:
        self.last_start_ns = 0
        self._next_deadline = next_deadline

    def has_room(self, now_ns: int, work_ns: int) -> bool:
        return self._next_deadline.at_ns - now_ns >= work_ns and now_ns - self.last_start_ns >= _SETTLE_NS


@contextmanager
def regular_chores(gaps: Gaps, chores: Callable[[int], None]) -> Iterator[None]:
    """Calls `chores` with the time about ten times a second. Garbage is collected then, and at no other time."""
    loop, rounds = asyncio.get_running_loop(), count(1)
    timer: asyncio.Handle

    def tick(last_tick_ns: int) -> None:
        nonlocal timer
        now_ns = perf_counter_ns()
        if not gaps.has_room(now_ns, _NEEDS_NS) and now_ns - last_tick_ns < _DEFERRED_AT_MOST_NS:
            timer = loop.call_later(RETRY_S, tick, last_tick_ns)
            return
        chores(now_ns)
        number = next(rounds)
        gc.collect(2 if number % 100 == 0 else 1 if number % 10 == 0 else 0)
        timer = loop.call_later(_EVERY_S, tick, now_ns)

    timer = loop.call_soon(tick, perf_counter_ns())
    was_enabled = gc.isenabled()
    gc.disable()
    gc.freeze()  # So that no collection scans the trace.
    try:
        yield
    finally:
        timer.cancel()
        gc.unfreeze()
        if was_enabled:
            gc.enable()
