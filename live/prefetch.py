"""Decides which bodies to build ahead, and builds them in the gaps between deadlines."""

import asyncio
from collections.abc import Iterable
from itertools import islice
from time import perf_counter_ns

from graphcore.admission import Admission
from graphcore.engine import Engine, Release
from graphcore.graph import Graph
from graphcore.record import LEAD_GATES
from graphcore.units import NS_PER_S
from live.bodies import BodyStore
from live.chores import RETRY_S, Gaps

_SLICE_NS = 500_000
_LEADS_AHEAD = 16
_LIGHT_LOAD_REQUESTS = 16
_PREPARE_AT_MOST_NS = 2 * NS_PER_S


class Prefetcher:
    def __init__(self, graph: Graph, bodies: BodyStore, gaps: Gaps, expected: Iterable[Admission]) -> None:
        self._bodies, self._gaps = bodies, gaps
        self._leads = (admission.lead_serial(graph) for admission in expected)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None

    def prepare(self, at_once: int) -> list[int]:
        """Builds the bodies of the plays that start first. Returns the serials of those due at the origin."""
        leads = list(islice(self._leads, at_once + _LEADS_AHEAD))
        for serial in leads:
            self._bodies.expect(serial)
        until_ns = perf_counter_ns() + _PREPARE_AT_MOST_NS
        while self._bodies.has_work and perf_counter_ns() < until_ns:
            self._bodies.work()
        return leads[:at_once]

    def after_dispatch(self, release: Release, engine: Engine, in_flight: int) -> None:
        if in_flight > _LIGHT_LOAD_REQUESTS and not self._bodies.has_long_prompts:
            return  # A busy loop builds a short body faster than it can plan for one.
        for serial in engine.dependants(release.request.id):
            self._bodies.expect(serial)
        if release.record.gate in LEAD_GATES and (lead := next(self._leads, None)) is not None:
            self._bodies.expect(lead)
        if self._timer is None and self._bodies.has_work:
            self._timer = self._loop.call_later(RETRY_S, self._work)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _work(self) -> None:
        if not self._bodies.has_work:
            self._timer = None
        elif self._gaps.has_room(perf_counter_ns(), _SLICE_NS):
            self._bodies.work()
            self._timer = self._loop.call_soon(self._work)
        else:
            self._timer = self._loop.call_later(RETRY_S, self._work)
