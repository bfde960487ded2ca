"""Drives the engine on the real clock.

The path from one request's EOF to the next one's start is: stamp, tell the engine, send when due.
All else (building bodies, digests, records, garbage) waits for a gap between deadlines.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from itertools import islice
from time import perf_counter_ns
from typing import Any, Protocol

import attrs

from graphcore.admission import Admission, PlaySource
from graphcore.engine import Engine, Release
from graphcore.graph import Graph
from graphcore.options import DURATION_REACHED, Ending, ReplayOptions
from graphcore.record import Record
from graphcore.units import NS_PER_MS, s_to_ns
from live.address import PATHS
from live.alarm import NEVER, Alarm
from live.bodies import BodyStore, Digest
from live.frozen import FrozenReply
from live.plan import Plan
from live.requests import RequestMaker
from live.runtime import manual_collection
from live.stalls import StallWatch
from live.transport import Exchange, make_redactor, open_connections
from live.words import TOKEN_BYTES

_STARTS_PER_TURN = 4  # More would be stamped as sent while they still wait to be written.
_TICK_S = 0.1
_TICK_NEEDS_NS = 2 * NS_PER_MS
_TICK_DEFERRED_AT_MOST_NS = 200 * NS_PER_MS
_SLICE_NEEDS_NS = 500_000
_RETRY_S = 0.001
_LEADS_AHEAD = 16
_LIGHT_LOAD_REQUESTS = 16
_PROMPTS_CACHED_PER_PLAY = 4
_PREPARE_AT_MOST_NS = 2000 * NS_PER_MS
_RECORDS_AT_MOST = 2048
_DEMAND_COUNTED_TO = 1024


class Recorder(Protocol):
    def store(self, records: list[tuple[int, Record]], replies: list[FrozenReply]) -> None:
        """Takes finished records, each after its request's index."""

    def stop_reason(self) -> str | None:
        """Why the run should be cut off, if it should."""


@attrs.frozen
class Job:
    graph: Graph
    plan: Plan
    options: ReplayOptions


def _working_set_bytes(job: Job) -> int:
    """Enough to cache the prompts of the plays in progress, so that finished plays do not fill the budget."""
    requests, plays = job.graph.requests, len(job.graph.plays)
    mean_bytes = TOKEN_BYTES * sum(request.input_length for request in requests) // len(requests)
    return _PROMPTS_CACHED_PER_PLAY * min(job.options.lanes or plays, plays) * mean_bytes + 2**23


class Driver:
    """Call `run` inside `prepared`, on one event loop."""

    def __init__(self, job: Job, recorder: Recorder, expected_plays: Iterable[int]) -> None:
        live = job.plan.options
        budget_bytes = int(live.body_budget_mb * 2**20 / live.workers)
        self._job, self._recorder = job, recorder
        self._maker = RequestMaker(job.graph, job.plan, min(budget_bytes // 2, _working_set_bytes(job)))
        self._bodies = BodyStore(job.graph, self._maker.body_pieces, budget_bytes // 2)
        self._redactor = make_redactor(live)
        self._urls = [{kind: target.address.at(path) for kind, path in PATHS.items()} for target in job.plan.targets]
        plays, first_index = job.graph.plays, job.graph.first_index
        self._expected_leads: Iterator[int] = (first_index[n] + plays[n].lead_row for n in expected_plays)
        self._timeout_ns = s_to_ns(live.timeout_s or 0)
        self._timeout_error = f"not over after {live.timeout_s} s (--timeout-s)"
        self._loop = asyncio.get_running_loop()
        self._alarm = Alarm(self._start_due)
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._exchanges: dict[int, Exchange] = {}
        self._digests: dict[int, Digest] = {}
        self._records: list[tuple[int, Record]] = []
        self._replies: list[FrozenReply] = []
        self._last_start_ns = self._stall_ns = 0
        self._working = False

    @asynccontextmanager
    async def prepared(self, at_once: int) -> AsyncIterator[None]:
        """Has bodies and sockets ready for the plays that start first."""
        leads = list(islice(self._expected_leads, at_once + _LEADS_AHEAD))
        for index in leads:
            self._bodies.expect(index)
        until_ns = perf_counter_ns() + _PREPARE_AT_MOST_NS
        while self._bodies.has_work and perf_counter_ns() < until_ns:
            self._bodies.work()
        plan = self._job.plan
        async with AsyncExitStack() as stack:
            self._connections = [
                await stack.enter_async_context(open_connections(target.address, plan.options, target.sockets))
                for target in plan.targets
            ]
            counts = Counter(map(self._maker.target_number, leads[:at_once]))
            await asyncio.gather(*(pool.open_ahead(counts[number]) for number, pool in enumerate(self._connections)))
            yield

    async def run(self, origin_ns: int, plays: PlaySource, *, until_told: bool = False) -> Ending:
        """Runs until the plays have drained or, with `until_told`, until `finish` or a cut-off."""
        job, duration_s = self._job, self._job.options.duration_s
        self._until_told = until_told
        self._cut_off_ns = NEVER if duration_s is None else origin_ns + s_to_ns(duration_s)
        self._engine = Engine(job.graph, plays, self._hold_record, job.options.on_error)
        self._loop.set_exception_handler(self._on_loop_error)
        for number, connections in enumerate(self._connections):
            connections.demand = partial(self._demand, number)
        self._stalls = StallWatch()
        with manual_collection() as collect:
            self._loop.call_soon(self._tick, collect, origin_ns)
            self._start_due()
            try:
                await self._over
            finally:
                self._abandon_exchanges()
        self.flush()
        return attrs.evolve(self._engine.ending(), client_stall_ns=self._stall_ns)

    def _demand(self, target_number: int, until_ns: int) -> int:
        due = islice(self._engine.due_by(until_ns), _DEMAND_COUNTED_TO)
        return sum(self._maker.target_number(index) == target_number for index in due)

    def _look_for_stall(self) -> bool:
        """Writing out what a cut-off left is slow, but nothing is being timed by then."""
        stalled = not self._engine.ending().cut_off and self._stalls.look()
        self._stall_ns = self._stalls.total_ns
        return stalled

    def admit(self, admission: Admission) -> None:
        if not self._over.done():
            self._engine.admit(admission)
            self._start_due()

    def cut_off(self, reason: str) -> None:
        if not self._over.done():
            self._look_for_stall()
            self._engine.cut_off(perf_counter_ns(), reason)
            self.finish()

    def finish(self) -> None:
        if not self._over.done():
            self._abandon_exchanges()
            self._over.set_result(None)

    def flush(self) -> None:
        records, replies, self._records, self._replies = self._records, self._replies, [], []
        self._look_for_stall()
        for index, record in records:
            if self._stall_ns and record.start_perf_ns and record.end_perf_ns:
                record.client_stall_ns = self._stalls.within_ns(record.start_perf_ns, record.end_perf_ns) or None
            if (digest := self._digests.pop(index, None)) and record.start_perf_ns:
                record.body_sha256 = digest.finish()
        self._recorder.store(records, replies)

    def _start_due(self) -> None:
        engine, now_ns = self._engine, perf_counter_ns()
        if now_ns >= self._cut_off_ns and (engine.unclosed_plays or self._until_told):
            self.cut_off(DURATION_REACHED)
            return
        for _ in range(_STARTS_PER_TURN):
            if (release := engine.take(now_ns)) is None:
                break
            exchange = Exchange(release.record, keep_output=release.request.frozen is not None)
            exchange.task = self._loop.create_task(self._send(release, exchange))
            self._exchanges[release.index] = exchange
            self._last_start_ns = now_ns
        if engine.unclosed_plays or (self._until_told and not engine.ending().cut_off):
            self._alarm.ring_by(min(engine.next_due_ns() or NEVER, self._cut_off_ns))
        else:
            self.finish()

    async def _send(self, release: Release, exchange: Exchange) -> None:
        index, request, record = release.index, release.request, release.record
        try:
            body, self._digests[index] = self._bodies.take(index)
            number = self._maker.target_number(index)
            url = self._urls[number][request.frozen.endpoint if request.frozen else self._job.plan.options.endpoint]
            headers = self._maker.headers(release)
            if self._engine.may_send(request.id):
                record.replica = number
                self._loop.call_soon(self._tell_dispatch, release)
                await exchange.send(self._connections[number], url, body, headers, self._redactor)
                if self._timeout_ns and self._waited_ns(record.start_perf_ns, exchange.last_byte_ns) > self._timeout_ns:
                    record.status, record.error = "timeout", self._timeout_error  # It ended between two checks.
                if record.status == "ok":
                    record.length_mismatch = self._maker.lengths_differ(request, record)
                    if request.frozen:
                        model = self._job.plan.options.served_name(request.model) or request.model
                        self._replies.append(FrozenReply(index, model, exchange.reply.output()))
                del self._exchanges[index]
                self._engine.ended(record, perf_counter_ns())
            else:
                del self._exchanges[index]
            self._start_due()
        except Exception as error:
            self._fail(error)

    def _tell_dispatch(self, release: Release) -> None:
        record = release.record
        if release.index not in self._exchanges or record.start_perf_ns is None:
            return
        self._engine.dispatched(record.request_id, record.start_perf_ns)
        self._alarm.ring_by(self._engine.next_due_ns() or NEVER)
        if len(self._exchanges) > _LIGHT_LOAD_REQUESTS and not self._bodies.has_long_prompts:
            return  # A busy loop builds a short body faster than it can plan for one.
        for index in self._engine.dependants(record.request_id):
            self._bodies.expect(index)
        if record.gate == "admission" and (lead := next(self._expected_leads, None)) is not None:
            self._bodies.expect(lead)
        if not self._working and self._bodies.has_work:
            self._working = True
            self._loop.call_later(_RETRY_S, self._work_ahead)

    def _work_ahead(self) -> None:
        self._working = self._bodies.has_work and not self._over.done()
        if not self._working:
            return
        now_ns = perf_counter_ns()
        if min(self._alarm.at_ns - now_ns, now_ns - self._last_start_ns) < _SLICE_NEEDS_NS:
            self._loop.call_later(_RETRY_S, self._work_ahead)
        else:
            self._bodies.work()
            self._loop.call_soon(self._work_ahead)

    def _hold_record(self, index: int, record: Record) -> None:
        if record.status != "ok":
            self._bodies.forget(index)
            if exchange := self._exchanges.get(index):
                exchange.copy_progress()
        self._records.append((index, record))
        if len(self._records) >= _RECORDS_AT_MOST:
            self.flush()

    def _tick(self, collect: Callable[[], None], last_tick_ns: int) -> None:
        if self._over.done():
            return
        self._look_for_stall()
        now_ns = perf_counter_ns()
        no_gap = self._alarm.at_ns - now_ns < _TICK_NEEDS_NS or now_ns - self._last_start_ns < _SLICE_NEEDS_NS
        if no_gap and now_ns - last_tick_ns < _TICK_DEFERRED_AT_MOST_NS:
            self._loop.call_later(_RETRY_S, self._tick, collect, last_tick_ns)
            return
        self._expire(now_ns)
        self.flush()
        collect()
        if reason := self._recorder.stop_reason():
            self.cut_off(reason)
        self._loop.call_later(_TICK_S, self._tick, collect, now_ns)

    def _expire(self, now_ns: int) -> None:
        live = self._job.plan.options
        silence_ns = s_to_ns(live.stall_s)
        for index, exchange in list(self._exchanges.items()):
            record = exchange.record
            if record.start_perf_ns is None or self._over.done():
                continue
            if (
                now_ns - exchange.last_byte_ns >= silence_ns
                and self._waited_ns(exchange.last_byte_ns, now_ns) >= silence_ns
            ):
                record.error = f"no byte for {live.stall_s:g} s (--stall-s)"
            elif self._timeout_ns and self._waited_ns(record.start_perf_ns, now_ns) >= self._timeout_ns:
                record.error = self._timeout_error
            else:
                continue
            record.status, record.end_perf_ns = "timeout", now_ns
            exchange.task.cancel()
            exchange.copy_progress()
            del self._exchanges[index]
            self._engine.ended(record, now_ns)
            self._start_due()

    def _waited_ns(self, since_ns: int | None, until_ns: int) -> int:
        """Our own stalls are not held against the server."""
        self._look_for_stall()
        return until_ns - (since_ns or 0) - self._stalls.within_ns(since_ns or 0, until_ns)

    def _abandon_exchanges(self) -> None:
        self._alarm.cancel()
        for exchange in self._exchanges.values():
            exchange.task.cancel()
        self._exchanges.clear()

    def _fail(self, error: BaseException) -> None:
        if not self._over.done():
            self._abandon_exchanges()
            self._over.set_exception(error)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An error in one of our callbacks would otherwise only be logged, and the run would hang."""
        if "handle" in context and "exception" in context:
            self._fail(context["exception"])
        elif not self._over.done():
            loop.default_exception_handler(context)
