"""The part of a steady run that is measured."""

from msgspec import Struct

from graphcore.record import Phase, Record

NEVER_NS = 2**62
WINDOW_MEASURED, GRACE_PASSED = "all that started in the window has ended", "the grace after the window has passed"


class Window(Struct, frozen=True, gc=False):
    """Until the cache is primed, nobody knows when it will be."""

    start_ns: int = NEVER_NS
    end_ns: int = NEVER_NS
    give_up_ns: int = NEVER_NS
    awaits_plays: bool = False
    """Whether the load stays on for the plays that started in it, and not only for the requests."""

    def phase_at(self, at_ns: int) -> Phase:
        return "warmup" if at_ns < self.start_ns else "measured" if at_ns < self.end_ns else "drain"

    def phase_of(self, record: Record, given_up_ns: int) -> Phase:
        """A request belongs to the moment of its dispatch. One that was never sent belongs to that of its failure."""
        if record.start_perf_ns is None and record.status == "cancelled":
            return "drain"
        return self.phase_at(record.start_perf_ns or record.end_perf_ns or given_up_ns)
