"""One replica on the clock. It skips ahead, so its cost follows events and not steps.

While the batch stays the same, step times form an arithmetic series. So the scheduler plans one step,
says how often that could repeat, and the replica sets one timer for the whole *stretch*. The blocks of
the later steps are taken only when someone looks (`catch_up`). An arrival cuts the stretch short.

A step is planned when the one before it ends or, with async scheduling, when that one starts:

    steps   |--- 1 ---|--- 2 ---|--- 3 ---|
    plain   plan 1    plan 2    plan 3
    async   plan 1, 2 plan 3    plan 4
"""

from collections.abc import Callable, Iterator
from heapq import heappop, heappush

from simpy import Event

from graphcore.units import NS_PER_MS
from sim.batching.costs import FS_PER_NS, StepCosts, Work, steps_within
from sim.batching.request import ServedRequest
from sim.batching.scheduler import Scheduler
from sim.clock import STEP_END, STEP_START, Clock, cancel
from sim.config import Pool

StretchLog = Callable[[int, int, int, int, Work], None]
"""Takes a replica's number, a stretch's start and end in nanoseconds, its steps, and the work of the first."""
OnLeaving = Callable[[int, ServedRequest, int], None]
"""Takes a replica's number, a request that has left it, and the time."""


class Replica:
    def __init__(
        self,
        number: int,
        first_number: int,
        config: Pool,
        clock: Clock,
        scheduler: Scheduler,
        costs: StepCosts,
        on_finish: OnLeaving,
        prefilling: dict["Replica", None],
        log: StretchLog | None = None,
    ) -> None:
        self.number, self.scheduler, self.cache = number, scheduler, scheduler.cache
        self.overall_number = first_number + number
        """Among the replicas of all pools."""
        self._clock, self._costs, self._on_finish, self._log = clock, costs, on_finish, log
        self._prefilling = prefilling  # The cluster's replicas whose caches grow between events.
        self._lead_steps = int(config.async_scheduling)
        self._frontend_ns = config.frontend_ms * NS_PER_MS
        self._frontend_token_ns = config.frontend_token_ms * NS_PER_MS
        self._arriving: list[tuple[int, int, ServedRequest]] = []  # In the front end, by when they leave it.
        self._arrivals = 0
        self._aborted: dict[ServedRequest, OnLeaving] = {}
        # The stretch under way, if `_steps` is not 0. `_planned` of its steps have taken their blocks.
        self._start_fs = self._first_fs = self._growth_fs = self._end_fs = 0
        self._steps = self._planned = self._planned_at_ns = 0
        self._timer: Event | None = None
        self._timer_ns = 0

    @property
    def waiting(self) -> int:
        """The requests that it has and is not running."""
        return len(self.scheduler.waiting) + len(self.scheduler.restoring) + len(self._arriving)

    def in_front_end(self, now_ns: int) -> int:
        """Those of `waiting` that have yet to reach the queue, and that a real server's gauge would not count."""
        return sum(ready_ns > now_ns for ready_ns, _, _ in self._arriving)

    def submit(self, request: ServedRequest, now_ns: int) -> None:
        waiting = self.scheduler.waiting
        may_be_next = not waiting or self.scheduler.is_ranked
        delay_ns = self._frontend_ns + self._frontend_token_ns * request.prompt_length
        ready_ns = now_ns + round(delay_ns) if delay_ns else now_ns
        request.queued_at_ns = ready_ns
        if ready_ns > now_ns or self._arriving:
            self._arrivals += 1
            heappush(self._arriving, (ready_ns, self._arrivals, request))
        else:
            waiting.append(request)
        if may_be_next:
            self._plan_by(ready_ns)

    def abort(self, request: ServedRequest, now_ns: int, on_dropped: OnLeaving) -> None:
        """Drops a request when the next step is planned, unless it has ended by then."""
        self._aborted[request] = on_dropped
        if self._steps:
            self._cut_stretch(now_ns)
        else:
            self._plan_by(now_ns)

    def release_at(self, at_ns: int, request: ServedRequest) -> None:
        """For a request that has ended here and kept its blocks."""
        self._clock.call_at(at_ns, STEP_END + self.overall_number, self._release, request)

    def catch_up(self, now_ns: int) -> None:
        """Takes the blocks of every step that was planned before now."""
        if self._planned < self._steps:
            steps = min(self._steps, self._planned_before(now_ns))
            if steps > self._planned:
                self.scheduler.repeat(steps - self._planned)
                self._planned = steps

    def unfinished(self) -> Iterator[ServedRequest]:
        scheduler = self.scheduler
        yield from (*scheduler.decoders.in_admission_order(), *scheduler.emitting, *scheduler.finishing)
        yield from (*scheduler.waiting, *filter(None, [scheduler.partial]))
        yield from (request for _, request in scheduler.restoring)
        yield from (request for _, _, request in self._arriving)

    def progress(self, request: ServedRequest, now_ns: int) -> tuple[int, int]:
        """How many tokens an unfinished request has emitted, and when the last of them came."""
        scheduler, decoders = self.scheduler, self.scheduler.decoders
        length, emitted_ns = request.length, request.emitted_ns
        ran = scheduler.decoders_run and self._steps
        done = min(self._steps, self._done_by(now_ns)) if ran else 0
        behind = done - self._planned if ran else 0
        if request.decode_offset is not None:
            length = request.decode_offset + decoders.position + 1 + decoders.tokens_in(behind)
            emitted_ns = -(-self._end_of_fs(done) // FS_PER_NS) if done else max(emitted_ns, scheduler.decoded_ns)
        if emitted_ns > now_ns:  # The scheduler is a step ahead, and that step is still running.
            has_decoded = length > request.joined_length
            length -= decoders.tokens_in(behind) - decoders.tokens_in(behind - 1) if has_decoded else 1
            emitted_ns = self._planned_at_ns
        return min(length, request.final_length) - request.prompt_length, emitted_ns

    def _end_of_fs(self, steps: int) -> int:
        return self._start_fs + steps * self._first_fs + self._growth_fs * (steps * (steps - 1) // 2)

    def _done_by(self, at_ns: int) -> int:
        span_fs = at_ns * FS_PER_NS - self._start_fs
        return steps_within(self._first_fs, self._growth_fs, span_fs) if span_fs > 0 and self._first_fs else 0

    def _planned_before(self, at_ns: int) -> int:
        span_fs = (at_ns - 1) * FS_PER_NS - self._start_fs
        if span_fs < 0 or not self._first_fs:
            return 1
        return 1 + self._lead_steps + steps_within(self._first_fs, self._growth_fs, span_fs)

    def _plan_by(self, at_ns: int) -> None:
        """Makes sure that the first step to be planned at or after this time is planned afresh."""
        if not self._steps:
            at_ns = max(at_ns, -(-self._end_fs // FS_PER_NS))
            if self._timer is None or at_ns < self._timer_ns:
                self._set_timer(at_ns, STEP_START, self._wake)
        elif not self.scheduler.chunk_tokens:  # Otherwise the budget is spent, and no plan could differ.
            self._cut_stretch(at_ns)

    def _cut_stretch(self, at_ns: int) -> None:
        if at_ns < self._timer_ns and self._planned < self._steps:
            steps = self._planned_before(at_ns)
            if steps < self._steps:
                self._set_stretch(steps if steps > self._planned else self._planned)

    def _set_timer(self, at_ns: int, phase: int, action: Callable[[object], None]) -> None:
        if self._timer:
            cancel(self._timer)
        self._timer_ns, self._timer = at_ns, self._clock.call_at(at_ns, phase + self.overall_number, action)

    def _set_stretch(self, steps: int) -> None:
        self._steps, self._end_fs = steps, self._end_of_fs(steps)
        if self._lead_steps:
            last_step_fs = self._first_fs + self._growth_fs * (steps - 1)
            self._set_timer(-((last_step_fs - self._end_fs) // FS_PER_NS), STEP_START, self._plan_ahead)
        else:
            self._set_timer(-(-self._end_fs // FS_PER_NS), STEP_END, self._end_stretch)

    def _wake(self, _: object) -> None:
        self._end_fs = self._timer_ns * FS_PER_NS
        self._plan(None)

    def _plan(self, _: object) -> None:
        scheduler, arriving, now_ns = self.scheduler, self._arriving, self._timer_ns
        self._timer = None
        while arriving and arriving[0][0] <= now_ns:
            scheduler.waiting.append(heappop(arriving)[2])
        if self._aborted:
            self._drop_aborted(now_ns)
        work = scheduler.plan(now_ns)
        next_ns = arriving[0][0] if arriving and (not scheduler.waiting or scheduler.is_ranked) else None
        if scheduler.restoring and (next_ns is None or scheduler.restoring[0][0] < next_ns):
            next_ns = scheduler.restoring[0][0]
        self._planned_at_ns = now_ns
        if not work.tokens:
            if scheduler.preempted:
                next_ns = now_ns
            if next_ns is not None:
                self._plan_by(max(now_ns, next_ns))
            return
        self._planned, self._start_fs = 1, self._end_fs
        self._first_fs, self._growth_fs, steps = self._costs.piece(work, 1 + scheduler.repeats())
        if scheduler.chunk_tokens:
            self._prefilling[self] = None
        elif next_ns is not None and steps > 1:
            steps = min(steps, self._planned_before(next_ns))
        self._set_stretch(steps)

    def _drop_aborted(self, now_ns: int) -> None:
        aborted, self._aborted = self._aborted, {}
        # One that is still in the front end leaves by way of the queue.
        self.scheduler.waiting.extend(request for _, _, request in self._arriving if request in aborted)
        self._arriving[:] = sorted(entry for entry in self._arriving if entry[2] not in aborted)
        for request, on_dropped in aborted.items():
            if self.scheduler.drop(request, now_ns):
                on_dropped(self.number, request, now_ns)

    def _release(self, request: ServedRequest) -> None:
        now_ns = self._clock.now_ns
        self.catch_up(now_ns)
        self.scheduler.release(request)
        if self.scheduler.waiting:
            self._plan_by(now_ns)

    def _close_stretch(self) -> int:
        """Returns the time at which it ends."""
        scheduler, end_ns = self.scheduler, -(-self._end_fs // FS_PER_NS)
        if self._planned < self._steps:
            scheduler.repeat(self._steps - self._planned)
        if scheduler.chunk_tokens:
            del self._prefilling[self]
        if self._log:
            self._log(self.number, self._start_fs // FS_PER_NS, end_ns, self._steps, scheduler.work)
        self._steps = self._planned = 0
        scheduler.emit(end_ns)
        return end_ns

    def _end_stretch(self, _: object) -> None:
        scheduler, now_ns = self.scheduler, self._close_stretch()
        self._timer = None
        if scheduler.finishing:
            self._finish(now_ns)
        has_work = scheduler.decoders.count or scheduler.partial or scheduler.waiting or scheduler.restoring
        if not (has_work or (self._arriving and self._arriving[0][0] < now_ns)):
            if self._arriving:
                self._plan_by(self._arriving[0][0])
        elif self._clock.peek() > now_ns:  # Nothing else happens at this instant, so spare an event.
            self._plan(None)
        else:
            self._set_timer(now_ns, STEP_START, self._plan)

    def _plan_ahead(self, _: object) -> None:
        """The stretch's last step has just started."""
        end_ns = self._close_stretch()
        if self.scheduler.finishing:
            self._clock.call_at(end_ns, STEP_END + self.overall_number, self._finish_ahead)
        self._plan(None)

    def _finish_ahead(self, _: object) -> None:
        now_ns = self._clock.now_ns
        self._finish(now_ns)
        if self.scheduler.waiting:
            self._plan_by(now_ns)

    def _finish(self, now_ns: int) -> None:
        scheduler = self.scheduler
        finished, scheduler.finishing = scheduler.finishing, []
        for request in finished:
            self._on_finish(self.number, request, now_ns)
