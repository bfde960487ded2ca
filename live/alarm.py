"""A wake-up that is precise to microseconds and never early."""

import asyncio
from collections.abc import Callable
from time import perf_counter_ns

from graphcore.units import NS_PER_S

NEVER_NS = 2**63
_POLL_WITHIN_NS = 1_200_000  # Loop timers are off by up to a millisecond either way.
_SLACK_ALLOWANCE = 0.99  # The kernel may stretch a sleep by a thousandth.


class Alarm:
    """Sleeps to just short of its time, then polls the loop, which goes on serving sockets."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self.at_ns = NEVER_NS
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.Handle | None = None

    def ring_by(self, at_ns: int) -> None:
        if at_ns < self.at_ns:
            self.cancel()
            self.at_ns = at_ns
            self._wait(at_ns - perf_counter_ns())

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self.at_ns, self._handle = NEVER_NS, None

    def _wait(self, left_ns: int) -> None:
        if left_ns > _POLL_WITHIN_NS:
            self._handle = self._loop.call_later((left_ns - _POLL_WITHIN_NS) * _SLACK_ALLOWANCE / NS_PER_S, self._look)
        else:
            self._handle = self._loop.call_soon(self._look)

    def _look(self) -> None:
        if (left_ns := self.at_ns - perf_counter_ns()) > 0:
            self._wait(left_ns)
        else:
            self.at_ns, self._handle = NEVER_NS, None
            self._ring()
