"""What a graph allows, whatever the server: its best cache reuse and its shortest duration."""

from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from itertools import compress

from graphcore.admission import Admission, Drained, PlayQueue
from graphcore.deadline import timeline
from graphcore.graph import Graph
from graphcore.prefix_tree import NO_SEGMENT


def ideal_cache_reuse(graph: Graph, included: Iterable[bool] | None = None) -> float:
    """The share of prompt tokens that one unlimited cache would not compute twice.

    `included` says for each request whether to count it; at least one must be.
    """
    tree = graph.prompts
    block_tokens = tree.block_tokens
    reached_tokens = [0] * len(tree.parent)
    total_tokens = distinct_tokens = 0
    prompts = zip(tree.leaf, graph.requests, strict=True)
    for leaf, request in prompts if included is None else compress(prompts, included):
        total_tokens += request.input_length
        if request.input_length > reached_tokens[leaf]:
            reached_tokens[leaf] = request.input_length
    for segment in reversed(range(len(reached_tokens))):
        if reached_tokens[segment]:
            fork_tokens, parent = tree.start[segment] * block_tokens, tree.parent[segment]
            distinct_tokens += reached_tokens[segment] - fork_tokens
            if parent != NO_SEGMENT and fork_tokens > reached_tokens[parent]:
                reached_tokens[parent] = fork_tokens
    return 1 - distinct_tokens / total_tokens


def shortest_duration_ns(graph: Graph, lanes: int | None = None) -> int:
    """How long the run takes on a server that answers at once."""

    def ending(admission: Admission) -> tuple[int, int | None]:
        anchors = timeline(graph.plays[admission.play_number], lambda _: 0)
        return admission.due_ns + max(anchor.completion_ns for anchor in anchors.values()), admission.lane

    queue = PlayQueue(graph.plays, 0, lanes)
    endings = [ending(admission) for admission in queue.opening()]
    heapify(endings)
    end_ns = 0
    while endings:
        end_ns, lane = heappop(endings)
        if admission := queue.refill(Drained(lane, end_ns, "")):
            heappush(endings, ending(admission))
    return end_ns
