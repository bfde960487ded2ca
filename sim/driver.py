"""Drives the engine on the SimPy clock."""

from collections.abc import Callable

import attrs

from graphcore.admission import AdmissionLog, PlaySource
from graphcore.engine import Engine, RecordSink, Release
from graphcore.graph import Graph
from graphcore.load import Load
from graphcore.options import DURATION_REACHED, Ending, ReplayOptions
from graphcore.record import Record
from graphcore.units import NS_PER_MS, NS_PER_S, ms_to_ns, s_to_ns
from sim.clock import CUT_OFF, DISPATCH, NOTICE, SAMPLE, Clock
from sim.scenario import Scenario
from sim.server import ReplicaSample

ORIGIN_NS = NS_PER_S
_EVENTS_BETWEEN_POLLS = 4096
_COHORT_PLAYS = 128
_MOST_SAMPLES = 512
_FIRST_SAMPLE_GAP_NS = 10 * NS_PER_MS


@attrs.frozen
class Simulated:
    ending: Ending
    samples: list[ReplicaSample]


def simulate_load(
    load: Load,
    scenario: Scenario,
    sink: RecordSink,
    poll: Callable[[], str | None] = lambda: None,
    log: AdmissionLog = lambda _: None,
) -> Simulated:
    """Runs to the end. `poll` is called now and then, and cuts the run off by returning a reason."""
    graph, options, queue = load.graph, load.options, load.source(ORIGIN_NS, log)
    if options.lanes or options.steady or options.on_error == "abort" or not scenario.is_stateless:
        return _Driver(graph, queue, scenario, options, sink).run(poll)
    # No play can affect another, so a few at a time give the same records and stay in the CPU's cache.
    opening = queue.opening
    cohorts = (PlaySource(opening[at : at + _COHORT_PLAYS]) for at in range(0, len(opening), _COHORT_PLAYS))
    endings = [_Driver(graph, cohort, scenario, options, sink).run(poll).ending for cohort in cohorts]
    cut_offs = [ending.cut_off for ending in endings if ending.cut_off]
    return Simulated(
        Ending(
            max(cut_offs, key=lambda cut_off: (not cut_off.planned, cut_off.at_perf_ns), default=None),
            sum(ending.rejected_notices for ending in endings),
        ),
        [],
    )


class _Driver:
    def __init__(
        self, graph: Graph, plays: PlaySource, scenario: Scenario, options: ReplayOptions, sink: RecordSink
    ) -> None:
        self._clock = Clock(ORIGIN_NS)
        self._prepare_ns = ms_to_ns(scenario.config.client.prepare_ms)
        self._notice_ns = ms_to_ns(scenario.config.client.notice_ms)
        finish = self._tell_end_later if self._notice_ns else self._tell_end
        self._server = scenario.start(graph.prompts, graph.repeated_replies, self._clock, finish)
        self._engine = Engine(graph, plays, sink, options.on_error, self._stamp_progress, self._server.forget)
        self._wakes_ns: set[int] = set()
        self._samples: list[list[tuple[int, ...]]] = []
        self._clock.call_at(ORIGIN_NS, SAMPLE, self._sample, _FIRST_SAMPLE_GAP_NS)
        if options.cut_off_s is not None:
            self._clock.call_at(ORIGIN_NS + s_to_ns(options.cut_off_s), CUT_OFF, self._reach_duration)
        self._arm()

    def run(self, poll: Callable[[], str | None]) -> Simulated:
        engine, step = self._engine, self._clock.step
        while engine.unclosed_plays:
            if reason := poll():
                engine.cut_off(self._clock.now_ns, reason)
            for _ in range(_EVENTS_BETWEEN_POLLS):
                if not engine.unclosed_plays:
                    break
                step()
        return Simulated(engine.ending(), [ReplicaSample(*row) for rows in self._samples for row in rows])

    def _arm(self) -> None:
        due_ns = self._engine.next_due_ns()
        if due_ns is not None and due_ns not in self._wakes_ns:
            self._wakes_ns.add(due_ns)
            self._clock.call_at(max(due_ns, self._clock.now_ns), DISPATCH, self._wake, due_ns)

    def _wake(self, due_ns: int) -> None:
        self._wakes_ns.remove(due_ns)
        now_ns = self._clock.now_ns
        while release := self._engine.take(now_ns):
            if self._prepare_ns:
                self._clock.call_at(now_ns + self._prepare_ns, DISPATCH, self._dispatch_prepared, release)
            else:
                self._dispatch(release, now_ns)
        self._arm()

    def _dispatch_prepared(self, release: Release) -> None:
        if self._engine.may_send(release.request.id):
            self._dispatch(release, self._clock.now_ns)
        self._arm()

    def _dispatch(self, release: Release, now_ns: int) -> None:
        release.record.start_perf_ns = now_ns
        if self._notice_ns:
            self._clock.call_at(now_ns + self._notice_ns, NOTICE, self._tell_dispatch, (release.request.id, now_ns))
        else:
            self._engine.dispatched(release.request.id, now_ns)
        self._server.submit(release)

    def _tell_dispatch(self, notice: tuple[str, int]) -> None:
        self._engine.dispatched(*notice)
        self._arm()

    def _tell_end_later(self, record: Record) -> None:
        self._clock.call_at(self._clock.now_ns + self._notice_ns, NOTICE, self._tell_end, record)

    def _tell_end(self, record: Record) -> None:
        self._engine.ended(record, self._clock.now_ns)
        self._arm()

    def _stamp_progress(self) -> None:
        for record, tokens, first_token_ns, last_token_ns in self._server.unfinished(self._clock.now_ns):
            record.first_token_perf_ns, record.last_token_perf_ns = first_token_ns, last_token_ns
            record.streamed_tokens = tokens or None

    def _reach_duration(self, _: object) -> None:
        self._engine.cut_off(self._clock.now_ns, DURATION_REACHED, planned=True)

    def _sample(self, gap_ns: int) -> None:
        """Keeps samples evenly spaced and few: at the limit, it drops every second one and doubles the gap."""
        now_ns = self._clock.now_ns
        if rows := self._server.sample(now_ns):
            self._samples.append(rows)
            if len(self._samples) > _MOST_SAMPLES:
                del self._samples[1::2]
                gap_ns *= 2
            self._clock.call_at(now_ns + gap_ns, SAMPLE, self._sample, gap_ns)
