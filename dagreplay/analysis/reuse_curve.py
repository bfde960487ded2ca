"""The prefix reuse that an LRU cache of each size would give, without simulating any of them.

A token is a hit in any cache that holds at least the tokens used since its last use, its *distance*. Tokens that were
last used together have consecutive distances, so they are handled in runs and never singly.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from graphcore.graph import Graph

Counts = NDArray[np.int64]


class ReuseCurve:
    def __init__(self, graph: Graph, order: Sequence[int]) -> None:
        """`order` has the requests' indexes as they start."""
        now, then, lengths = _reused_runs(graph, order)
        prompts = np.array([request.input_length for request in graph.requests])[order]
        replies = np.array([request.output_length for request in graph.requests])[order]  # They take room too.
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


def _reused_runs(graph: Graph, order: Sequence[int]) -> tuple[Counts, Counts, Counts]:
    """For each run of tokens that is used again: that use and the one before, as places in `order`, and its length."""
    tree, requests = graph.prompts, graph.requests
    block_tokens = tree.block_tokens
    runs = array("q")
    # For each segment: how far into the prompt some use reached, and that use. The latest, which is shortest, is last.
    uses_of: list[list[tuple[int, int]] | None] = [None] * len(tree.start)
    for now, index in enumerate(order):
        prompt_tokens = requests[index].input_length
        for segment, start, end in tree.path(index):
            at, reach = start * block_tokens, min(end * block_tokens, prompt_tokens)
            if (uses := uses_of[segment]) is None:
                uses = uses_of[segment] = []
            while uses and at < reach:
                reached, then = uses[-1]
                if reached <= reach:
                    uses.pop()
                else:
                    reached = reach
                runs.extend((now, then, reached - at))
                at = reached
            uses.append((reach, now))
    now_column, then_column, lengths = np.array(runs, np.int64).reshape(-1, 3).T
    return now_column, then_column, lengths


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
