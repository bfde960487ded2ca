"""How long plays are taken to last before a steady run begins, which decides where it catches them.

The times are those of a mid-sized model on current GPUs. They do not depend on the server under test, so that one seed
gives every server the same load. Only their proportions matter on lanes, and the warm-up mends the rest.
"""

from typing import NamedTuple

from graphcore.deadline import Anchors, timeline
from graphcore.graph import Graph, Request
from graphcore.shape import new_prompt_tokens

_REQUEST_NS, _PROMPT_TOKEN_NS, _OUTPUT_TOKEN_NS = 200_000_000, 100_000, 15_000_000
# The contexts at which a token takes twice as long.
_PREFILL_DOUBLES_TOKENS, _DECODE_DOUBLES_TOKENS = 100_000, 400_000


class Pace(NamedTuple):
    """Multiplies the usual times."""

    prefill: float = 1
    decode: float = 1


def usual_prefill_ns(request: Request, new_tokens: int) -> float:
    context_tokens = request.input_length - new_tokens / 2
    return _REQUEST_NS + new_tokens * _PROMPT_TOKEN_NS * (1 + context_tokens / _PREFILL_DOUBLES_TOKENS)


def usual_token_ns(request: Request) -> float:
    return _OUTPUT_TOKEN_NS * (1 + request.input_length / _DECODE_DOUBLES_TOKENS)


class Timelines:
    """Of one graph's plays. A search makes many loads of a graph, and they share this."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.new_tokens = list(new_prompt_tokens(graph, range(len(graph.requests))))
        self._lengths_ns: dict[Pace, list[int]] = {}

    def of(self, play_number: int, pace: Pace) -> dict[str, Anchors]:
        play, first = self._graph.plays[play_number], self._graph.first_index[play_number]
        durations_ns = {r.id: self._duration_ns(index, pace) for index, r in enumerate(play.requests, first)}
        return timeline(play, lambda request: durations_ns[request.id])

    def lengths_ns(self, pace: Pace) -> list[int]:
        if pace not in self._lengths_ns:
            self._lengths_ns[pace] = [
                max(anchors.completion_ns for anchors in self.of(number, pace).values())
                if len(play.requests) > 1
                else self._duration_ns(first, pace)
                for number, (first, play) in enumerate(self._graph.indexed_plays())
            ]
        return self._lengths_ns[pace]

    def _duration_ns(self, index: int, pace: Pace) -> int:
        request = self._graph.requests[index]
        prefill_ns = pace.prefill * usual_prefill_ns(request, self.new_tokens[index])
        return 1 + int(prefill_ns + pace.decode * usual_token_ns(request) * request.output_length)
