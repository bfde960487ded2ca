"""The prefix reuse that an LRU cache of each size would give, from one pass over the requests.

A token is a hit in any cache that holds at least the tokens used since its last use, its *distance*. Tokens that were
last used together have consecutive distances, so the pass handles runs of them and never single tokens.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from graphcore.graph import Graph


class ReuseCurve:
    def __init__(self, graph: Graph, order: Sequence[int]) -> None:
        """`order` has the requests' indexes as they start."""
        distances, lengths, new_tokens = _reused_runs(graph, order)
        self.new_tokens = np.array(new_tokens)
        """For each request in that order: the prompt tokens that no earlier request had."""
        self._prompt_tokens = int(self.new_tokens.sum()) + sum(lengths)
        # A run's hits rise with the cache's size from its distance on, and stop rising once the whole run fits.
        self._rises = np.sort(np.array(distances))
        self._stops = np.sort(np.array(distances) + np.array(lengths))
        self._sums = [np.concatenate([[0], np.cumsum(points, dtype=float)]) for points in (self._rises, self._stops)]
        self.largest_useful_tokens = int(self._stops[-1]) if lengths else 0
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


def _reused_runs(graph: Graph, order: Sequence[int]) -> tuple["array[int]", "array[int]", "array[int]"]:
    """The distance and the length of each run of tokens that is used again, and each request's new tokens."""
    tree, requests = graph.prompts, graph.requests
    block_tokens = tree.block_tokens
    distances, lengths, new_tokens = array("q"), array("q"), array("q")
    # For each use so far, the tokens that have not been used since; and the same summed over groups of uses.
    group = max(64, isqrt(len(order)))
    unused_since: list[int] = []
    in_group = [0] * (len(order) // group + 1)
    # For each segment: how far into the prompt some use reached, and that use. The latest, which is shortest, is last.
    uses_of: dict[int, list[tuple[int, int]]] = {}
    for now, index in enumerate(order):
        request = requests[index]
        prompt_tokens, reused = request.input_length, 0
        for segment, _, end in tree.path(index):
            reach = min(end * block_tokens, prompt_tokens)
            at = tree.start[segment] * block_tokens
            uses = uses_of.setdefault(segment, [])
            while uses and at < reach:
                reached, then = uses[-1]
                if reached <= reach:
                    uses.pop()
                length = min(reached, reach) - at
                own = then // group
                since = sum(unused_since[then + 1 : (own + 1) * group]) + sum(in_group[own + 1 : now // group + 1])
                distances.append(since + reused)
                lengths.append(length)
                unused_since[then] -= length
                in_group[own] -= length
                at += length
                reused += length
            uses.append((reach, now))
        new_tokens.append(prompt_tokens - reused)
        unused_since.append(held := prompt_tokens + request.output_length)  # A reply takes room too.
        in_group[now // group] += held
    return distances, lengths, new_tokens
