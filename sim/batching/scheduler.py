"""A replica's requests and blocks, and the moves that a policy makes with them. It knows nothing of durations.

Running requests are the decoders and at most one more, the newest, whose prefill is under way: a
prefill that does not finish uses up the step's budget, so nothing is admitted behind it.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable
from math import ceil
from operator import attrgetter, itemgetter

from sim.batching.cache import BlockCache, Segment
from sim.batching.costs import Work
from sim.batching.decoders import Decoders
from sim.batching.queues import RankedQueue
from sim.batching.request import ServedRequest
from sim.config import Pool

OnFirstAdmission = Callable[[int, ServedRequest, int, int], None]
"""Takes the replica's number, the request, and how many of its blocks are on the device, and on it or the host."""


class Scheduler(ABC):
    def __init__(
        self, number: int, config: Pool, decoders: Decoders, on_first_admission: OnFirstAdmission, *, is_ranked: bool
    ) -> None:
        # The host has a copy of all that is on the device, so only the rest of it adds to the cache.
        self.cache = BlockCache(number, config.kv_blocks, max(0, config.host_blocks - config.kv_blocks))
        self.decoders = decoders
        self.waiting: deque[ServedRequest] = RankedQueue() if is_ranked else deque()
        self.is_ranked = is_ranked
        """Whether an arrival can pass those that wait."""
        self.restoring: deque[tuple[int, ServedRequest]] = deque()
        """Those whose blocks are on their way from the host or a prefill replica, each after the time of arrival."""
        self.partial: ServedRequest | None = None
        self.emitting: list[ServedRequest] = []
        """Those that the planned step computes to their length."""
        self.finishing: list[ServedRequest] = []
        """Those whose last step is planned. They keep their slots and blocks until it ends."""
        self.work = Work()
        self.decoders_run = False
        """Whether the decoders take part in the planned step."""
        self.chunk_tokens = 0
        """What `partial` computes in each repeat of the planned step."""
        self.decoded_ns = 0
        """When the last step that the decoders took part in ends."""
        self.preempted = False
        self._number, self._on_first_admission = number, on_first_admission
        self._block_tokens, self._max_sequences = config.block_tokens, config.max_sequences
        self._max_batched_tokens = config.max_batched_tokens
        # A gigabyte a second is a byte a nanosecond.
        self._restore_block_ns = config.block_tokens * config.kv_bytes_per_token / config.host_gb_per_s
        self._link_free_ns = self._admissions = self._budget = 0

    @abstractmethod
    def _choose(self, now_ns: int) -> None:
        """The policy: calls `_decode` and `_prefill` in its order."""

    def plan(self, now_ns: int) -> Work:
        """Chooses the next step, and takes its blocks."""
        work = self.work
        work.tokens = work.prompt_tokens = work.attention = work.later_pairs = work.decoding = work.context = 0
        work.attention_growth = work.context_growth = self.chunk_tokens = 0
        self.decoders_run = self.preempted = False
        work.drafting = None
        self._choose(now_ns)
        return work

    def repeats(self) -> int:
        """How many more steps would be like the one just planned, if nothing arrived. 0 is always correct."""
        if self.preempted or self.emitting:
            return 0
        decoders, partial, work = self.decoders, self.partial, self.work
        steps, available = decoders.steps_until_one_ends(), self.cache.free + self.cache.evictable
        if partial is None:
            if decoders.count * (steps * decoders.width // self._block_tokens + 1) <= available:  # Nearly always.
                return steps
        elif chunk_tokens := work.tokens - work.decoding * decoders.width:  # Drafts can use up the budget.
            chunks = (partial.prompt_length - 1 - partial.computed) // chunk_tokens
            steps = min(steps, chunks) if self.decoders_run else chunks
            if steps <= 0:
                return 0
            self.chunk_tokens, work.attention_growth = chunk_tokens, chunk_tokens * chunk_tokens
        if self._blocks_for(steps) <= available:
            return steps
        return bisect_right(range(steps), available, key=self._blocks_for) - 1

    def repeat(self, steps: int) -> None:
        """Takes the blocks of this many more steps like the planned one."""
        if self.decoders_run:
            if blocks := self.decoders.blocks_for(steps):
                self.cache.allocate(blocks)
            self.decoders.advance(steps)
        if self.partial:
            self._compute(self.partial, steps * self.chunk_tokens)

    def emit(self, end_ns: int) -> None:
        """Gives out the tokens of the last planned step, which ends at this time."""
        decoders = self.decoders
        if self.decoders_run:
            self.decoded_ns = end_ns
            while decoders.finish_position <= decoders.position:
                self.finishing.append(request := decoders.pop_finished())
                request.emitted_ns = end_ns
            if self.work.drafting:  # Requests of different lengths can then end in one step.
                self.finishing.sort(key=attrgetter("admission"))
        if self.emitting:
            for request in self.emitting:
                if request.length == request.prompt_length < request.final_length:
                    request.release.record.first_token_perf_ns = end_ns
                    if request.booking:
                        request.booking.first_token_at(end_ns)
                request.length = request.joined_length = request.length + 1
                request.emitted_ns = end_ns
                if request.length < request.final_length:
                    decoders.add(request)
                else:
                    self.finishing.append(request)
            self.emitting.clear()

    def release(self, request: ServedRequest) -> None:
        """Gives back a request's blocks. Those of its reply become hits, if the next turn repeats it."""
        whole, rest = divmod(request.computed, self._block_tokens)
        if request.shared_length > request.prompt_length and whole > request.lease.depth:
            self._take_reply_path(request)
            self.cache.publish(request.lease, whole)
        self.cache.release(request.lease, whole - request.lease.depth, rest > 0)
        request.computed = 0

    def drop(self, request: ServedRequest, now_ns: int) -> bool:
        """Takes out a request between two steps. Returns whether it was waiting or running."""
        if request.decode_offset is not None:
            self.decoders.remove(request)
        elif request is self.partial:
            self.partial = None
        elif entry := next((entry for entry in self.restoring if entry[1] is request), None):
            self.restoring.remove(entry)
            self.cache.free += request.reserved_blocks
        elif request in self.waiting:
            self.waiting.remove(request)
            if request.source:
                request.source.release_at(now_ns)
        else:
            return False
        self.release(request)
        return True

    def _decode(self, now_ns: int) -> None:
        decoders, cache = self.decoders, self.cache
        blocks = decoders.blocks_for(1)
        if blocks > cache.free + cache.evictable:
            self._preempt_for_decoders(now_ns)
        elif blocks:
            cache.allocate(blocks)
        if decoders.count:
            self.decoders_run = True
            decoders.run(self.work)

    def _prefill(self, budget: int, now_ns: int) -> None:
        """Spends the budget on the prefill under way, then on restored requests, then on the queue."""
        self._budget, partial, restoring = budget, self.partial, self.restoring
        if partial:
            blocks = self._new_blocks(partial, min(partial.length - partial.computed, budget))
            if blocks > self.cache.free + self.cache.evictable:
                self._preempt_newest(now_ns)
            else:
                self._schedule_chunk(partial)
        if self.preempted:
            return
        while restoring and restoring[0][0] <= now_ns and self._budget:
            request = restoring.popleft()[1]
            self.cache.free += request.reserved_blocks
            self._start(request, now_ns)
        if self.waiting:
            self._admit(now_ns)

    def _admit(self, now_ns: int) -> None:
        cache, waiting, block_tokens = self.cache, self.waiting, self._block_tokens
        taken = self.decoders.count + len(self.emitting) + len(self.finishing) + len(self.restoring)
        while waiting and self._budget and taken < self._max_sequences:
            request = waiting[0]
            held, cached, stored = cache.lookup(request.lease.path)
            most = (request.length - 1) // block_tokens
            if stored > most:
                held, cached, stored = min(held, most), min(cached, most), most
            if most + 1 - held > cache.free + cache.evictable:
                return
            waiting.popleft()
            taken += 1
            if not (request.preemptions or request.source):
                self._on_first_admission(self._number, request, cached, stored)
            if stored:
                cache.hold(request.lease, stored)
            request.computed = stored * block_tokens
            if stored == cached and not request.source:
                self._start(request, now_ns)
            else:
                self._await_blocks(request, stored - cached, most + 1 - stored, now_ns)

    def _await_blocks(self, request: ServedRequest, host_blocks: int, missing_blocks: int, now_ns: int) -> None:
        """It takes the blocks for its whole length now, or such requests could block one another."""
        request.reserved_blocks = missing_blocks
        self.cache.allocate(host_blocks + missing_blocks)
        ready_ns = now_ns
        if request.source:
            ready_ns = request.source.fetch(self._number, missing_blocks, now_ns)
            request.queued_at_ns += ready_ns - now_ns  # The transfer has a figure of its own.
        if host_blocks:
            self._link_free_ns = max(now_ns, self._link_free_ns) + ceil(host_blocks * self._restore_block_ns)
            ready_ns = max(ready_ns, self._link_free_ns)
        insort(self.restoring, (ready_ns, request), key=itemgetter(0))

    def _start(self, request: ServedRequest, now_ns: int) -> None:
        request.admission = self._admissions = self._admissions + 1
        request.queued_ns += now_ns - request.queued_at_ns
        if request.length > request.prompt_length:
            request.requeued_ns += now_ns - request.queued_at_ns
        if request.source:
            self._schedule_last_token(request)
        else:
            self._schedule_chunk(request)

    def _schedule_last_token(self, request: ServedRequest) -> None:
        """A transfer brings KV and no token, so the prompt's last token is computed again, as a decode."""
        work, request.source = self.work, None
        self._compute(request, request.length - request.computed)
        self._budget -= 1
        work.tokens += 1
        work.decoding += 1
        work.context += request.length
        self.emitting.append(request)

    def _schedule_chunk(self, request: ServedRequest) -> None:
        before, work = request.computed, self.work
        tokens = request.length - before
        if tokens > self._budget:
            tokens = self._budget
        self._budget -= tokens
        self._compute(request, tokens)
        work.tokens += tokens
        prompt_tokens = (
            request.computed if request.computed < request.prompt_length else request.prompt_length
        ) - before
        if prompt_tokens > 0:
            work.prompt_tokens += prompt_tokens
            work.attention += prompt_tokens * (before + prompt_tokens)
            work.later_pairs += prompt_tokens * (prompt_tokens - 1) // 2
        if request.computed < request.length:
            self.partial = request
            return
        self.partial = None
        self.emitting.append(request)
        if prompt_tokens <= 0:
            work.decoding += 1
            work.context += request.length

    def _compute(self, request: ServedRequest, tokens: int) -> None:
        self.cache.allocate(self._new_blocks(request, tokens))
        request.computed += tokens
        self.cache.publish(request.lease, request.computed // self._block_tokens)

    def _new_blocks(self, request: ServedRequest, tokens: int) -> int:
        return -request.computed // self._block_tokens - -(request.computed + tokens) // self._block_tokens

    def _blocks_for(self, steps: int) -> int:
        blocks = self.decoders.blocks_for(steps) if self.decoders_run else 0
        return blocks + self._new_blocks(self.partial, steps * self.chunk_tokens) if self.partial else blocks

    def _take_reply_path(self, request: ServedRequest) -> None:
        if request.reply_path:
            request.lease.path, request.reply_path = request.reply_path(), None

    def _preempt_for_decoders(self, now_ns: int) -> None:
        cache, decoders = self.cache, self.decoders
        for request in decoders.in_admission_order():
            if request.decode_offset is None or not (blocks := decoders.blocks_for_one(request.decode_offset)):
                continue
            while request.decode_offset is not None and blocks > cache.free + cache.evictable:
                self._preempt_newest(now_ns)
            if request.decode_offset is not None:
                cache.allocate(blocks)

    def _preempt_newest(self, now_ns: int) -> None:
        self.preempted = True
        request = self.partial or self.decoders.newest()
        holding = (other for other in self.finishing if other.computed and other.admission > request.admission)
        if finishing := max(holding, key=lambda other: other.admission, default=None):
            self.release(finishing)  # Its last token is already on its way, so it loses nothing.
            return
        if request is not self.partial:
            self.decoders.remove(request)
            is_decoding_now = self.decoded_ns > now_ns >= request.emitted_ns
            request.emitted_ns = max(request.emitted_ns, self.decoded_ns)
            whole, rest = divmod(request.computed, self._block_tokens)
            if is_decoding_now and not rest and whole > request.lease.depth:
                request.computed -= 1  # The running step fills its last block, too late for that to be cached.
        self.partial = None
        # Its own whole blocks join its path, so that it can hit them when it comes back.
        self._take_reply_path(request)
        path, whole = request.lease.path, request.computed // self._block_tokens
        if whole > (path[-1][1] if path else 0):
            shared = request.shared_length // self._block_tokens
            private = path.pop()[0] if path and path[-1][1] > shared else Segment(shared, shared, {})
            path.append((private, whole))
        self.cache.publish(request.lease, whole)
        self.release(request)
        request.queued_at_ns = now_ns
        request.preemptions += 1
        self.waiting.appendleft(request)
