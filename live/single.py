"""A live run in this process."""

from collections.abc import Callable
from time import perf_counter_ns

from graphcore.admission import Admission, PlayQueue
from graphcore.options import Ending
from live.driver import Driver
from live.job import Job, Recorder
from live.runtime import run_loop

_SET_UP_NS = 10_000_000
_SET_UP_PER_PLAY_NS = 5_000


def choose_origin(opening_plays: int) -> int:
    """Far enough ahead that setting up makes nothing late."""
    return perf_counter_ns() + _SET_UP_NS + _SET_UP_PER_PLAY_NS * opening_plays


def opening_by_deadline(queue: PlayQueue) -> list[Admission]:
    return sorted(queue.opening(), key=lambda admission: admission.due_ns)


def run_here(job: Job, recorder: Recorder, begin: Callable[[int], None]) -> Ending:
    plays, lanes = job.graph.plays, job.options.lanes
    opening = opening_by_deadline(PlayQueue(plays, 0, lanes))
    in_order = [*(admission.play_number for admission in opening), *range(len(opening), len(plays))]

    async def main() -> Ending:
        driver = Driver(job, recorder, in_order)
        async with driver.prepared(sum(not admission.due_ns for admission in opening)):
            begin(origin_ns := choose_origin(len(opening)))
            return await driver.run(origin_ns, PlayQueue(plays, origin_ns, lanes))

    return run_loop(main())
