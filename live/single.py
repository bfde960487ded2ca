"""A live run in this process."""

from collections.abc import Callable
from time import perf_counter_ns

from graphcore.admission import PlaySource
from graphcore.options import Ending
from live.driver import Driver
from live.job import Job, Recorder
from live.runtime import run_loop

_SET_UP_NS = 10_000_000
_SET_UP_PER_PLAY_NS = 5_000


def choose_origin(opening_plays: int) -> int:
    """Far enough ahead that setting up makes nothing late."""
    return perf_counter_ns() + _SET_UP_NS + _SET_UP_PER_PLAY_NS * opening_plays


def due_at_origin(preview: PlaySource) -> int:
    """Of a source whose origin is 0."""
    return sum(not admission.due_ns for admission in preview.opening)


def run_here(job: Job, recorder: Recorder, begin: Callable[[int], None]) -> Ending:
    preview = job.load.source(0)

    async def main() -> Ending:
        driver = Driver(job, recorder, job.load.likely_order())
        async with driver.prepared(due_at_origin(preview)):
            begin(origin_ns := choose_origin(len(preview.opening)))
            return await driver.run(origin_ns, job.load.source(origin_ns, recorder.admitted))

    return run_loop(main())
