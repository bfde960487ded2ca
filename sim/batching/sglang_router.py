"""sglang-router's `cache_aware` policy.

It never asks a replica what it has cached. It keeps a tree of the prompts that it has sent, and follows the longest
match in that. A short match, or a lopsided load, sends a request to the replica with the fewest requests.
"""

from bisect import bisect_left

from sim.batching.cache import BlockPath
from sim.batching.fleet import Fleet
from sim.batching.request import ServedRequest
from sim.config import Pool


class SglangRouter:
    def __init__(self, pool: Pool, fleet: Fleet) -> None:
        self._limits, self._fleet = pool.sglang, fleet

    def __call__(self, served: ServedRequest, now_ns: int) -> int:
        limits, loads, path = self._limits, self._fleet.requests, served.lease.path
        least, most = min(loads), max(loads)
        is_lopsided = most - least > limits.balance_abs_threshold and most > least * limits.balance_rel_threshold
        blocks, number = _longest_match(path)
        if is_lopsided or blocks * self._fleet.block_tokens <= limits.cache_threshold * served.prompt_length:
            number = loads.index(least)
        _remember(path, blocks, number)
        return number


def _longest_match(path: BlockPath) -> tuple[int, int]:
    """How many leading blocks have been sent before, and to which replica the last of them went first."""
    for segment, end in reversed(path):
        if sent := segment.first_sent:
            blocks = min(end, sent[-1][0])
            return blocks, sent[bisect_left(sent, (blocks,))][1]
    return 0, 0


def _remember(path: BlockPath, known_blocks: int, number: int) -> None:
    """The tree lives in the segments, so it is forgotten with them."""
    for segment, end in reversed(path):
        if end <= known_blocks:
            return
        sent = segment.first_sent
        segment.first_sent = (*(sent[:-1] if sent and sent[-1][1] == number else sent), (end, number))
