"""The requests of a replica that emit tokens in every step.

They advance together, so one position stands for all of their lengths, and questions about
any number of future steps have closed answers.
"""

from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush

from sim.batching.costs import PER_MILLE, Work
from sim.batching.request import ServedRequest
from sim.config import Speculation

NO_POSITION = 2**62


class Decoders:
    """Each emits one token in a step."""

    def __init__(self, block_tokens: int) -> None:
        self.count = 0
        self.width = 1
        """The tokens that a step computes for each."""
        self.position = 0
        """The tokens that one would have emitted, had it been there from the start."""
        self.finish_position = NO_POSITION
        """The position at which the next one is done."""
        self._offset_sum = 0
        self._block_tokens = block_tokens
        self._phases: list[int] = []  # Each takes a block at the positions equal to its phase, modulo the block size.
        self._by_last_position: list[tuple[int, int, ServedRequest]] = []
        self._by_admission: dict[ServedRequest, None] = {}

    def add(self, request: ServedRequest) -> None:
        request.decode_offset = offset = request.computed - self.position
        self.count += 1
        self._offset_sum += offset
        insort(self._phases, -offset % self._block_tokens)
        self._by_admission[request] = None
        heappush(self._by_last_position, (request.final_length - 1 - offset, request.admission, request))
        self.finish_position = self._by_last_position[0][0]

    def pop_finished(self) -> ServedRequest:
        return self._remove(heappop(self._by_last_position)[2])

    def newest(self) -> ServedRequest:
        return next(reversed(self._by_admission))

    def remove(self, request: ServedRequest) -> None:
        self._by_last_position = [entry for entry in self._by_last_position if entry[2] is not request]
        heapify(self._by_last_position)
        self._remove(request)

    def _remove(self, request: ServedRequest) -> ServedRequest:
        offset = request.decode_offset
        assert offset is not None
        self.count -= 1
        self._offset_sum -= offset
        del self._phases[bisect_left(self._phases, -offset % self._block_tokens)]
        del self._by_admission[request]
        self.finish_position = self._by_last_position[0][0] if self.count else NO_POSITION
        request.decode_offset, request.computed = None, offset + self.position
        request.length = request.computed + 1
        return request

    def in_admission_order(self) -> list[ServedRequest]:
        return list(self._by_admission)

    def run(self, work: Work) -> None:
        """Makes them the start of a step's work, and takes that step."""
        self.position += 1
        work.tokens = work.decoding = work.context_growth = self.count
        work.context = self._offset_sum + self.count * self.position

    def advance(self, steps: int) -> None:
        self.position += steps

    def tokens_in(self, steps: int) -> int:
        """What each emits in the next steps. For steps already taken, both numbers are negative."""
        return steps

    def steps_until_one_ends(self) -> int:
        return self.finish_position - self.position

    def blocks_for(self, steps: int) -> int:
        """The new blocks that the next steps need."""
        phases, size = self._phases, self._block_tokens
        start = self.position % size
        end = start + steps
        if end <= size:
            return bisect_left(phases, end) - bisect_left(phases, start)
        return end // size * self.count + bisect_left(phases, end % size) - bisect_left(phases, start)

    def blocks_for_one(self, offset: int) -> int:
        """The new blocks that the next step needs for the request with this offset."""
        computed = offset + self.position
        return -computed // self._block_tokens - -(computed + self.tokens_in(1)) // self._block_tokens


class SpeculativeDecoders(Decoders):
    """Each has a draft checked in a step. After n steps, floor(n x the mean rate) tokens have come.

    Random acceptance would give each request a position of its own, and make the cost follow steps.
    """

    def __init__(self, block_tokens: int, speculation: Speculation) -> None:
        super().__init__(block_tokens)
        self.width = 1 + speculation.draft_tokens
        self._rate_per_mille = round(PER_MILLE * speculation.tokens_per_step)
        self._carry_per_mille = 0

    def run(self, work: Work) -> None:
        count = work.decoding = work.context_growth = self.count
        work.tokens = count * self.width
        work.context = self._offset_sum + count * (self.position + 1)
        work.drafting = count * self._carry_per_mille, count * (self._rate_per_mille - PER_MILLE)
        self.advance(1)

    def advance(self, steps: int) -> None:
        tokens, self._carry_per_mille = divmod(self._carry_per_mille + steps * self._rate_per_mille, PER_MILLE)
        self.position += tokens

    def tokens_in(self, steps: int) -> int:
        return (self._carry_per_mille + steps * self._rate_per_mille) // PER_MILLE

    def steps_until_one_ends(self) -> int:
        short_per_mille = (self.finish_position - self.position) * PER_MILLE - self._carry_per_mille
        return max(0, -(-short_per_mille // self._rate_per_mille))

    def blocks_for(self, steps: int) -> int:
        return super().blocks_for(self.tokens_in(steps))


def new_decoders(block_tokens: int, speculation: Speculation) -> Decoders:
    return SpeculativeDecoders(block_tokens, speculation) if speculation.draft_tokens else Decoders(block_tokens)
