"""What a graph allows, whatever the server: its best cache reuse and its shortest duration."""

from collections.abc import Iterable, Mapping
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
    is_counted = [True] * len(graph.requests) if included is None else list(included)
    total_tokens = sum(request.input_length for request in compress(graph.requests, is_counted))
    # A prompt whose reply is repeated is the start of the next turn's, and that reply is never computed as a prompt.
    replies = {
        index: pair for index, pair in graph.repeated_replies.items() if is_counted[index] and is_counted[pair[0]]
    }
    distinct_tokens = -_distinct_reply_tokens(graph, replies)
    for index in replies:
        is_counted[index] = False
    for leaf, request in compress(zip(tree.leaf, graph.requests, strict=True), is_counted):
        if request.input_length > reached_tokens[leaf]:
            reached_tokens[leaf] = request.input_length
    for segment in reversed(range(len(reached_tokens))):
        if reached_tokens[segment]:
            fork_tokens, parent = tree.start[segment] * block_tokens, tree.parent[segment]
            distinct_tokens += reached_tokens[segment] - fork_tokens
            if parent != NO_SEGMENT and fork_tokens > reached_tokens[parent]:
                reached_tokens[parent] = fork_tokens
    return 1 - distinct_tokens / total_tokens


def _distinct_reply_tokens(graph: Graph, replies: Mapping[int, tuple[int, int]]) -> int:
    """Plays with the same history repeat the same reply, which lies in one place of the tree."""
    tree = graph.prompts
    tokens_at: dict[tuple[int, int], int] = {}
    for index, (next_turn, tokens) in replies.items():
        end_tokens, segment = graph.requests[index].input_length + tokens, tree.leaf[next_turn]
        while tree.start[segment] * tree.block_tokens >= end_tokens:
            segment = tree.parent[segment]
        tokens_at[segment, end_tokens] = tokens
    return sum(tokens_at.values())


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
