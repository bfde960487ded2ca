"""The order in which a replica admits its waiting requests."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable
from numbers import Real
from operator import attrgetter

from graphcore.engine import Release
from graphcore.errors import InputError
from sim.batching.arrival import Arrival, arrival_of, priorities
from sim.batching.request import Rank, ServedRequest
from sim.config import QueueName

Ranker = Callable[[Release, int], Rank]
"""From a request and the nanoseconds since the start of the run to its rank. The lowest goes first."""
CustomOrder = Callable[[Arrival], float | Rank]

_RANK = attrgetter("rank")


class RankedQueue(deque[ServedRequest]):
    """Sorted by rank. Among equals an arrival goes last and a preempted request first, as in a plain queue."""

    def append(self, request: ServedRequest) -> None:
        self.insert(bisect_right(self, request.rank, key=_RANK), request)

    def appendleft(self, request: ServedRequest) -> None:
        self.insert(bisect_left(self, request.rank, key=_RANK), request)


def _by_priority(release: Release, _: int) -> Rank:
    strict, plain = priorities(release.request)
    return -strict, -plain


def _by_prompt_length(release: Release, _: int) -> Rank:
    return (release.request.input_length,)


def custom_ranker(order: CustomOrder) -> Ranker:
    def rank(release: Release, elapsed_ns: int) -> Rank:
        given = order(arrival_of(release, elapsed_ns))
        parts = given if isinstance(given, tuple) else (given,)
        if not all(isinstance(part, Real) and part == part for part in parts):  # NaN has no place in an order.
            raise InputError(
                f"The queue function gave {given!r} for request {release.request.id!r}. "
                "Return a number, or a tuple of numbers: the lowest goes first."
            )
        return parts

    return rank


RANKERS: dict[QueueName, Ranker | None] = {
    "first-come": None,
    "priority": _by_priority,
    "shortest-first": _by_prompt_length,
}
