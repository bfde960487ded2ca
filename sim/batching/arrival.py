"""A request as a user's router or queue order sees it."""

from msgspec.structs import astuple

from graphcore.engine import Release
from graphcore.graph import Request
from graphcore.units import NS_PER_S


class Arrival(Request, frozen=True, kw_only=True):
    """A `Request` at the moment that it reaches a router."""

    now_s: float
    """The simulated time, from the start of the run."""
    play_id: str
    lane: int | None
    priority: int
    """The trace's, or 0. Higher is more urgent."""


def arrival_of(release: Release, elapsed_ns: int) -> Arrival:
    request, record = release.request, release.record
    return Arrival(
        *astuple(request),
        now_s=elapsed_ns / NS_PER_S,
        play_id=record.play_id,
        lane=record.lane,
        priority=priorities(request)[1],
    )


def priorities(request: Request) -> tuple[int, int]:
    """The trace's `strict_priority` and `priority`."""
    carried = request.carried or {}
    strict, plain = carried.get("strict_priority"), carried.get("priority")
    return strict if isinstance(strict, int) else 0, plain if isinstance(plain, int) else 0
