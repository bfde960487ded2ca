"""The play queue and its lanes, apart from the engine so that several engines can share one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from graphcore.graph import Play
from graphcore.record import Gate
from graphcore.units import NS_PER_S

_FIRST_BACKOFF_NS, _LONGEST_BACKOFF_NS = NS_PER_S, 30 * NS_PER_S


class Admission(NamedTuple):
    play_number: int
    lane: int | None
    due_ns: int
    gated_by: str | None = None
    gate: Gate = "admission"


class Drained(NamedTuple):
    """A play whose requests are all over."""

    lane: int | None
    end_ns: int
    last_request_id: str
    retry_after_ns: int | None = None
    """The longest in its records, if the server turned any of its requests away."""


class PlaySource(Protocol):
    """Where an engine gets its plays."""

    def opening(self) -> Iterable[Admission]:
        """The plays whose deadlines are known at the origin."""

    def refill(self, drained: Drained) -> Admission | None:
        """Returns the play that takes the drained one's lane, if any."""

    def close(self) -> Iterable[int]:
        """Admit no more. Returns the numbers of the plays left waiting."""


class PlayQueue:
    def __init__(self, plays: Sequence[Play], origin_ns: int, lanes: int | None = None) -> None:
        self._plays = plays
        self._origin_ns = origin_ns
        self._lanes = lanes
        self._waiting = iter(range(len(plays)))
        self._next_backoff_ns: dict[int | None, int] = {}

    def opening(self) -> list[Admission]:
        if self._lanes is not None:
            first = zip(range(self._lanes), self._waiting, strict=False)
            return [Admission(number, lane, self._origin_ns) for lane, number in first]
        shift_ns = self._origin_ns - min(play.lead.not_before_ns for play in self._plays)
        return [Admission(n, None, self._plays[n].lead.not_before_ns + shift_ns) for n in self._waiting]

    def refill(self, drained: Drained) -> Admission | None:
        """A lane that was turned away waits. Otherwise a one-second outage would fail every play in the queue."""
        number, lane = next(self._waiting, None), drained.lane
        if number is None:
            return None
        backoff_ns = self._next_backoff_ns.pop(lane, _FIRST_BACKOFF_NS)
        if drained.retry_after_ns is None:
            return Admission(number, lane, drained.end_ns, drained.last_request_id)
        self._next_backoff_ns[lane] = min(2 * backoff_ns, _LONGEST_BACKOFF_NS)
        due_ns = drained.end_ns + (drained.retry_after_ns or backoff_ns)
        return Admission(number, lane, due_ns, drained.last_request_id, "backoff")

    def close(self) -> list[int]:
        return list(self._waiting)


class FixedPlays:
    """A share of the opening plays, with no queue behind it."""

    def __init__(self, admissions: Sequence[Admission]) -> None:
        self._admissions = admissions

    def opening(self) -> Sequence[Admission]:
        return self._admissions

    def refill(self, drained: Drained) -> None:
        return None

    def close(self) -> list[int]:
        return []
