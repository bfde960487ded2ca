"""The prefix reuse that an LRU cache of each size would give, without simulating any of them.

A token is a hit in any cache that holds at least the tokens used since its last use, its *distance*. Tokens that were
last used together have consecutive distances, so they are handled in runs and never singly.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graphcore.graph import Graph
from graphcore.limits import MAX_TOKENS
from graphcore.prefix_tree import NO_SEGMENT

Counts = NDArray[np.int64]
_NONE = -1


class ReuseCurve:
    def __init__(self, graph: Graph, order: Counts) -> None:
        """`order` has the requests' indexes as they start."""
        prompts = np.array([request.input_length for request in graph.requests])[order]
        replies = np.array([request.output_length for request in graph.requests])[order]  # They take room too.
        now, then, lengths = _reused_runs(graph, order, prompts)
        self.new_tokens = prompts - np.bincount(now, lengths, len(prompts))
        """For each request in that order: the prompt tokens that no earlier request had."""
        self._prompt_tokens = int(prompts.sum())
        # All tokens of the uses in between, less those that were used twice, plus this prompt's own tokens so far.
        used = np.concatenate([[0], np.cumsum(prompts + replies)])
        reused = np.cumsum(lengths) - lengths
        own = reused - reused[np.searchsorted(now, now)]
        distances = used[now] - used[then + 1] - _sums_over_earlier_and_greater(then, lengths) + own
        # A run's hits rise with the cache's size from its distance on, and stop rising once the whole run fits.
        self._rises, self._stops = np.sort(distances), np.sort(distances + lengths)
        self._sums = [np.concatenate([[0], np.cumsum(points, dtype=float)]) for points in (self._rises, self._stops)]
        self.largest_useful_tokens = int(self._stops[-1]) if lengths.size else 0
        """No larger cache gives more."""

    def at(self, cache_tokens: Sequence[float] | NDArray[np.float64]) -> NDArray[np.float64]:
        """The share of prompt tokens that caches of these sizes would not compute again."""
        sizes = np.minimum(np.asarray(cache_tokens, float), self.largest_useful_tokens)
        risen, stopped = (
            (passed := np.searchsorted(points, sizes)) * sizes - sums[passed]
            for points, sums in zip((self._rises, self._stops), self._sums, strict=True)
        )
        return np.asarray((risen - stopped) / self._prompt_tokens)

    def tokens_for(self, share_of_ideal: float) -> int:
        wanted = share_of_ideal * self.at([self.largest_useful_tokens])[0]
        return bisect_left(range(self.largest_useful_tokens), wanted, key=lambda size: self.at([size])[0])


def _reused_runs(graph: Graph, order: Counts, prompts: Counts) -> tuple[Counts, Counts, Counts]:
    """For each run of tokens that is used again: that use and the one before, as places in `order`, and its length.

    They are sorted by that use, and then from the prompt's start to its end.
    """
    segments, uses, starts, reaches = _visits(graph, order, prompts)
    # Each visit looks back over the earlier ones to its segment, until one of them reached as far as it does.
    back = np.where(np.diff(segments, prepend=-1) == 0, np.arange(-1, len(segments) - 1), _NONE)
    looking = np.flatnonzero(back != _NONE)
    covered, found = starts[looking], [np.empty((4, 0), np.int64)]
    while looking.size:
        now, reached = uses[looking], reaches[back[looking]]
        lengths = np.minimum(np.minimum(reached, reaches[looking]), prompts[now]) - covered
        found.append(np.stack([now, uses[back[looking]], lengths, covered]).compress(lengths > 0, axis=1))
        goes_on = reached < reaches[looking]
        looking, covered = looking[goes_on], np.maximum(covered, reached)[goes_on]
        back[looking] = back[back[looking]]  # What that visit has looked past reached even less far.
        goes_on = back[looking] != _NONE
        looking, covered = looking[goes_on], covered[goes_on]
    now, then, lengths, offsets = np.concatenate(found, axis=1)
    in_order = np.argsort(now * (MAX_TOKENS + 1) + offsets)
    return now[in_order], then[in_order], lengths[in_order]


def _visits(graph: Graph, order: Counts, prompts: Counts) -> Counts:
    """For each segment on each request's path: the segment, the use, and the tokens at which that enters and leaves it.

    They are sorted by segment, and then by use.
    """
    tree = graph.prompts
    on_path_of, reply_tokens = np.arange(len(order)), np.zeros_like(order)
    if replies := graph.repeated_replies:  # Such a reply lies on the next turn's path, right after its own prompt.
        on_path_of[list(replies)], reply_tokens[list(replies)] = np.array(list(replies.values())).T
    parents, starts = np.array(tree.parent), np.array(tree.start) * tree.block_tokens
    segments, uses, reaches = (
        np.array(tree.leaf)[on_path_of[order]],
        np.arange(len(order)),
        prompts + reply_tokens[order],
    )
    levels = []
    while uses.size:
        entries = starts[segments]
        levels.append(np.stack([segments, uses, entries, reaches]).compress(entries < reaches, axis=1))
        goes_on = parents[segments] != NO_SEGMENT
        segments, uses, reaches = parents[segments[goes_on]], uses[goes_on], np.minimum(reaches, entries)[goes_on]
    visits: Counts = np.concatenate(levels, axis=1)
    return visits.take(np.argsort(visits[0] * len(order) + visits[1]), axis=1)


def _sums_over_earlier_and_greater(keys: Counts, weights: Counts) -> Counts:
    """For each item, the total weight of the items before it that have a greater key.

    A greater key is one that has a 1 at the highest bit where the two differ. So, from the top bit down, the items
    whose higher bits agree are kept together and in order, and each with a 0 collects the weights of those with a 1.
    """
    sums, places = np.zeros_like(weights), np.arange(len(keys))
    for bit in reversed(range(int(keys.max(initial=0)).bit_length())):
        is_one = (keys >> bit & 1).astype(bool)
        before = np.cumsum(ones := weights * is_one) - ones
        opens_group = np.diff(keys >> bit + 1, prepend=-1) != 0
        sums += (before - np.maximum.accumulate(before * opens_group)) * ~is_one
        regrouped = np.argsort(is_one, kind="stable")
        keys, weights, sums, places = keys[regrouped], weights[regrouped], sums[regrouped], places[regrouped]
    in_order = np.empty_like(sums)
    in_order[places] = sums
    return in_order
