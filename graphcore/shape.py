"""What a graph allows, whatever the server: its best cache reuse and its shortest duration."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import chain, islice

from graphcore.admission import Admission, Drained, PlaySource
from graphcore.deadline import timeline
from graphcore.draws import shuffled, uniforms
from graphcore.graph import Graph
from graphcore.prefix_tree import NO_SEGMENT

_STRETCHES, _MOST_REQUESTS_SHUFFLED = 10, 50_000


def new_prompt_tokens(graph: Graph, serials: Iterable[int]) -> Iterator[int]:
    """For each of these requests in turn, the prompt tokens that none before it had computed."""
    tree, requests, replies = graph.prompts, graph.requests, graph.repeated_replies
    size, segments = len(requests), len(tree.parent)
    reached_tokens: dict[int, int] = {}

    def reach(first_key: int, segment: int, tokens: int) -> int:
        new_tokens = 0
        while segment != NO_SEGMENT and tokens > (reached := reached_tokens.get(first_key + segment, 0)):
            if tokens > (fork_tokens := tree.start[segment] * tree.block_tokens):
                reached_tokens[first_key + segment] = tokens
                new_tokens, tokens = new_tokens + tokens - (reached or fork_tokens), fork_tokens
            segment = tree.parent[segment]
        return new_tokens

    for serial in serials:
        copy, index = divmod(serial, size)
        # A prompt whose reply is repeated is the start of the next turn's, which never computes that reply.
        owner, reply_tokens = replies.get(index) or (index, 0)
        yield reach(copy * segments, tree.leaf[owner], requests[index].input_length)
        if reply_tokens:
            reach(copy * segments, tree.leaf[owner], requests[index].input_length + reply_tokens)


def ideal_cache_reuse(graph: Graph, serials: Sequence[int] | None = None, after: Sequence[int] = ()) -> float:
    """The share of prompt tokens that one unlimited cache would not compute twice.

    It counts the requests with these serials, of which there must be one, in a cache that has seen those `after`.
    """
    requests, size = graph.requests, len(graph.requests)
    serials = range(size) if serials is None else serials
    new_tokens = sum(islice(new_prompt_tokens(graph, chain(after, serials)), len(after), None))
    return 1 - new_tokens / sum(requests[serial % size].input_length for serial in serials)


def cost_of_shuffling(graph: Graph) -> float:
    """How many times as many prompt tokens a tenth of the plays computes if drawn at random, and not in a row.

    It is about 1 if plays share nothing, or all share the same. A long trace is judged by its first plays.
    """
    firsts, size = graph.first_index, len(graph.requests)
    plays = min(len(graph.plays), bisect_left(firsts, _MOST_REQUESTS_SHUFFLED))

    def computed_tokens(order: Iterable[int]) -> int:
        starts = ((place * _STRETCHES // plays * size, number) for place, number in enumerate(order))
        serials = (range(start + firsts[number], start + firsts[number + 1]) for start, number in starts)
        return sum(new_prompt_tokens(graph, chain.from_iterable(serials)))  # Each stretch is a copy, so it starts cold.

    return computed_tokens(shuffled(plays, uniforms(0, "shuffling"))) / max(1, computed_tokens(range(plays)))


def shortest_duration_ns(graph: Graph, queue: PlaySource) -> int:
    """How long a finite run, whose origin is 0, takes on a server that answers at once."""

    def ending(admission: Admission) -> tuple[int, int, Admission]:
        anchors = timeline(graph.plays[admission.play_number], lambda _: 0)
        end_ns = admission.due_ns + max(anchor.completion_ns for anchor in anchors.values())
        return end_ns, admission.play_number, admission

    endings = [ending(admission) for admission in queue.opening]
    heapify(endings)
    end_ns = 0
    while endings:
        end_ns, _, drained = heappop(endings)
        for admission in queue.refill(Drained(drained, end_ns, "")):
            heappush(endings, ending(admission))
    return end_ns
