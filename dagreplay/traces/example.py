"""Invented coding-agent plays, for the demo, the notebooks and first experiments."""

import math
import random
from itertools import count

import attrs

from dagreplay.traces.inputs import Source
from dagreplay.traces.trace import Trace
from graphcore.errors import require_count
from graphcore.graph import Edge, Relation, Request, Trigger
from graphcore.prefix_tree import FILE_SCOPE
from graphcore.tree_builder import Position, TreeBuilder
from graphcore.units import s_to_ns
from graphcore.validation import build_graph

_BLOCK_TOKENS = 64
_SYSTEM_BLOCKS = 120
_SUBAGENT_SYSTEM_BLOCKS = 40
_PLAY_GAP_S = 5
_RECORDED_TTFT_S, _RECORDED_ITL_S = 1.5, 0.02
_SUBAGENTS_EVERY_TURNS = 5
_HUMAN_PAUSE_SHARE = 0.15


@attrs.frozen
class _Turn:
    id: str
    start_ns: int
    end_ns: int
    history: Position


class _Author:
    def __init__(self, seed: int) -> None:
        self.tree = TreeBuilder()
        self.prompts: list[Position] = []
        self._random = random.Random(seed)
        self._fresh_ids = count()
        root = self.tree.new_scope(FILE_SCOPE)
        self._system = self._grown(root, _SYSTEM_BLOCKS)
        self._subagent_system = self._grown(root, _SUBAGENT_SYSTEM_BLOCKS)

    def play(self, number: int, turns: int) -> tuple[str, list[Request]]:
        self._play_id, self._arrival_ns = f"task-{number}", s_to_ns(number * _PLAY_GAP_S)
        self._requests: list[Request] = []
        main = self._turn("main", self._system, [])
        for turn in range(1, turns):
            pause_s = 90 if self._random.random() < _HUMAN_PAUSE_SHARE else 1.5
            waits = [self._wait(main, "sequence", pause_s)]
            if turn % _SUBAGENTS_EVERY_TURNS == 2:
                helpers = range(self._random.randint(1, 3))
                waits += [
                    self._wait(self._subagent(f"search-{turn}-{n}", main, "completion"), "join", 0.2) for n in helpers
                ]
            main = self._turn("main", main.history, waits)
        self._subagent("background", main, "dispatch")
        return self._play_id, self._requests

    def _subagent(self, session: str, parent: _Turn, trigger: Trigger) -> _Turn:
        turn = self._turn(session, self._subagent_system, [self._wait(parent, "spawn", 0.5, trigger)])
        for _ in range(self._random.randint(1, 3)):
            turn = self._turn(session, turn.history, [self._wait(turn, "sequence", 0.8)])
        return turn

    def _wait(
        self, on: _Turn, relation: Relation, median_s: float, trigger: Trigger = "completion"
    ) -> tuple[Edge, int]:
        delay_ns = s_to_ns(round(self._around(median_s), 3))
        return Edge(on.id, trigger, delay_ns, relation), (
            on.end_ns if trigger == "completion" else on.start_ns
        ) + delay_ns

    def _turn(self, session: str, history: Position, waits: list[tuple[Edge, int]]) -> _Turn:
        history = self._grown(history, math.ceil(self._around(24)))
        tokens, output = (
            history[1] * _BLOCK_TOKENS + self._random.randrange(1, _BLOCK_TOKENS),
            math.ceil(self._around(200)),
        )
        start_ns = max([self._arrival_ns, *(ready_ns for _, ready_ns in waits)])
        duration_ns = s_to_ns(round(_RECORDED_TTFT_S + _RECORDED_ITL_S * output, 3))
        request_id, edges = f"{self._play_id}:{len(self._requests)}", tuple(edge for edge, _ in waits)
        session_id = f"{self._play_id}:{session}"
        self._requests.append(Request(request_id, session_id, "example", tokens, output, start_ns, edges, duration_ns))
        self.prompts.append(self.tree.extend(history, [next(self._fresh_ids)], partial=True))
        return _Turn(request_id, start_ns, start_ns + duration_ns, history)

    def _grown(self, history: Position, blocks: int) -> Position:
        return self.tree.extend(history, [next(self._fresh_ids) for _ in range(blocks)])

    def _around(self, median: float) -> float:
        return median * self._random.lognormvariate(0, 0.7)


def example_trace(plays: int = 8, *, turns: int = 12, seed: int = 0) -> Trace:
    """Invented plays shaped like a coding agent's: growing histories, joined and background subagents, and pauses."""
    require_count("plays", plays)
    require_count("turns", turns)
    author = _Author(seed)
    rows = [author.play(number, turns) for number in range(plays)]
    graph = build_graph(rows, author.tree.pack(_BLOCK_TOKENS, author.prompts), lambda index: "the example")
    return Trace(graph, [Source(f"example_trace({plays}, turns={turns}, seed={seed})", "built-in example")])
