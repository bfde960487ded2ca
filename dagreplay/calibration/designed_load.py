"""A short load that determines every coefficient: one request at a time, then long contexts, then rising batches.

Each stage is sized from what the ones before it measured, so that it fits its share of the time on any server.
"""

import math
import random
from collections.abc import Callable
from itertools import count
from time import monotonic

import attrs
import numpy as np

from dagreplay.calibration.observed import FEWEST_REQUESTS, Times
from dagreplay.runs.load_range import most_at_once
from dagreplay.runs.run import Run
from dagreplay.support.basics import log
from dagreplay.traces.inputs import Source
from dagreplay.traces.trace import Trace
from graphcore.errors import RunError
from graphcore.graph import Edge, Request
from graphcore.prefix_tree import FILE_SCOPE
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import ms_to_ns
from graphcore.validation import build_graph
from graphcore.wording import counted
from sim.config import Batching

Measure = Callable[[Trace, int, float], Run]
"""Runs a trace live, on this many lanes, for at most this many seconds."""

_BLOCK_TOKENS = 16
_LEAST_PROMPT_TOKENS = 64  # Room for a chat template.
_LEAST_NEW_TOKENS = 16
_LEAST_OUTPUT_TOKENS, _MOST_OUTPUT_TOKENS = 8, 200
_UNKNOWN_CONTEXT_TOKENS = 4096
_MOST_LANES, _LANES_GROWTH = 512, 4
_KV_SHARE = 0.6  # Evictions would test the cache model, and blur the step times.
_TURNS_IN_A_STAGE = 6
_PREFILL_SHARE = 0.3


@attrs.frozen
class _Stage:
    lanes: int
    new_tokens: tuple[float, float]
    """A turn adds a number between these to its prompt, evenly on a log scale."""
    output_tokens: float
    context_tokens: float
    """A play ends before it passes this."""
    pause_ms: float
    requests: float
    turns: int = 3

    def trace(self) -> Trace:
        chance, tree, fresh_ids = random.Random(self.lanes), TreeBuilder(), count()
        root, plays, prompts = tree.new_scope(FILE_SCOPE), list[tuple[str, list[Request]]](), list[Position]()
        while len(prompts) < self.requests:
            play_id, history, requests = f"probe-{len(plays)}", root, list[Request]()
            for turn in range(self.turns):
                output = max(2, round(self.output_tokens * chance.uniform(0.5, 1.5)))
                new_tokens = math.exp(chance.uniform(*map(math.log, self.new_tokens)))
                blocks = math.ceil(max(new_tokens, _LEAST_PROMPT_TOKENS * (not turn)) / _BLOCK_TOKENS)
                blocks = min(blocks, int(self.context_tokens - output) // _BLOCK_TOKENS - history[1])
                if blocks < 1 and turn:
                    break
                history = tree.extend(history, [next(fresh_ids)] * max(1, blocks))
                pause_ns = ms_to_ns(self.pause_ms * chance.random())
                edges = (Edge(requests[-1].id, "completion", pause_ns, "sequence"),) if turn else ()
                requests.append(
                    Request(f"{play_id}:{turn}", play_id, "probe", history[1] * _BLOCK_TOKENS, output, 0, edges)
                )
                prompts.append(history)
            plays.append((play_id, requests))
        graph = build_graph(plays, tree.pack(_BLOCK_TOKENS, prompts), lambda _: "the designed load")
        return Trace(graph, [Source("calibrate's designed load", "generated")])


class DesignedLoad:
    def __init__(self, server: Batching, measure: Measure, budget_s: float) -> None:
        self.runs: list[Run] = []
        self.notes: list[str] = []
        self.context_tokens: int | None = None
        """As the server lists it."""
        self._server, self._measure, self._end_s = server, measure, monotonic() + budget_s
        self._itl_ms = self._token_ms = 0.0
        self._most_decoding = 0

    def apply(self, *, context_is_known: bool) -> None:
        ladder = self._ladder()
        pilot = _Stage(1, (_LEAST_PROMPT_TOKENS, 400), 12, 448, 0, requests=FEWEST_REQUESTS + 2, turns=1)
        first = self._run(pilot, self._share_s(len(ladder) + 3))
        self.runs.clear()  # A server's first requests are slow, while it compiles and allocates.
        listed = [
            model["context_tokens"] for url in first.manifest.server["endpoints"] for model in url["models"].values()
        ]
        self.context_tokens = min(filter(None, listed), default=None)
        most_tokens = min(self._server.largest_request_tokens, self.context_tokens or math.inf)
        if not (self.context_tokens or context_is_known):
            most_tokens = min(most_tokens, _UNKNOWN_CONTEXT_TOKENS)
        most_tokens -= _LEAST_PROMPT_TOKENS
        seconds = self._share_s(len(ladder) + 2)
        self._run(self._alone(seconds, most_tokens), seconds)
        seconds = self._share_s(len(ladder) + 1)
        self._run(self._long_contexts(seconds, most_tokens), seconds)
        for number, lanes in enumerate(ladder):
            seconds = self._share_s(len(ladder) - number)
            if not self._run(self._batched(lanes, seconds, most_tokens), seconds).counts["ok"]:
                break
            if self.notes or self._most_decoding < lanes / 2:  # More lanes would only queue, or fail.
                break

    def _ladder(self) -> list[int]:
        server = self._server
        room = int(_KV_SHARE * server.kv_blocks * server.block_tokens) // (4 * _LEAST_PROMPT_TOKENS)
        lanes = [min(_MOST_LANES, server.replicas * max(2, min(server.max_sequences, room)))]
        while lanes[0] > _LANES_GROWTH or (len(lanes) < 2 and lanes[0] > 2):
            lanes.insert(0, max(2, lanes[0] // _LANES_GROWTH))
        return lanes

    def _share_s(self, stages_left: int) -> float:
        return max(0.1, (self._end_s - monotonic()) / stages_left)

    def _fits(self, lanes: int, most_tokens: float) -> float:
        kv_tokens = self._server.replicas * self._server.kv_blocks * self._server.block_tokens
        return min(most_tokens, _KV_SHARE * kv_tokens / lanes)

    def _output_in(self, milliseconds: float, most: float = _MOST_OUTPUT_TOKENS) -> float:
        return min(most, max(_LEAST_OUTPUT_TOKENS, milliseconds / self._itl_ms))

    def _alone(self, seconds: float, most_tokens: float) -> _Stage:
        turn_ms = 1000 * seconds / (3 * _TURNS_IN_A_STAGE)
        output = self._output_in(turn_ms / 2, 24)
        longest = max(2 * _LEAST_PROMPT_TOKENS, min(most_tokens / 2, 2 * turn_ms / self._token_ms))
        requests = 1000 * seconds / (output * self._itl_ms)
        return _Stage(1, (_LEAST_NEW_TOKENS, longest), output, self._fits(1, most_tokens), 0, requests)

    def _long_contexts(self, seconds: float, most_tokens: float) -> _Stage:
        lanes, turns = min(2, self._server.max_sequences), 2 * _TURNS_IN_A_STAGE
        context = min(self._fits(lanes, most_tokens), 1000 * seconds / 2 / lanes / self._token_ms)
        output = self._output_in(1000 * seconds / 3 / turns, 48)
        new_tokens = max(_LEAST_PROMPT_TOKENS, context / turns)
        requests = lanes * 1000 * seconds / (output * self._itl_ms)
        limit = self._fits(lanes, most_tokens)
        return _Stage(lanes, (new_tokens / 2, 2 * new_tokens), output, limit, 4 * self._itl_ms, requests, turns)

    def _batched(self, lanes: int, seconds: float, most_tokens: float) -> _Stage:
        context = self._fits(lanes, most_tokens)
        output = self._output_in(1000 * seconds / _TURNS_IN_A_STAGE / 2, min(_MOST_OUTPUT_TOKENS, context / 4))
        decode_ms = output * self._itl_ms
        new_tokens = _PREFILL_SHARE * decode_ms * self._server.replicas / lanes / self._token_ms
        new_tokens = min(context / 4, max(2 * _LEAST_NEW_TOKENS, new_tokens))
        requests = lanes * (1 + 1000 * seconds / decode_ms)
        return _Stage(lanes, (new_tokens / 4, 3 * new_tokens), output, context, decode_ms, requests)

    def _run(self, stage: _Stage, seconds: float) -> Run:
        run = self._measure(stage.trace(), stage.lanes, seconds)
        tally = run.tally()
        times, ok = Times.of(tally), tally.has_status("ok")
        failed = run.counts["errors"] + run.counts["timeouts"]
        log.info(f"{counted(stage.lanes, 'lane')}: {counted(int(ok.sum()), 'request')} measured, in {run.folder}.")
        gaps = tally.columns["usage_completion_tokens"] - 1
        timed = ok & (gaps > 0) & (times.last_ms > times.first_ms)
        if stage.lanes == 1 and (failed or not timed.any()):
            cause = f"failed {counted(failed, 'request')}" if failed else f"streamed no whole reply in {seconds:.3g} s"
            remedy = f"See dagreplay explain {run.folder}." if failed else "Give it more time."
            raise RunError(f"The server {cause}, one at a time, so it cannot be measured. {remedy}")
        if failed:
            self.notes.append(
                f"At {stage.lanes} lanes the server failed requests, so that load is left out: {run.folder}."
            )
        elif timed.sum() >= FEWEST_REQUESTS:
            self.runs.append(run)
        if timed.any():
            self._itl_ms = float(np.median((times.last_ms - times.first_ms)[timed] / gaps[timed]))
            self._most_decoding = most_at_once(times.first_ms, times.last_ms)
        if stage.lanes == 1:
            uncached = tally.columns["usage_prompt_tokens"] - np.nan_to_num(times.cached_tokens)
            longest = np.argmax(np.where(timed, uncached, 0))
            self._token_ms = float((times.first_ms - times.start_ms)[longest] / max(1, uncached[longest]))
        return run
