"""The requests of a replica that emit one token in every step.

They advance together, so one step counter stands for all of their lengths, and questions about
any number of future steps have closed answers.
"""

from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush

from sim.batching.sequence import Sequence

NO_STEP = 2**62


class Decoders:
    def __init__(self, block_tokens: int) -> None:
        self.count = 0
        self.step = 0
        """How many steps have been applied."""
        self.finish_step = NO_STEP
        """The step count at which the next one is done."""
        self._offset_sum = 0
        self._block_tokens = block_tokens
        self._phases: list[int] = []  # Each takes a block in the steps equal to its phase, modulo the block size.
        self._by_last_step: list[tuple[int, int, Sequence]] = []
        self._by_admission: dict[Sequence, None] = {}
        self._admissions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.step_offset = offset = sequence.computed - self.step
        self.count += 1
        self._admissions += 1
        self._offset_sum += offset
        insort(self._phases, -offset % self._block_tokens)
        self._by_admission[sequence] = None
        heappush(self._by_last_step, (sequence.final_length - 1 - offset, self._admissions, sequence))
        self.finish_step = self._by_last_step[0][0]

    def pop_finished(self) -> Sequence:
        return self._remove(heappop(self._by_last_step)[2])

    def pop_newest(self) -> Sequence:
        sequence = next(reversed(self._by_admission))
        self._by_last_step = [entry for entry in self._by_last_step if entry[2] is not sequence]
        heapify(self._by_last_step)
        return self._remove(sequence)

    def _remove(self, sequence: Sequence) -> Sequence:
        offset = sequence.step_offset
        assert offset is not None
        self.count -= 1
        self._offset_sum -= offset
        del self._phases[bisect_left(self._phases, -offset % self._block_tokens)]
        del self._by_admission[sequence]
        self.finish_step = self._by_last_step[0][0] if self.count else NO_STEP
        sequence.step_offset, sequence.computed = None, offset + self.step
        sequence.length = sequence.computed + 1
        return sequence

    def in_admission_order(self) -> list[Sequence]:
        return list(self._by_admission)

    def total_length(self) -> int:
        return self._offset_sum + self.count * (self.step + 1)

    def blocks_for(self, steps: int) -> int:
        """The new blocks that the next steps need."""
        phases, size = self._phases, self._block_tokens
        start = self.step % size
        end = start + steps
        if end <= size:
            return bisect_left(phases, end) - bisect_left(phases, start)
        return end // size * self.count + bisect_left(phases, end % size) - bisect_left(phases, start)
