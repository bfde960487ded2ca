"""One replica's scheduler.

Running requests are the decoders and at most one more, the newest, whose prefill is under way: a
prefill that does not finish uses up the step's budget, so nothing is admitted behind it.

While that batch stays the same, step times form an arithmetic series. The replica therefore plans a
*stretch* of steps up to the next finish or block shortage, and sets one timer. The first step's
blocks are taken at once and the others' when someone looks (`catch_up`). An arrival cuts the
stretch at the end of the step in progress.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable

from simpy import Event

from sim.batching.cache import BlockCache, Segment
from sim.batching.decoders import Decoders
from sim.batching.sequence import Sequence
from sim.batching.step_time import FS_PER_NS, StepCosts, steps_within
from sim.clock import STEP_END, STEP_START, Clock, cancel
from sim.config import Batching


class Replica:
    def __init__(
        self,
        number: int,
        config: Batching,
        clock: Clock,
        on_first_admission: Callable[["Replica", Sequence, int, int], None],
        on_finish: Callable[["Replica", Sequence, int], None],
        prefilling: dict["Replica", None],
    ) -> None:
        self.number = number
        self.cache = BlockCache(number, config.kv_blocks, config.host_blocks)
        self.waiting: deque[Sequence] = deque()
        self._config = config
        self._block_tokens = config.block_tokens
        self._costs = StepCosts(config)
        self._clock = clock
        self._end_phase = STEP_END + number
        self._on_first_admission = on_first_admission
        self._on_finish = on_finish
        self._prefilling = prefilling  # The cluster's replicas whose caches grow between events.
        self._decoders = Decoders(config.block_tokens)
        self._partial: Sequence | None = None
        self._emitting: list[Sequence] = []  # Computed to their length in this step.
        self._idle = True
        # The stretch under way.
        self._start_fs = self._first_fs = self._growth_fs = self._end_fs = self._end_ns = 0
        self._steps = self._applied = self._chunk_tokens = 0
        self._timer: Event
        # The work of the step being planned.
        self._budget = self._prompt_tokens = self._extra_fs = 0
        self._emits_without_prompt = False

    def submit(self, sequence: Sequence, now_ns: int) -> None:
        sequence.replica = self
        self.waiting.append(sequence)
        if self._idle:
            self._idle = False
            self._start_fs = now_ns * FS_PER_NS
            self._clock.call_at(now_ns, STEP_START + self.number, self._start_stretch, now_ns)
        elif self._applied < self._steps and len(self.waiting) == 1 and not self._chunk_tokens:
            # A step that ends at this very instant is the last before the arrival.
            steps = max(self._applied, self._steps_done_by(now_ns - 1) + 1)
            if steps < self._steps:
                self._steps = steps
                cancel(self._timer)
                self._set_timer()

    def catch_up(self, now_ns: int) -> None:
        """Take the blocks of every step that started before now."""
        if self._applied < self._steps:
            steps = min(self._steps, self._steps_done_by(now_ns - 1) + 1) - self._applied
            if steps > 0:
                self._apply(steps)

    def steps_ended_by(self, now_ns: int) -> int:
        done = min(self._steps, self._steps_done_by(now_ns)) if self._steps else 0
        return self._decoders.step - self._applied + done

    def stamp_progress(self, now_ns: int) -> None:
        done = min(self._steps, self._steps_done_by(now_ns))
        last_step_end_ns = -(-self._end_of_fs(done) // FS_PER_NS)
        decoders = self._decoders.in_admission_order()
        for sequence in decoders:
            sequence.release.record.last_token_perf_ns = last_step_end_ns
        for sequence in (*decoders, *self._emitting, *self.waiting, *filter(None, [self._partial])):
            sequence.release.record.streamed_tokens = sequence.tokens_by(now_ns) or None

    def _end_of_fs(self, steps: int) -> int:
        return self._start_fs + steps * self._first_fs + self._growth_fs * (steps * (steps - 1) // 2)

    def _steps_done_by(self, at_ns: int) -> int:
        span_fs = at_ns * FS_PER_NS - self._start_fs
        return steps_within(self._first_fs, self._growth_fs, span_fs) if span_fs > 0 and self._first_fs else 0

    def _start_stretch(self, now_ns: int) -> None:
        decoders, cache, costs = self._decoders, self.cache, self._costs
        self._prompt_tokens = self._extra_fs = self._chunk_tokens = 0
        self._emits_without_prompt = preempted = False
        if decoders.count:
            blocks = decoders.blocks_for(1)
            if blocks > cache.free + cache.evictable:
                self._preempt_for_decoders(now_ns)
                preempted = True
            elif blocks:
                cache.allocate(blocks)
        count = decoders.count
        self._budget = self._config.max_batched_tokens - count
        if self._partial and not self._continue_partial(self._partial, now_ns):
            preempted = True
        if self.waiting and not preempted:
            self._admit(now_ns)
        tokens = self._config.max_batched_tokens - self._budget
        first_fs = costs.base_fs + costs.token_fs * tokens + self._extra_fs
        if self._prompt_tokens:
            first_fs += costs.prefill_fs
        if count or self._emits_without_prompt:
            first_fs += costs.decode_fs + costs.context_fs * decoders.total_length()
        self._first_fs, self._growth_fs = first_fs, costs.context_fs * count
        decoders.step += 1
        self._applied = self._steps = 1
        if not (preempted or self._emitting):
            self._steps += self._repeats(tokens - count)
        self._set_timer()

    def _repeats(self, chunk_tokens: int) -> int:
        """How many more steps are like the one just planned."""
        decoders, partial, costs = self._decoders, self._partial, self._costs
        steps, available = decoders.finish_step - decoders.step, self.cache.free + self.cache.evictable
        if partial is None:
            if decoders.count * (steps // self._block_tokens + 1) <= available:  # A bound that nearly always holds.
                return steps
        elif self._extra_fs == costs.attention_fs * chunk_tokens * partial.computed:  # Nothing was restored.
            steps = min(steps, (partial.prompt_length - 1 - partial.computed) // chunk_tokens)
            if steps <= 0:
                return 0
            self._chunk_tokens = chunk_tokens
            self._growth_fs += costs.attention_fs * chunk_tokens * chunk_tokens
            self._prefilling[self] = None
        else:
            return 0
        if self._blocks_for(steps) <= available:
            return steps
        return bisect_right(range(steps), available, key=self._blocks_for) - 1

    def _blocks_for(self, steps: int) -> int:
        blocks = self._decoders.blocks_for(steps)
        return blocks + self._new_blocks(self._partial, steps * self._chunk_tokens) if self._partial else blocks

    def _new_blocks(self, sequence: Sequence, tokens: int) -> int:
        return -sequence.computed // self._block_tokens - -(sequence.computed + tokens) // self._block_tokens

    def _apply(self, steps: int) -> None:
        if blocks := self._decoders.blocks_for(steps):
            self.cache.allocate(blocks)
        if self._partial:
            self._compute(self._partial, steps * self._chunk_tokens)
        self._decoders.step += steps
        self._applied += steps

    def _compute(self, sequence: Sequence, tokens: int) -> None:
        cache = self.cache
        cache.allocate(self._new_blocks(sequence, tokens))
        sequence.computed += tokens
        # A block that was computed although it is cached is shared, which frees the new one.
        duplicates = cache.hold(sequence.lease, sequence.computed // self._block_tokens)
        cache.free += duplicates

    def _schedule_chunk(self, sequence: Sequence) -> None:
        before = sequence.computed
        tokens = min(sequence.length - before, self._budget)
        self._budget -= tokens
        self._compute(sequence, tokens)
        prompt_tokens = min(tokens, sequence.prompt_length - before)
        if prompt_tokens > 0:
            self._prompt_tokens += prompt_tokens
            self._extra_fs += self._costs.attention_fs * prompt_tokens * (before + prompt_tokens)
        if sequence.computed < sequence.length:
            self._partial = sequence
            return
        self._partial = None
        self._emitting.append(sequence)
        if prompt_tokens <= 0:
            self._emits_without_prompt = True
            self._extra_fs += self._costs.context_fs * sequence.length

    def _continue_partial(self, partial: Sequence, now_ns: int) -> bool:
        blocks = self._new_blocks(partial, min(partial.length - partial.computed, self._budget))
        if blocks > self.cache.free + self.cache.evictable:
            self._preempt_newest(now_ns)
            return False
        self._schedule_chunk(partial)
        return True

    def _admit(self, now_ns: int) -> None:
        cache, waiting, block_tokens = self.cache, self.waiting, self._block_tokens
        slots = self._config.max_sequences - self._decoders.count - len(self._emitting)
        while waiting and self._budget and slots:
            sequence = waiting[0]
            held, cached, stored = cache.lookup(sequence.lease.path)
            most = (sequence.length - 1) // block_tokens
            if stored > most:
                held, cached, stored = min(held, most), min(cached, most), most
            if most + 1 - held > cache.free + cache.evictable:
                return
            waiting.popleft()
            slots -= 1
            sequence.queued_ns += now_ns - sequence.queued_at_ns
            if not sequence.preemptions:
                self._on_first_admission(self, sequence, cached, stored)
            elif sequence.length > sequence.prompt_length:
                sequence.requeued_ns += now_ns - sequence.queued_at_ns
            if stored:
                cache.hold(sequence.lease, stored)
            if stored > cached:
                cache.allocate(stored - cached)
                self._extra_fs += self._costs.restore_block_fs * (stored - cached)
            sequence.computed = stored * block_tokens
            self._schedule_chunk(sequence)

    def _preempt_for_decoders(self, now_ns: int) -> None:
        cache, step = self.cache, self._decoders.step
        for sequence in self._decoders.in_admission_order():
            if sequence.step_offset is None or (sequence.step_offset + step) % self._block_tokens:
                continue
            while sequence.step_offset is not None and not cache.free + cache.evictable:
                self._preempt_newest(now_ns)
            if sequence.step_offset is not None:
                cache.allocate(1)

    def _preempt_newest(self, now_ns: int) -> None:
        sequence = self._partial or self._decoders.pop_newest()
        if sequence is not self._partial:
            sequence.release.record.last_token_perf_ns = now_ns
        self._partial = None
        # Its own whole blocks join its path, so that it can hit them when it comes back.
        path, whole = sequence.lease.path, sequence.computed // self._block_tokens
        shared = sequence.prompt_length // self._block_tokens
        if whole > (path[-1][1] if path else 0):
            private = path.pop()[0] if path and path[-1][1] > shared else Segment(shared, shared, {})
            path.append((private, whole))
            self.cache.hold(sequence.lease, whole)
        self._release(sequence)
        sequence.computed, sequence.queued_at_ns = 0, now_ns
        sequence.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence: Sequence) -> None:
        whole, rest = divmod(sequence.computed, self._block_tokens)
        self.cache.release(sequence.lease, whole - sequence.lease.depth, rest > 0)

    def _set_timer(self) -> None:
        self._end_fs = self._end_of_fs(self._steps)
        self._end_ns = -(-self._end_fs // FS_PER_NS)
        self._timer = self._clock.call_at(self._end_ns, self._end_phase, self._end_stretch)

    def _end_stretch(self, _: object) -> None:
        decoders, now_ns = self._decoders, self._end_ns
        if self._applied < self._steps:
            self._apply(self._steps - self._applied)
        if self._chunk_tokens:
            del self._prefilling[self]
        self._start_fs, self._steps, self._applied = self._end_fs, 0, 0
        while decoders.finish_step == decoders.step:
            self._release(finished := decoders.pop_finished())
            self._on_finish(self, finished, now_ns)
        if self._emitting:
            self._emit(now_ns)
        if not (decoders.count or self._partial or self.waiting):
            self._idle = True
        elif self._clock.peek() > now_ns:  # Nothing else happens at this instant, so spare an event.
            self._start_stretch(now_ns)
        else:
            self._clock.call_at(now_ns, STEP_START + self.number, self._start_stretch, now_ns)

    def _emit(self, now_ns: int) -> None:
        for sequence in self._emitting:
            if sequence.length == sequence.prompt_length < sequence.final_length:
                sequence.release.record.first_token_perf_ns = now_ns
            sequence.length += 1
            if sequence.length < sequence.final_length:
                self._decoders.add(sequence)
            else:
                self._release(sequence)
                self._on_finish(self, sequence, now_ns)
        self._emitting.clear()
