"""Notices when this process was not running. What it stamps after such a pause is late by up to the pause."""

from time import perf_counter_ns

from graphcore.units import NS_PER_MS

_STALL_FROM_NS = 400 * NS_PER_MS


class StallWatch:
    """Between `start` and `stop`, call `look` at least every 200 ms."""

    def __init__(self) -> None:
        self.total_ns = 0
        self._stalls_ns: list[tuple[int, int]] = []
        self._looked_ns: int | None = None

    def start(self) -> None:
        self._looked_ns = perf_counter_ns()

    def stop(self) -> None:
        self.look()
        self._looked_ns = None

    def look(self) -> bool:
        """Whether a stall has just ended."""
        if self._looked_ns is None:
            return False
        before_ns, self._looked_ns = self._looked_ns, perf_counter_ns()
        if self._looked_ns - before_ns < _STALL_FROM_NS:
            return False
        self._stalls_ns.append((before_ns, self._looked_ns))
        self.total_ns += self._looked_ns - before_ns
        return True

    def within_ns(self, start_ns: int, end_ns: int) -> int:
        """How much of a request's time the process was stalled for."""
        stalled_ns = 0
        for began_ns, ended_ns in reversed(self._stalls_ns):
            if ended_ns <= start_ns:
                break
            stalled_ns += max(0, min(end_ns, ended_ns) - max(start_ns, began_ns))
        return stalled_ns if stalled_ns >= _STALL_FROM_NS // 2 else 0  # Less is only the time since the last look.
