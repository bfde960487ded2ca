"""Drives the engine on the real clock.

The path from one request's EOF to the next one's start is: stamp, tell the engine, send when due.
All else (building bodies, digests, records, garbage) waits for a gap between deadlines.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import islice
from time import perf_counter_ns
from typing import Any

import attrs

from graphcore.admission import Admission, PlaySource
from graphcore.engine import Engine, Release
from graphcore.options import DURATION_REACHED, Ending
from graphcore.record import Record
from graphcore.units import s_to_ns
from live.address import PATHS
from live.alarm import NEVER_NS, Alarm
from live.bodies import BodyStore
from live.chores import Gaps, regular_chores
from live.frozen import FrozenReply
from live.job import Job, Recorder
from live.outbox import Outbox
from live.prefetch import Prefetcher
from live.requests import RequestMaker
from live.stalls import StallWatch
from live.time_limits import TimeLimits
from live.transport import Exchange, make_redactor, open_connections

_STARTS_PER_TURN = 4  # More would be stamped as sent while they still wait to be written.
_DEMAND_COUNTED_TO = 1024


class Driver:
    """Call `run` inside `prepared`, on one event loop."""

    def __init__(self, job: Job, recorder: Recorder, expected: Iterable[Admission], first_target: int = 0) -> None:
        live, graph = job.plan.options, job.load.graph
        self._size = len(graph.requests)
        half_budget_bytes = int(live.body_budget_mb * 2**20 / live.workers) // 2
        self._job, self._recorder = job, recorder
        self._maker = RequestMaker(job, half_budget_bytes, first_target)
        self._bodies = BodyStore(graph, self._maker.body_pieces, half_budget_bytes)
        self._redactor = make_redactor(live)
        self._urls = [{kind: target.address.at(path) for kind, path in PATHS.items()} for target in job.plan.targets]
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._start_due)
        self._gaps = Gaps(self._alarm)
        self._prefetcher = Prefetcher(graph, self._bodies, self._gaps, expected)
        self._stalls = StallWatch()
        self._limits = TimeLimits(live, self._stalls)
        self.outbox = Outbox(recorder, self._stalls)
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._exchanges: dict[int, Exchange] = {}  # By serial.

    @asynccontextmanager
    async def prepared(self, at_once: int) -> AsyncIterator[None]:
        """Has bodies and sockets ready for the plays that start first."""
        plan, counts = self._job.plan, Counter(map(self._maker.target_number, self._prefetcher.prepare(at_once)))
        async with AsyncExitStack() as stack:
            self._connections = [
                await stack.enter_async_context(open_connections(target.address, plan.options, target.sockets))
                for target in plan.targets
            ]
            await asyncio.gather(*(pool.open_ahead(counts[number]) for number, pool in enumerate(self._connections)))
            yield

    async def run(self, origin_ns: int, plays: PlaySource, *, until_told: bool = False) -> Ending:
        """Runs until the plays have drained or, with `until_told`, until `finish` or a cut-off."""
        load, duration_s = self._job.load, self._job.load.options.cut_off_s
        self._until_told, self._plays = until_told, plays
        self._cut_off_ns = NEVER_NS if duration_s is None else origin_ns + s_to_ns(duration_s)
        self._engine = Engine(
            load.graph, plays, self._take_record, load.options.on_error, self._stamp_progress, self._forget
        )
        self._loop.set_exception_handler(self._on_loop_error)
        for number, connections in enumerate(self._connections):
            connections.demand = partial(self._demand, number)
        self._stalls.start()
        with regular_chores(self._gaps, self._do_chores):
            self._start_due()
            try:
                await self._over
            finally:
                self._abandon_work()
        self.outbox.flush()
        return attrs.evolve(self._engine.ending(), client_stall_ns=self._stalls.total_ns)

    def admit(self, admissions: Sequence[Admission]) -> None:
        if not self._over.done():
            self._engine.admit(admissions)
            self._start_due()

    def cut_off(self, reason: str, *, planned: bool = False) -> None:
        if not self._over.done():
            self._engine.cut_off(perf_counter_ns(), reason, planned=planned)
            self.finish()

    def finish(self) -> None:
        if not self._over.done():
            self._abandon_work()
            self._over.set_result(None)

    def _start_due(self) -> None:
        engine, now_ns = self._engine, perf_counter_ns()
        if now_ns >= self._cut_off_ns and (engine.unclosed_plays or self._until_told):
            self.cut_off(DURATION_REACHED, planned=True)
            return
        for _ in range(_STARTS_PER_TURN):
            if (release := engine.take(now_ns)) is None:
                break
            exchange = Exchange(release.record, self._maker.reply_reader(release.request))
            serial = release.copy * self._size + release.index
            exchange.task = self._loop.create_task(self._send(serial, release, exchange))
            self._exchanges[serial] = exchange
            self._gaps.last_start_ns = now_ns
        if engine.unclosed_plays or (self._until_told and not engine.ending().cut_off):
            self._alarm.ring_by(min(engine.next_due_ns() or NEVER_NS, self._cut_off_ns))
        else:
            self.finish()

    async def _send(self, serial: int, release: Release, exchange: Exchange) -> None:
        request = release.request
        try:
            body, self.outbox.digests[serial] = self._bodies.take(serial)
            number = self._maker.target_number(serial)
            url = self._urls[number][request.frozen.endpoint if request.frozen else self._job.plan.options.endpoint]
            headers = self._maker.headers(release)
            if self._engine.may_send(request.id):
                release.record.replica = number
                self._loop.call_soon(self._tell_dispatch, serial, release)
                await exchange.send(self._connections[number], url, body, headers, self._redactor)
                self._tell_end(serial, release, exchange)
            else:
                del self._exchanges[serial]
            self._start_due()
        except Exception as error:
            self._fail(error)

    def _tell_dispatch(self, serial: int, release: Release) -> None:
        record = release.record
        if serial in self._exchanges and record.start_perf_ns is not None:
            self._engine.dispatched(record.request_id, record.start_perf_ns)
            self._alarm.ring_by(self._engine.next_due_ns() or NEVER_NS)
            self._prefetcher.after_dispatch(release, self._engine, len(self._exchanges))

    def _tell_end(self, serial: int, release: Release, exchange: Exchange) -> None:
        request, record, live = release.request, release.record, self._job.plan.options
        # It may have passed its time limit since the last round of chores.
        if live.timeout_s and (error := self._limits.exceeded(exchange, exchange.last_byte_ns)):
            record.status, record.error = "timeout", error
        if record.status == "ok":
            record.length_mismatch = self._maker.lengths_differ(request, record)
            if request.frozen:
                model = live.served_name(request.model) or request.model
                self.outbox.replies.append(FrozenReply(release.index, model, exchange.reply.output()))
        del self._exchanges[serial]
        self._engine.ended(record, perf_counter_ns())

    def _take_record(self, serial: int, record: Record) -> None:
        if record.status != "ok":
            self._bodies.forget(serial)
        self.outbox.add(serial, record)

    def _forget(self, copy: int) -> None:
        self._bodies.gone.forget(copy)
        self._maker.forget(copy)

    def _stamp_progress(self) -> None:
        self._stalls.stop()  # Writing out what a cut-off leaves is slow, but nothing is being timed by then.
        for exchange in self._exchanges.values():
            if exchange.record.start_perf_ns:
                exchange.copy_progress()

    def _demand(self, target_number: int, until_ns: int) -> int:
        due = islice(self._engine.due_by(until_ns), _DEMAND_COUNTED_TO)
        return sum(self._maker.target_number(serial) == target_number for serial in due)

    def _do_chores(self, now_ns: int) -> None:
        for serial, exchange in list(self._exchanges.items()):
            if not self._over.done() and (error := self._limits.exceeded(exchange, now_ns)):
                self._time_out(serial, exchange, error, now_ns)
        self.outbox.flush()
        self._recorder.stands_at(len(self._exchanges), self._plays.window)
        if reason := self._recorder.stop_reason():
            self.cut_off(reason)

    def _time_out(self, serial: int, exchange: Exchange, error: str, now_ns: int) -> None:
        record = exchange.record
        record.status, record.error, record.end_perf_ns = "timeout", error, now_ns
        exchange.task.cancel()
        exchange.copy_progress()
        del self._exchanges[serial]
        self._engine.ended(record, now_ns)
        self._start_due()

    def _abandon_work(self) -> None:
        self._alarm.cancel()
        self._prefetcher.stop()
        for exchange in self._exchanges.values():
            exchange.task.cancel()
        self._exchanges.clear()

    def _fail(self, error: BaseException) -> None:
        if not self._over.done():
            self._abandon_work()
            self._over.set_exception(error)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error in one of our callbacks would otherwise only be logged, and the run would hang."""
        if "handle" in context and "exception" in context:
            self._fail(context["exception"])
        elif not self._over.done():
            loop.default_exception_handler(context)
