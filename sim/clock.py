"""SimPy's clock on integer nanoseconds, with an explicit order for things at one instant.

Work is scheduled as plain callbacks: SimPy runs those ten times faster than processes.
"""

from collections.abc import Callable
from typing import Any

import simpy

MAX_REPLICAS = 10_000
"""In a pool, of which there can be two."""

# The phases of an instant. A replica adds its number to the two that it uses.
STEP_END = 0
NOTICE = STEP_END + 2 * MAX_REPLICAS
CUT_OFF = NOTICE + 1
DISPATCH = CUT_OFF + 1
STEP_START = DISPATCH + 1
SAMPLE = STEP_START + 2 * MAX_REPLICAS


class _Call(simpy.Event):
    """An event that has already succeeded, so it only has to be scheduled. Like Timeout, it skips Event.__init__."""

    __slots__ = ("callbacks",)
    _ok = True
    __init__ = object.__init__


class Clock(simpy.Environment):
    _now: int

    @property
    def now_ns(self) -> int:
        return self._now

    def call_at(self, at_ns: int, phase: int, action: Callable[[Any], None], argument: object = None) -> simpy.Event:
        """Without an `argument`, the action gets the event."""
        call: simpy.Event = _Call()
        call.callbacks = [action if argument is None else lambda _: action(argument)]
        self.schedule(call, phase, at_ns - self._now)  # type: ignore[arg-type]
        return call


def cancel(call: simpy.Event) -> None:
    call.callbacks = []
