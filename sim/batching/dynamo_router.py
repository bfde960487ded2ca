"""NVIDIA Dynamo's KV router (`--router-mode kv`), at temperature 0.

It picks the replica with the least

    prefill_load_scale x (prompt tokens that it has yet to compute, with this request's) + tokens of KV in use

and breaks ties at random. It knows the caches from their events, but loads only from its own books: a request's
uncached tokens count until its first token, and its prompt's blocks until it ends. A shared block counts once.
With separate pools, the prefill pool has only the first term. The decode pool has only the second, with no sharing.
"""

from bisect import bisect_left, insort
from heapq import heappop, heappush
from itertools import count
from random import Random

from sim.batching.cache import BlockPath, Segment
from sim.batching.fleet import Fleet
from sim.batching.request import ServedRequest
from sim.config import Pool

_HOST_HIT_WEIGHT = 0.75


class DynamoRouter:
    def __init__(self, pool: Pool, fleet: Fleet) -> None:
        self._fleet, self._scale = fleet, pool.dynamo.prefill_load_scale
        self._books = _Books(pool.replicas)
        self._chance = Random(0)

    def __call__(self, served: ServedRequest, now_ns: int) -> int:
        fleet, books = self._fleet, self._books
        if fleet.role == "decode":
            least = min(fleet.prompt_tokens)
            return self._chance.choice([number for number, load in enumerate(fleet.prompt_tokens) if load == least])
        books.settle(now_ns)
        fleet.refresh_growth(now_ns)
        path = served.lease.path
        active_path = list(path) if fleet.role == "both" else []
        number, credit_blocks = self._chance.choice(self._cheapest(path, books.blocks_with(active_path), now_ns))
        new_tokens = served.prompt_length - credit_blocks * fleet.block_tokens
        served.booking = _Booking(books, number, active_path, new_tokens)
        return number

    def _cheapest(self, path: BlockPath, active_blocks: list[int], now_ns: int) -> list[tuple[int, float]]:
        """The replicas that tie for the least cost, each with its credit for cached blocks."""
        fleet, scale, block_tokens = self._fleet, self._scale, self._fleet.block_tokens
        costs = [
            scale * tokens + blocks * block_tokens
            for tokens, blocks in zip(self._books.prefill_tokens, active_blocks, strict=True)
        ]
        # Stored depths are upper bounds, so only a replica that could win on its bound is brought up to date.
        bounds = [0] * len(costs)
        for segment, end in path:
            for number, copy in segment.copies.items():
                bounds[number] = copy.stored if copy.stored < end else end
        hopes = [cost - scale * (bound * block_tokens) for cost, bound in zip(costs, bounds, strict=True)]
        least = max(costs)
        tied: list[tuple[int, float]] = []
        for number in sorted(range(len(costs)), key=hopes.__getitem__):
            if hopes[number] > least:
                break
            _, cached, stored = fleet.lookup(number, path, now_ns) if bounds[number] else (0, 0, 0)
            credit_blocks = cached + _HOST_HIT_WEIGHT * (stored - cached)
            cost = costs[number] - scale * (credit_blocks * block_tokens)
            if cost < least:
                least, tied = cost, []
            if cost == least:
                tied.append((number, credit_blocks))
        return sorted(tied)


class _Books:
    """The router's account of each replica's load. It holds only the requests in progress."""

    def __init__(self, replicas: int) -> None:
        self.prefill_tokens = [0.0] * replicas
        self._active_blocks = [0] * replicas
        self._depths: dict[Segment, dict[int, list[int]]] = {}  # By replica, in rising order, one for each request.
        self._first_tokens: list[tuple[int, int, _Booking]] = []
        self._ties = count()

    def blocks_with(self, path: BlockPath) -> list[int]:
        """Each replica's active blocks if it took this path, less the length of the path."""
        blocks = self._active_blocks.copy()
        for segment, end in path:
            for number, depths in self._depths.get(segment, {}).items():
                blocks[number] -= min(end, depths[-1]) - segment.start
        return blocks

    def add(self, number: int, path: BlockPath) -> None:
        for segment, end in path:
            depths = self._depths.setdefault(segment, {}).setdefault(number, [])
            self._active_blocks[number] += max(0, end - (depths[-1] if depths else segment.start))
            insort(depths, end)

    def remove(self, number: int, path: BlockPath) -> None:
        for segment, end in path:
            by_replica = self._depths[segment]
            depths = by_replica[number]
            del depths[bisect_left(depths, end)]
            self._active_blocks[number] -= max(0, end - (depths[-1] if depths else segment.start))
            if not depths:
                del by_replica[number]
                if not by_replica:
                    del self._depths[segment]

    def expect_first_token(self, at_ns: int, booking: "_Booking") -> None:
        heappush(self._first_tokens, (at_ns, next(self._ties), booking))

    def settle(self, now_ns: int) -> None:
        while self._first_tokens and self._first_tokens[0][0] <= now_ns:
            heappop(self._first_tokens)[2].end_prefill()


class _Booking:
    def __init__(self, books: _Books, number: int, path: BlockPath, new_tokens: float) -> None:
        self._books, self._number, self._path, self._new_tokens = books, number, path, new_tokens
        books.prefill_tokens[number] += new_tokens
        books.add(number, path)

    def first_token_at(self, at_ns: int) -> None:
        self._books.expect_first_token(at_ns, self)

    def end_prefill(self) -> None:
        self._books.prefill_tokens[self._number] -= self._new_tokens
        self._new_tokens = 0

    def end(self) -> None:
        self.end_prefill()
        self._books.remove(self._number, self._path)
