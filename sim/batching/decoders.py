"""The requests of a replica that emit one token in every step.

They advance together, so one step counter stands for all of their lengths, and questions about
any number of future steps have closed answers.
"""

from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush

from sim.batching.request import ServedRequest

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
        self._by_last_step: list[tuple[int, int, ServedRequest]] = []
        self._by_admission: dict[ServedRequest, None] = {}

    def add(self, request: ServedRequest) -> None:
        request.step_offset = offset = request.computed - self.step
        self.count += 1
        self._offset_sum += offset
        insort(self._phases, -offset % self._block_tokens)
        self._by_admission[request] = None
        heappush(self._by_last_step, (request.final_length - 1 - offset, request.admission, request))
        self.finish_step = self._by_last_step[0][0]

    def pop_finished(self) -> ServedRequest:
        return self._remove(heappop(self._by_last_step)[2])

    def newest(self) -> ServedRequest:
        return next(reversed(self._by_admission))

    def remove(self, request: ServedRequest) -> None:
        self._by_last_step = [entry for entry in self._by_last_step if entry[2] is not request]
        heapify(self._by_last_step)
        self._remove(request)

    def _remove(self, request: ServedRequest) -> ServedRequest:
        offset = request.step_offset
        assert offset is not None
        self.count -= 1
        self._offset_sum -= offset
        del self._phases[bisect_left(self._phases, -offset % self._block_tokens)]
        del self._by_admission[request]
        self.finish_step = self._by_last_step[0][0] if self.count else NO_STEP
        request.step_offset, request.computed = None, offset + self.step
        request.length = request.computed + 1
        return request

    def in_admission_order(self) -> list[ServedRequest]:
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
