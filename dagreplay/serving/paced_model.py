"""Runs a server model with its clock tied to the real one."""

import asyncio
from collections.abc import Sequence
from itertools import count
from time import perf_counter_ns

import attrs

from dagreplay.serving.metrics_page import MetricsPage
from graphcore.engine import Release
from graphcore.graph import Request
from graphcore.prefix_tree import FILE_SCOPE, Span
from graphcore.record import Record, new_record
from graphcore.tree_builder import Position, TreeBuilder
from live.alarm import NEVER_NS, Alarm
from sim.clock import DISPATCH, SAMPLE, Clock
from sim.config import Batching
from sim.scenario import Scenario
from sim.server import ReplicaSample

_HAND_OVER_NS = 4_000_000
_TOKEN_TICK_S = 0.001
_TOKEN_TICK_PER_STREAM_S = 0.00002
_ID_MASK = 2**64 - 1


@attrs.define(eq=False)
class Generation:
    index: int
    record: Record
    changed: asyncio.Event = attrs.Factory(asyncio.Event)
    tokens: int = 0
    over: bool = False


class PacedModel:
    """In a model with no front-end delay, a request that a completion releases joins the very next plan.
    Over HTTP it would come a moment too late and wait a whole step. So such a model's clock pauses briefly
    at each completion, counts what arrives meanwhile as of that instant, and then catches up.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._batching = scenario.config if isinstance(scenario.config, Batching) else None
        self.block_tokens = self._batching.block_tokens if self._batching else 1
        self._tree = TreeBuilder()
        self._root = self._tree.new_scope(FILE_SCOPE)
        self._prompts: dict[int, Position] = {}
        self._indexes = count()
        self._clock = Clock(perf_counter_ns())
        self._server = scenario.start(self, {}, self._clock, self._finish)
        self._open: dict[int, Generation] = {}  # By the id of the record.
        self._abandoned: set[int] = set()
        front = self._batching and (self._batching.prefill or self._batching)
        self._pauses = bool(front and not (front.frontend_ms or front.frontend_token_ms))
        self._metrics = MetricsPage(self._batching)
        self._alarm = Alarm(self._advance)
        self._paused_until_ns = 0
        self._ticking = False

    def path(self, index: int) -> list[Span]:
        return self._tree.path(self._prompts[index])

    def submit(
        self, request_id: str | None, session: str | None, model: str, prompt: Sequence[object], output: int
    ) -> Generation:
        index = next(self._indexes)
        request_id = request_id or f"request-{index}"
        request = Request(request_id, session or request_id, model, len(prompt), output, 0)
        if self._batching:
            size = self.block_tokens
            blocks = range(0, len(prompt) - size + 1, size)
            self._prompts[index] = self._tree.extend(
                self._root, [hash((*prompt[at : at + size],)) & _ID_MASK for at in blocks]
            )
        generation = Generation(index, new_record(request, "", None))
        self._open[id(generation.record)] = generation
        self._advance()
        release = Release(index, request, generation.record)
        if self._paused_until_ns:
            self._server.submit(release)
        else:
            self._clock.call_at(perf_counter_ns(), DISPATCH, self._server.submit, release)
        self._advance()
        if not self._ticking:
            self._tick()
        return generation

    def abandon(self, generation: Generation) -> None:
        """Its client has left. Real servers stop such a request, which frees its slot and its blocks."""
        if not generation.over:
            self._abandoned.add(generation.index)

    async def metrics_text(self) -> str:
        """The replicas are sampled on the model's clock, which may be paused."""
        samples: asyncio.Queue[list[tuple[int, ...]]] = asyncio.Queue()
        self._clock.call_at(
            now_ns := perf_counter_ns(), SAMPLE, lambda _: samples.put_nowait(self._server.sample(now_ns))
        )
        self._advance()
        return self._metrics.text([ReplicaSample(*row) for row in await samples.get()], len(self._open))

    def _finish(self, record: Record) -> None:
        self._metrics.count(record)
        generation = self._open.pop(id(record))
        generation.tokens, generation.over = record.usage_completion_tokens or generation.tokens, True
        generation.changed.set()
        self._prompts.pop(generation.index, None)
        self._abandoned.discard(generation.index)
        if self._pauses:
            self._clock.call_at(self._clock.now_ns, DISPATCH, self._pause, self._clock.now_ns + _HAND_OVER_NS)

    def _pause(self, until_ns: int) -> None:
        self._paused_until_ns = until_ns

    def _advance(self) -> None:
        now_ns, clock = perf_counter_ns(), self._clock
        while self._paused_until_ns <= now_ns and clock.peek() <= now_ns:
            clock.step()
        if self._paused_until_ns <= now_ns:
            self._paused_until_ns = 0
        self._alarm.ring_by(self._paused_until_ns or int(min(clock.peek(), NEVER_NS)))

    def _tick(self) -> None:
        """The model jumps over decode steps, so the tokens in between are found by asking."""
        if self._abandoned:
            self._clock.call_at(perf_counter_ns(), DISPATCH, self._server.abort, self._abandoned)
        self._advance()
        for record, tokens, _, _ in self._server.unfinished(perf_counter_ns()):
            if tokens > (generation := self._open[id(record)]).tokens:
                generation.tokens = tokens
                generation.changed.set()
        self._ticking = bool(self._open)
        if self._ticking:
            asyncio.get_running_loop().call_later(
                _TOKEN_TICK_S + _TOKEN_TICK_PER_STREAM_S * len(self._open), self._tick
            )
