"""A live run across worker processes. This process keeps the play queue and the records."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic, perf_counter_ns

from graphcore.admission import Admission, Drained, PlayQueue
from graphcore.engine import unsent_records
from graphcore.errors import RunError
from graphcore.options import CutOff, Ending
from graphcore.record import Record, Status
from live.frozen import FrozenReply
from live.job import Job, Recorder
from live.messages import Ready, Results, Share, Start, Stop, receive, send
from live.single import choose_origin, opening_by_deadline
from live.stalls import StallWatch

_POLL_S = 0.1
_OUR_HOME = str(Path(__file__).parent.parent)  # First on a worker's path, so that a user's live.py does not hide us.
# A worker reports ten times a second, so one that is silent this long has hung.
_LEAST_PATIENCE_S, _MOST_PATIENCE_S, _PATIENCE_AFTER_STOP_S = 10, 60, 1.5


class _Worker:
    def __init__(self, number: int, inbox: "SimpleQueue[tuple[_Worker, object]]") -> None:
        self.number = number
        self.plays: dict[int, Admission] = {}
        """Those admitted to it that still lack a record."""
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "live.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for this process to act on, so that the folder is completed.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [_OUR_HOME, *sys.path]))},
        )
        self._heard_s = monotonic()
        self._orders: SimpleQueue[object] = SimpleQueue()
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()
        threading.Thread(target=self._speak, daemon=True).start()

    def tell(self, order: object) -> None:
        self._orders.put(order)
        if isinstance(order, Start | Stop):
            self.restart_patience()

    def restart_patience(self) -> None:
        self._heard_s = monotonic()

    def silent_s(self) -> float:
        return monotonic() - self._heard_s

    def kill(self) -> int:
        self._orders.put(None)
        self._process.kill()
        return self._process.wait()

    def _speak(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:  # If it has died, the listener will say so.
            for order in iter(self._orders.get, None):
                send(stream, order)

    def _listen(self, inbox: "SimpleQueue[tuple[_Worker, object]]") -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for message in receive(stream):
                self._heard_s = monotonic()
                inbox.put((self, message))
        inbox.put((self, None))


class _Pool:
    def __init__(self, job: Job, recorder: Recorder) -> None:
        graph = job.graph
        self._job, self._recorder = job, recorder
        self._inbox: SimpleQueue[tuple[_Worker, object]] = SimpleQueue()
        self._recorded = bytearray(len(graph.requests))
        self._unrecorded = [len(play.requests) for play in graph.plays]
        self._play_numbers = {play.id: number for number, play in enumerate(graph.plays)}
        self._left = len(graph.requests)
        self._cancelled = False
        self._cut_off: CutOff | None = None
        self._rejected_notices = self._worker_stall_ns = 0
        self._retry_after_ns: dict[int, int] = {}  # By play, in case its worker dies before it says so.
        self.started: list[_Worker] = []
        self._active: list[_Worker] = []

    def start(self, begin: Callable[[int], None]) -> None:
        job = self._job
        opening = opening_by_deadline(PlayQueue(job.graph.plays, 0, job.options.lanes))
        count = min(job.plan.options.workers, len(opening))
        for number in range(count):
            self.started.append(worker := _Worker(number, self._inbox))
            share = opening[number::count]
            worker.tell(job)
            worker.tell(Share([a.play_number for a in share], sum(not a.due_ns for a in share)))
        ready = 0
        while ready < count and not self._recorder.stop_reason():
            with suppress(Empty):
                worker, message = self._inbox.get(timeout=_POLL_S)
                if not isinstance(message, Ready):
                    raise RunError(f"Worker {worker.number} died as it started (exit code {worker.kill()}).")
                ready += 1
        begin(origin_ns := choose_origin(2 * len(opening) + 2000))
        if reason := self._recorder.stop_reason():
            self._cut_off = CutOff(reason, origin_ns)
            return
        self._active = list(self.started)
        self._queue = PlayQueue(job.graph.plays, origin_ns, job.options.lanes)
        opening = opening_by_deadline(self._queue)
        for worker in self._active:
            worker.tell(Start(origin_ns, share := opening[worker.number :: count]))
            worker.plays = {admission.play_number: admission for admission in share}

    def run(self) -> Ending:
        stopped = False
        patience_s = max(_LEAST_PATIENCE_S, min(_MOST_PATIENCE_S, self._job.plan.options.stall_s))
        (stalls := StallWatch()).start()
        while self._active:
            with suppress(Empty):
                self._hear(*self._inbox.get(timeout=_POLL_S))
            if stalls.look():  # It was this process that fell silent.
                for worker in self._active:
                    worker.restart_patience()
            if self._left and (reason := self._recorder.stop_reason()):
                self._cut_off = self._cut_off or CutOff(reason, perf_counter_ns())
            if not stopped and (self._cut_off or not self._left):
                stopped, patience_s = True, _PATIENCE_AFTER_STOP_S
                for worker in self._active:
                    worker.tell(Stop(self._cut_off.reason if self._cut_off else None))
            for worker in self._active:
                if worker.silent_s() > patience_s and self._inbox.empty():
                    worker.kill()
        if self._left:
            self._cut_off = self._cut_off or CutOff("every worker died", perf_counter_ns())
            waiting = [number for number, unrecorded in enumerate(self._unrecorded) if unrecorded]
            self._store(self._missing_records(waiting, "cancelled", self._cut_off.reason), [])
        return Ending(self._cut_off, self._rejected_notices, max(stalls.total_ns, self._worker_stall_ns))

    def _hear(self, worker: _Worker, message: object) -> None:
        match message:
            case Results(records, replies, drained):
                if drained:
                    self._refill(worker, drained)
                for number in self._store(records, replies):
                    del worker.plays[number]
            case Ending(cut_off, rejected_notices, client_stall_ns):
                self._worker_stall_ns = max(self._worker_stall_ns, client_stall_ns)
                self._active.remove(worker)
                self._rejected_notices += rejected_notices
                # The clock may run out on a worker with nothing to do, which cuts nothing off.
                if self._left or self._cancelled or (cut_off and not cut_off.planned):
                    self._cut_off = self._cut_off or cut_off
            case None if worker in self._active:
                self._active.remove(worker)
                self._fail_plays(worker)

    def _refill(self, worker: _Worker, drained: Drained) -> None:
        if not self._cut_off and (admission := self._queue.refill(drained)):
            worker.plays[admission.play_number] = admission
            worker.tell(admission)

    def _fail_plays(self, dead: _Worker) -> None:
        """Nobody knows which of its requests were sent, so each that lacks a record is an error."""
        now_ns = perf_counter_ns()
        reason = f"worker {dead.number} died (exit code {dead.kill()}); whether this request was sent is unknown"
        if self._job.options.on_error == "abort" and dead.plays:
            self._cut_off = self._cut_off or CutOff(f"worker {dead.number} died", now_ns)
        for number, admission in dead.plays.items():
            lost = self._missing_records([number], "error", reason)
            for _, record in lost:
                record.lane, record.end_perf_ns = admission.lane, now_ns
            self._store(lost, [])
            if self._active:
                heir = min(self._active, key=lambda worker: len(worker.plays))
                retry_after_ns = self._retry_after_ns.get(number)
                self._refill(heir, Drained(admission.lane, now_ns, lost[0][1].request_id, retry_after_ns))

    def _missing_records(self, plays: Iterable[int], status: Status, reason: str) -> list[tuple[int, Record]]:
        blank = (pair for number in plays for pair in unsent_records(self._job.graph, number, status, reason))
        return [(index, record) for index, record in blank if not self._recorded[index]]

    def _store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> list[int]:
        """Returns the plays that now have all of their records."""
        self._recorder.store(records, replies)
        self._left -= len(records)
        whole = []
        for index, record in records:
            self._recorded[index] = True
            self._cancelled = self._cancelled or record.status == "cancelled"
            self._unrecorded[number := self._play_numbers[record.play_id]] -= 1
            if record.retry_after_ns is not None:
                self._retry_after_ns[number] = max(record.retry_after_ns, self._retry_after_ns.get(number, 0))
            if not self._unrecorded[number]:
                whole.append(number)
        return whole


def run_on_workers(job: Job, recorder: Recorder, begin: Callable[[int], None]) -> Ending:
    pool = _Pool(job, recorder)
    try:
        pool.start(begin)
        return pool.run()
    finally:
        for worker in pool.started:
            worker.kill()
