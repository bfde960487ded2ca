"""The play queue and its lanes, apart from the engine so that several engines can share one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from graphcore.graph import Play


class Admission(NamedTuple):
    play_number: int
    lane: int | None
    due_ns: int
    gated_by: str | None = None


class PlaySource(Protocol):
    """Where an engine gets its plays."""

    def opening(self) -> Iterable[Admission]:
        """The plays whose deadlines are known at the origin."""

    def refill(self, lane: int | None, end_ns: int, last_request_id: str) -> Admission | None:
        """A play has drained. Returns the play that takes its lane, if any."""

    def close(self) -> Iterable[int]:
        """Admit no more. Returns the numbers of the plays left waiting."""


class PlayQueue:
    def __init__(self, plays: Sequence[Play], origin_ns: int, lanes: int | None = None) -> None:
        self._plays = plays
        self._origin_ns = origin_ns
        self._lanes = lanes
        self._waiting = iter(range(len(plays)))

    def opening(self) -> list[Admission]:
        if self._lanes is not None:
            first = zip(range(self._lanes), self._waiting, strict=False)
            return [Admission(number, lane, self._origin_ns) for lane, number in first]
        shift_ns = self._origin_ns - min(play.lead.not_before_ns for play in self._plays)
        return [Admission(n, None, self._plays[n].lead.not_before_ns + shift_ns) for n in self._waiting]

    def refill(self, lane: int | None, end_ns: int, last_request_id: str) -> Admission | None:
        number = next(self._waiting, None)
        return None if number is None else Admission(number, lane, end_ns, last_request_id)

    def close(self) -> list[int]:
        return list(self._waiting)


class FixedPlays:
    """A share of the opening plays, with no queue behind it."""

    def __init__(self, admissions: Sequence[Admission]) -> None:
        self._admissions = admissions

    def opening(self) -> Sequence[Admission]:
        return self._admissions

    def refill(self, lane: int | None, end_ns: int, last_request_id: str) -> None:
        return None

    def close(self) -> list[int]:
        return []
