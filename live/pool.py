"""A live run across worker processes. This process keeps the source of plays and the records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import perf_counter_ns

from msgspec import Struct

from graphcore.admission import Admission, Drained, PlaySource
from graphcore.engine import blank_records, cancelled_records
from graphcore.errors import RunError
from graphcore.options import CutOff, Ending
from graphcore.record import Record
from graphcore.units import NS_PER_S
from graphcore.window import WINDOW_MEASURED
from live.frozen import FrozenReply
from live.job import Job, Recorder
from live.messages import Admit, Measured, Ready, Results, Share, Start, Stop
from live.single import choose_origin
from live.stalls import StallWatch
from live.worker_process import WorkerProcess

_POLL_S = 0.1
_ARRIVALS_AHEAD_NS = NS_PER_S
# A worker reports ten times a second, so one that is silent this long has hung.
_LEAST_PATIENCE_S, _MOST_PATIENCE_S, _PATIENCE_AFTER_STOP_S = 10, 60, 1.5

_Key = tuple[int, int, bool]
"""An admission's copy, its play's number, and whether it primes."""


def _key_of(admission: Admission) -> _Key:
    return admission.copy, admission.play_number, admission.primes


def _by_deadline(source: PlaySource) -> list[Admission]:
    return sorted(source.opening, key=lambda admission: admission.due_ns)


class _Assignment(Struct, gc=False):
    """An admission that still lacks a record."""

    admission: Admission
    worker: WorkerProcess
    unrecorded: set[int] | None = None  # From its first record on.
    retry_after_ns: int | None = None  # In case its worker dies before it says so.


class _Pool:
    def __init__(self, job: Job, recorder: Recorder) -> None:
        self._job, self._graph, self._recorder = job, job.load.graph, recorder
        self._steady = job.load.options.steady
        self._inbox: SimpleQueue[tuple[WorkerProcess, object]] = SimpleQueue()
        self._assigned: dict[_Key, _Assignment] = {}
        self._assigned_to: defaultdict[WorkerProcess, int] = defaultdict(int)
        self._primed_by: dict[tuple[int, int], WorkerProcess] = {}
        self._records = self._last_arrival_ns = 0
        self._cancelled = False
        self._cut_off: CutOff | None = None
        self._rejected_notices = self._worker_stall_ns = 0
        self.started: list[WorkerProcess] = []
        self._active: list[WorkerProcess] = []
        self._measured: set[WorkerProcess] = set()

    @property
    def _has_work(self) -> bool:
        return self._steady or self._records < len(self._graph.requests)

    def start(self, begin: Callable[[int], None]) -> None:
        job, load = self._job, self._job.load
        opening = _by_deadline(load.source(0))
        workers = job.plan.options.workers
        count = min(workers, (load.options.lanes or workers) if self._steady else len(opening))
        for number in range(count):
            self.started.append(worker := WorkerProcess(number, self._inbox))
            worker.tell(job)
            worker.tell(Share(number, opening[number::count]))
        ready = 0
        while ready < count and not self._recorder.stop_reason():
            with suppress(Empty):
                worker, message = self._inbox.get(timeout=_POLL_S)
                if not isinstance(message, Ready):
                    raise RunError(f"Worker {worker.number} died as it started (exit code {worker.kill()}).")
                ready += 1
        begin(origin_ns := choose_origin(2 * len(opening) + 2000))
        self._source = load.source(origin_ns, self._recorder.admitted)
        opening = _by_deadline(self._source)
        if reason := self._recorder.stop_reason():
            self._cut_off = CutOff(reason, origin_ns)
        else:
            self._active = list(self.started)
        for worker in self.started:
            self._assign(worker, share := opening[worker.number :: count])
            if self._active:
                worker.tell(Start(origin_ns, share, self._source.window))

    def run(self) -> Ending:
        stopped = False
        patience_s = max(_LEAST_PATIENCE_S, min(_MOST_PATIENCE_S, self._job.plan.options.stall_s))
        (stalls := StallWatch()).start()
        while self._active:
            self._send_arrivals()
            with suppress(Empty):
                self._hear(*self._inbox.get(timeout=_POLL_S))
            self._recorder.stands_at(sum(worker.in_flight for worker in self._active), self._source.window)
            if stalls.look():  # It was this process that fell silent.
                for worker in self._active:
                    worker.restart_patience()
            if self._has_work and (reason := self._recorder.stop_reason()):
                self._cut_off = self._cut_off or CutOff(reason, perf_counter_ns())
            if self._active and self._measured.issuperset(self._active):
                self._cut_off = self._cut_off or CutOff(WINDOW_MEASURED, perf_counter_ns(), planned=True)
            if not stopped and (self._cut_off or not self._has_work):
                stopped, patience_s = True, _PATIENCE_AFTER_STOP_S
                for worker in self._active:
                    worker.tell(Stop(self._cut_off))
            for worker in self._active:
                if worker.silent_s() > patience_s and self._inbox.empty():
                    worker.kill()
        if self._has_work:
            self._cut_off = self._cut_off or CutOff("every worker died", perf_counter_ns())
            self._cancel_unopened(self._cut_off.reason)
        stall_ns = max(stalls.total_ns, self._worker_stall_ns)
        return Ending(self._cut_off, self._rejected_notices, stall_ns, self._source.window)

    def _hear(self, worker: WorkerProcess, message: object) -> None:
        match message:
            case Results(records, replies, drained, in_flight):
                worker.in_flight = in_flight
                if drained:
                    self._refill(worker, drained)
                self._store(records, replies)
            case Measured():
                self._measured.add(worker)
            case Ending(cut_off, rejected_notices, client_stall_ns):
                self._worker_stall_ns = max(self._worker_stall_ns, client_stall_ns)
                self._active.remove(worker)
                self._rejected_notices += rejected_notices
                # The clock may run out on a worker with nothing to do, which cuts nothing off.
                if self._has_work or self._cancelled or (cut_off and not cut_off.planned):
                    self._cut_off = self._cut_off or cut_off
            case None if worker in self._active:
                self._active.remove(worker)
                self._fail_plays(worker)

    def _refill(self, worker: WorkerProcess, drained: Drained) -> None:
        if self._cut_off:
            return
        window, admissions = self._source.window, self._source.refill(drained)
        if self._source.window == window:
            self._admit(worker, admissions)
            return
        # The load begins. A play resumes where it was primed, since each worker keeps its own sessions' URLs.
        shares: dict[WorkerProcess, list[Admission]] = {each: [] for each in self._active}
        unplaced = []
        for admission in admissions:
            if (primer := self._primed_by.get((admission.copy, admission.play_number))) in shares:
                shares[primer].append(admission)
            else:
                unplaced.append(admission)
        for admission in unplaced:
            min(shares.values(), key=len).append(admission)
        for each, share in shares.items():
            self._admit(each, share)

    def _send_arrivals(self) -> None:
        until_ns = perf_counter_ns() + _ARRIVALS_AHEAD_NS
        while not self._cut_off and self._last_arrival_ns < until_ns and (arrival := self._source.next_arrival()):
            self._last_arrival_ns = arrival[0].due_ns
            self._admit(self._least_busy(), arrival)

    def _least_busy(self) -> WorkerProcess:
        return min(self._active, key=self._assigned_to.__getitem__)

    def _admit(self, worker: WorkerProcess, admissions: Sequence[Admission]) -> None:
        if admissions or self._steady:  # A worker with no play must still learn of the window.
            self._assign(worker, admissions)
            worker.tell(Admit(list(admissions), self._source.window))

    def _assign(self, worker: WorkerProcess, admissions: Sequence[Admission]) -> None:
        self._assigned_to[worker] += len(admissions)
        for admission in admissions:
            self._assigned[_key_of(admission)] = _Assignment(admission, worker)
            if admission.primes:
                self._primed_by[admission.copy, admission.play_number] = worker

    def _fail_plays(self, dead: WorkerProcess) -> None:
        """Nobody knows which of its requests were sent, so each that lacks a record is an error."""
        now_ns = perf_counter_ns()
        reason = f"worker {dead.number} died (exit code {dead.kill()}); whether this request was sent is unknown"
        orphans = [assignment for assignment in self._assigned.values() if assignment.worker is dead]
        if self._job.load.options.on_error == "abort" and orphans:
            self._cut_off = self._cut_off or CutOff(f"worker {dead.number} died", now_ns)
        for orphan in orphans:
            admission, window = orphan.admission, self._source.window
            lost = _still_missing(orphan, ((s, record) for s, _, record in blank_records(self._graph, admission)))
            for _, record in lost:
                record.status, record.error, record.lane, record.end_perf_ns = "error", reason, admission.lane, now_ns
                record.phase = window.phase_at(now_ns) if window else None
            self._store(lost, [])
            if self._active:
                self._refill(
                    self._least_busy(), Drained(admission, now_ns, lost[0][1].request_id, orphan.retry_after_ns)
                )

    def _cancel_unopened(self, reason: str) -> None:
        """The plays that no worker took up before it ended."""
        waiting = [Admission(number, None, 0) for number in self._source.close()]
        self._assign(self.started[0], waiting)
        unopened = [each.admission for _, each in sorted(self._assigned.items()) if each.unrecorded is None]
        cancelled = (cancelled_records(self._graph, each, reason, steady=self._steady) for each in unopened)
        self._store([pair for pairs in cancelled for pair in pairs], [])

    def _store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        graph, primers = self._graph, self._job.load.primers
        self._recorder.store(records, replies)
        self._records += len(records)
        for serial, record in records:
            self._cancelled = self._cancelled or record.status == "cancelled"
            copy, index = divmod(serial, len(graph.requests))
            assignment = self._assigned[key := (copy, graph.play_number(index), serial in primers)]
            if assignment.unrecorded is None:
                assignment.unrecorded = set(assignment.admission.serials(graph))
            assignment.unrecorded.remove(serial)
            if record.retry_after_ns is not None:
                assignment.retry_after_ns = max(record.retry_after_ns, assignment.retry_after_ns or 0)
            if not assignment.unrecorded:
                self._assigned_to[self._assigned.pop(key).worker] -= 1


def _still_missing(assignment: _Assignment, blanks: Iterable[tuple[int, Record]]) -> list[tuple[int, Record]]:
    return [pair for pair in blanks if assignment.unrecorded is None or pair[0] in assignment.unrecorded]


def run_on_workers(job: Job, recorder: Recorder, begin: Callable[[int], None]) -> Ending:
    pool = _Pool(job, recorder)
    try:
        pool.start(begin)
        return pool.run()
    finally:
        for worker in pool.started:
            worker.kill()
