"""What can be known of all of a pool's replicas at once: their load, and where a prefix is cached."""

from collections.abc import Callable
from typing import Literal

from sim.batching.cache import BlockPath
from sim.batching.replica import Replica

Role = Literal["both", "prefill", "decode"]


class Fleet:
    def __init__(self, count: int, block_tokens: int, origin_ns: int, role: Role) -> None:
        self.block_tokens, self.origin_ns, self.role = block_tokens, origin_ns, role
        self.replicas: list[Replica] = []
        self.requests = [0] * count
        """Running or waiting, for each replica."""
        self.prompt_tokens = [0] * count
        """The prompts of those requests."""
        self.prefilling: dict[Replica, None] = {}
        self.on_forget: list[Callable[[int], None]] = []
        """A router that keeps anything for each play adds itself here, to hear of each copy that is over."""

    def lookup(self, number: int, path: BlockPath, now_ns: int) -> tuple[int, int, int]:
        """How far along a path one replica's blocks are held, on its device, and on its device or its host."""
        replica = self.replicas[number]
        replica.catch_up(now_ns)
        return replica.cache.lookup(path)

    def free_blocks(self, number: int, now_ns: int) -> int:
        """The blocks of one replica that no request holds."""
        replica = self.replicas[number]
        replica.catch_up(now_ns)
        return replica.cache.free + replica.cache.evictable

    def refresh_growth(self, now_ns: int, asker: int = 0) -> None:
        """Brings prefilling replicas up to date.

        Any other replica can only have lost blocks since its last update, so its stored depth is a safe upper
        bound. At one instant replicas start their steps in order of number, so those before `asker` have
        already started theirs.
        """
        for replica in self.prefilling:
            replica.catch_up(now_ns + (replica.number < asker))

    def deepest_elsewhere(self, number: int, path: BlockPath, low: int, high: int, now_ns: int) -> int:
        """How many leading blocks of a path the best other replica has, but at least `low` and at most `high`."""
        best = low
        for segment, end in reversed(path):
            if end > high:
                end = high
            if end <= best:
                break
            if segment.start >= end:
                continue
            for other, copy in tuple(segment.copies.items()):
                if other != number and copy.stored > best:
                    self.replicas[other].catch_up(now_ns + (other < number))
                    if copy.stored >= end:
                        return end
                    if copy.stored > segment.start:
                        best = max(best, copy.stored)
        return best
