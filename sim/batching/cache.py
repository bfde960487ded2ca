"""One replica's KV cache, kept in extents of blocks so that nothing costs per block.

A request releases its blocks last first, so a block is always evicted before the blocks that lead
to it. What a replica has of a segment is therefore a prefix, and three depths describe it:

    start <= held <= cached <= stored

Blocks up to `held` are in use, those up to `cached` wait in the device's LRU, and those up to
`stored` in the host's. Depths count the server's blocks from the start of the prompt.
"""

from collections import deque

from msgspec import Struct


class Segment(Struct, eq=False):
    """A segment of the prefix tree, across the cluster."""

    start: int
    seen: int
    """The depth to which any replica has ever computed it."""
    copies: "dict[int, Copy]"
    first_sent: tuple[tuple[int, int], ...] = ()
    """For a router that remembers its choices: rising depths, each with the first replica to be sent so much."""


class Copy(Struct, eq=False):
    """What one replica has of a segment."""

    segment: Segment
    held: int
    cached: int
    stored: int
    holders: list[int]
    """The depth to which each request holds it."""
    device_extents: "list[Extent]"
    host_extents: "list[Extent]"
    """Like `device_extents`, its entries in an LRU, deepest first."""


class Extent(Struct, eq=False):
    """Blocks `low` to `high` of a copy, which entered an LRU together. Eviction lowers `high`; a hit raises `low`."""

    copy: Copy | None
    """None for blocks that nothing can hit again."""
    low: int
    high: int


BlockPath = list[tuple[Segment, int]]
"""A prompt's segments, each with the depth to which the prompt follows it."""


class Lease(Struct, eq=False):
    """A request's hold on the leading blocks of its path."""

    path: BlockPath
    depth: int = 0


class BlockCache:
    def __init__(self, replica: int, device_blocks: int, host_blocks: int) -> None:
        self.free = device_blocks
        self.evictable = 0
        self.host_used = 0
        self._replica = replica
        self._host_blocks = host_blocks
        self._device_lru: deque[Extent] = deque()
        self._host_lru: deque[Extent] = deque()

    def lookup(self, path: BlockPath) -> tuple[int, int, int]:
        """How far along a path blocks are held, on the device, and on the device or the host."""
        held = cached = stored = 0
        for segment, end in path:
            copy = segment.copies.get(self._replica)
            if copy is None:
                break
            start = segment.start
            if held == start:
                held = copy.held if copy.held < end else end
            if cached == start:
                cached = copy.cached if copy.cached < end else end
            if copy.stored < end:
                return held, cached, copy.stored
            stored = end
        return held, cached, stored

    def hold(self, lease: Lease, depth: int) -> int:
        """Extend a lease as far towards `depth` as its path goes. Returns how many blocks the device had."""
        present = 0
        reached = lease.depth
        for segment, end in lease.path:
            if reached >= depth:
                break
            if end <= reached:
                continue
            if end > depth:
                end = depth
            start = segment.start
            copy = segment.copies.get(self._replica)
            if copy is None:
                segment.copies[self._replica] = Copy(segment, end, end, end, [end], [], [])
            else:
                if reached > start:
                    copy.holders.remove(reached)
                copy.holders.append(end)
                present += (copy.cached if copy.cached < end else end) - reached
                if end > copy.held:
                    self._take(copy, end)
            if end > segment.seen:
                segment.seen = end
            reached = end
        lease.depth = reached
        return present

    def publish(self, lease: Lease, depth: int) -> None:
        """Like `hold`, for blocks that the request has computed. One that was already cached frees the new one."""
        if depth > lease.depth:
            duplicates = self.hold(lease, depth)
            self.free += duplicates

    def _take(self, copy: Copy, depth: int) -> None:
        if copy.cached > copy.held:
            self.evictable -= (depth if depth < copy.cached else copy.cached) - copy.held
            _remove_below(copy.device_extents, depth)
        copy.held = depth
        if depth > copy.cached:
            if copy.stored > copy.cached:
                self.host_used -= min(depth, copy.stored) - copy.cached
                _remove_below(copy.host_extents, depth)
            copy.cached = depth
            if depth > copy.stored:
                copy.stored = depth

    def release(self, lease: Lease, dead_blocks: int, partial_blocks: int) -> None:
        """Give back a request's blocks. `dead_blocks` are whole ones beyond the lease."""
        self.free += partial_blocks
        if dead_blocks:
            self._device_lru.append(Extent(None, 0, dead_blocks))
            self.evictable += dead_blocks
        depth, lease.depth = lease.depth, 0
        for segment, _ in reversed(lease.path):
            if segment.start >= depth:
                continue
            copy = segment.copies[self._replica]
            holders = copy.holders
            assert segment.start < depth <= copy.held <= copy.cached <= copy.stored, "a held block is never evicted"
            holders.remove(depth)
            if depth == copy.held and depth not in holders:
                copy.held = max(holders) if holders else segment.start
                extent = Extent(copy, copy.held, depth)
                copy.device_extents.append(extent)
                self._device_lru.append(extent)
                self.evictable += depth - copy.held
            depth = segment.start

    def allocate(self, blocks: int) -> None:
        """Take free blocks, then evict from the old end. The caller has checked that they suffice."""
        assert blocks <= self.free + self.evictable, "the scheduler checks for room first"
        self.free -= blocks
        if self.free < 0:
            self._evict(-self.free)
            self.evictable += self.free
            self.free = 0

    def _evict(self, blocks: int) -> None:
        lru = self._device_lru
        while blocks:
            extent = lru[0]
            top, copy = extent.high, extent.copy
            if top - extent.low <= blocks:
                extent.high = lru.popleft().low
                if extent.high == top:
                    continue
            else:
                extent.high -= blocks
            blocks -= top - extent.high
            if copy:
                copy.cached = extent.high
            if self._host_blocks:
                self._offload(copy, extent.high, top)
            elif copy:
                self._forget_above(copy, extent.high)

    def _offload(self, copy: Copy | None, low: int, high: int) -> None:
        lru = self._host_lru
        if lru and (young := lru[-1]).copy is copy and young.high > young.low == high:
            young.low = low
        else:
            lru.append(Extent(copy, low, high))
            if copy:
                copy.host_extents.append(lru[-1])
        self.host_used += high - low
        while self.host_used > self._host_blocks:
            extent = lru[0]
            if dropped := min(extent.high - extent.low, self.host_used - self._host_blocks):
                extent.high -= dropped
                self.host_used -= dropped
                if extent.copy:
                    self._forget_above(extent.copy, extent.high)
            if extent.high == extent.low:
                lru.popleft()

    def _forget_above(self, copy: Copy, depth: int) -> None:
        copy.stored = depth
        if depth == copy.segment.start:
            del copy.segment.copies[self._replica]
            copy.device_extents.clear()  # Runs and copies point at each other.
            copy.host_extents.clear()


def _remove_below(extents: list[Extent], depth: int) -> None:
    """Emptied extents stay in their LRU until eviction reaches them."""
    while extents and (extent := extents[-1]).low < depth:
        if extent.high > depth:
            extent.low = depth
            return
        extent.low = extents.pop().high
