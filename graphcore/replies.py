"""Says of each prompt whether it goes on with its session's previous reply, for a trace that does not."""

import attrs
from msgspec.structs import replace

from graphcore.graph import Graph, Play, previous_turns
from graphcore.prefix_tree import PrefixTree


def without_repeated_replies(graph: Graph) -> Graph:
    if not graph.repeated_replies:
        return graph
    plays = (replace(p, requests=tuple(replace(r, reply_tokens=0) for r in p.requests)) for p in graph.plays)
    return attrs.evolve(graph, plays=tuple(plays))


def with_repeated_replies(graph: Graph) -> Graph:
    """Wherever a prompt begins with the whole of the one before, the reply is taken to come next."""
    tree = graph.prompts

    def marked(first_index: int, play: Play) -> Play:
        if len(play.requests) == 1:
            return play
        requests = list(play.requests)
        for row, before in previous_turns(play).items():
            earlier, request = play.requests[before], play.requests[row]
            if (
                _shared_blocks(tree, first_index + before, first_index + row)
                >= earlier.input_length // tree.block_tokens
            ):
                tokens = max(0, min(earlier.output_length, request.input_length - earlier.input_length))
                requests[row] = replace(request, reply_tokens=tokens)
        return replace(play, requests=tuple(requests))

    return attrs.evolve(graph, plays=tuple(marked(*indexed) for indexed in graph.indexed_plays()))


def _shared_blocks(tree: PrefixTree, first: int, second: int) -> int:
    if tree.leaf[first] == tree.leaf[second]:  # As most turns of a conversation do.
        return min(tree.depth[first], tree.depth[second])
    pairs = zip(tree.path(first), tree.path(second), strict=False)
    return max((min(ours[2], theirs[2]) for ours, theirs in pairs if ours[0] == theirs[0]), default=0)
