"""SimPy's clock on integer nanoseconds, with an explicit order for things at one instant.

Work is scheduled as plain callbacks: SimPy runs those ten times faster than processes.
"""

from collections.abc import Callable
from typing import Any

import simpy
from simpy.events import EventPriority

MAX_REPLICAS = 10_000

# The phases of an instant. A replica adds its number to the two that it uses.
STEP_END = 0
NOTICE = STEP_END + MAX_REPLICAS
CUT_OFF = NOTICE + 1
DISPATCH = CUT_OFF + 1
STEP_START = DISPATCH + 1
SAMPLE = STEP_START + MAX_REPLICAS


class _Call(simpy.Event):
    _ok = True

    def __init__(self, action: Callable[[Any], None], argument: object) -> None:
        self.callbacks = _RUN_CALL
        self.action = action
        self.argument = argument


def _run_call(call: Any) -> None:
    call.action(call.argument)


_RUN_CALL: list[Callable[[Any], None]] = [_run_call]


class Clock(simpy.Environment):
    _now: int

    @property
    def now_ns(self) -> int:
        return self._now

    def call_at(self, at_ns: int, phase: int, action: Callable[[Any], None], argument: object = None) -> None:
        priority: EventPriority = phase  # type: ignore[assignment]
        self.schedule(_Call(action, argument), priority, at_ns - self._now)
