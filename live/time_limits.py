"""When a request has taken too long."""

from graphcore.units import s_to_ns
from live.options import LiveOptions
from live.stalls import StallWatch
from live.transport import Exchange


class TimeLimits:
    def __init__(self, options: LiveOptions, stalls: StallWatch) -> None:
        self._options, self._stalls = options, stalls
        self._silence_ns, self._total_ns = s_to_ns(options.stall_s), s_to_ns(options.timeout_s or 0)

    def exceeded(self, exchange: Exchange, now_ns: int) -> str | None:
        """The error for a request that has passed a limit by this time."""
        start_ns = exchange.record.start_perf_ns
        if start_ns is None:
            return None
        if self._has_waited(self._silence_ns, exchange.last_byte_ns, now_ns):
            return f"no byte for {self._options.stall_s:g} s (--stall-s)"
        if self._total_ns and self._has_waited(self._total_ns, start_ns, now_ns):
            return f"not over after {self._options.timeout_s} s (--timeout-s)"
        return None

    def _has_waited(self, limit_ns: int, since_ns: int, now_ns: int) -> bool:
        """The client's own stalls are not held against the server."""
        if now_ns - since_ns < limit_ns:
            return False
        self._stalls.look()
        return now_ns - since_ns - self._stalls.within_ns(since_ns, now_ns) >= limit_ns
