"""Which replica gets a request."""

from collections.abc import Callable, Sequence
from itertools import count
from numbers import Integral

import attrs

from graphcore.errors import InputError
from graphcore.sticky import SessionHomes
from sim.batching.arrival import Arrival, arrival_of
from sim.batching.dynamo_router import DynamoRouter
from sim.batching.fleet import Fleet
from sim.batching.request import ServedRequest
from sim.batching.sglang_router import SglangRouter
from sim.config import Pool

Router = Callable[[ServedRequest, int], int]
"""From a request and the time to a replica's number."""


@attrs.define
class _Question:
    served: ServedRequest
    now_ns: int


@attrs.frozen
class ReplicaView:
    """What a custom router sees of one replica, at the moment of one dispatch."""

    index: int
    _fleet: Fleet = attrs.field(repr=False)
    _question: _Question = attrs.field(repr=False)

    @property
    def load(self) -> int:
        """Requests that are running or waiting."""
        return self._fleet.requests[self.index]

    @property
    def waiting(self) -> int:
        return self._fleet.replicas[self.index].waiting

    @property
    def load_tokens(self) -> int:
        """The prompt tokens of the requests that are running or waiting."""
        return self._fleet.prompt_tokens[self.index]

    @property
    def cached_tokens(self) -> int:
        """How much of this request's prompt the replica has, on its device or its host."""
        path, now_ns = self._question.served.lease.path, self._question.now_ns
        return self._fleet.lookup(self.index, path, now_ns)[2] * self._fleet.block_tokens

    @property
    def free_tokens(self) -> int:
        """The KV memory that no request holds. Cached blocks count, since they give way."""
        return self._fleet.free_blocks(self.index, self._question.now_ns) * self._fleet.block_tokens


CustomRouter = Callable[[Arrival, Sequence[ReplicaView]], int | ReplicaView]


def round_robin(config: Pool, fleet: Fleet) -> Router:
    turns = count()
    return lambda served, now_ns: next(turns) % config.replicas


def least_loaded(config: Pool, fleet: Fleet) -> Router:
    return lambda served, now_ns: fleet.requests.index(min(fleet.requests))


def sticky_sessions(config: Pool, fleet: Fleet) -> Router:
    homes = SessionHomes(config.replicas)
    fleet.on_forget.append(homes.forget)

    def route(served: ServedRequest, now_ns: int) -> int:
        record = served.release.record
        return homes.of(served.release.copy, record.play_id, record.session_id)

    return route


def prefix_aware(config: Pool, fleet: Fleet) -> Router:
    """The replica with the least of: load in prompt tokens, weighted, minus tokens cached."""
    weight, block_tokens, loads = config.prefix_load_weight, config.block_tokens, fleet.prompt_tokens

    def route(served: ServedRequest, now_ns: int) -> int:
        fleet.refresh_growth(now_ns)
        lightest = min(loads)
        best = (weight * lightest, lightest, loads.index(lightest))
        for segment, end in reversed(served.lease.path):
            if weight * lightest - end * block_tokens > best[0]:
                break
            # Stored depths are upper bounds, so only a replica that would win on its bound is brought up to date.
            hopes = [
                (weight * loads[number] - min(copy.stored, end) * block_tokens, loads[number], number)
                for number, copy in segment.copies.items()
            ]
            for hope in sorted(hopes):
                if hope >= best:
                    break
                _, load, number = hope
                blocks = fleet.lookup(number, served.lease.path, now_ns)[2]
                best = min(best, (weight * load - blocks * block_tokens, load, number))
        return best[2]

    return route


def custom(choose: CustomRouter, fleet: Fleet) -> Router:
    def route(served: ServedRequest, now_ns: int) -> int:
        question, request = _Question(served, now_ns), arrival_of(served.release, now_ns - fleet.origin_ns)
        choice = choose(request, [ReplicaView(number, fleet, question) for number in range(len(fleet.replicas))])
        number = choice.index if isinstance(choice, ReplicaView) else choice
        if not (isinstance(number, Integral) and 0 <= number < len(fleet.replicas)):
            raise InputError(
                f"The router chose {choice!r} for request {request.id!r}. "
                f"Return one of the replicas, or its index from 0 to {len(fleet.replicas) - 1}."
            )
        return int(number)

    return route


ROUTERS: dict[str, Callable[[Pool, Fleet], Router]] = {
    "round-robin": round_robin,
    "least-loaded": least_loaded,
    "session": sticky_sessions,
    "prefix": prefix_aware,
    "dynamo-kv": DynamoRouter,
    "sglang-cache-aware": SglangRouter,
}
