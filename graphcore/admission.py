"""Which play goes next, apart from the engine so that several engines can share one source of plays."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from graphcore.graph import Graph, Play
from graphcore.midway import Part
from graphcore.record import Gate
from graphcore.units import NS_PER_S
from graphcore.window import Window

_FIRST_BACKOFF_NS, _LONGEST_BACKOFF_NS = NS_PER_S, 30 * NS_PER_S


class Admission(Struct, frozen=True, gc=False):
    """Also a line of admissions.jsonl."""

    play_number: int
    lane: int | None
    due_ns: int
    gated_by: str | None = None
    gate: Gate = "admission"
    copy: int = 0
    part: Part | None = None

    @property
    def primes(self) -> bool:
        return self.part is not None and self.part.primes

    def play(self, graph: Graph) -> Play:
        """What is admitted, with the ids that it has in the graph."""
        whole = graph.plays[self.play_number]
        return self.part.of(whole) if self.part else whole

    def serials(self, graph: Graph) -> Sequence[int]:
        """Of that play's requests, row by row."""
        first = self.copy * graph.first_index[-1] + graph.first_index[self.play_number]
        if self.part:
            return [first + row for row in self.part.rows]
        return range(first, first + len(graph.plays[self.play_number].requests))

    def lead_serial(self, graph: Graph) -> int:
        row = self.part.rows[self.play(graph).lead_row] if self.part else graph.plays[self.play_number].lead_row
        return self.copy * graph.first_index[-1] + graph.first_index[self.play_number] + row


AdmissionLog = Callable[[Admission], None]


class Drained(NamedTuple):
    """An admission whose requests are all over."""

    admission: Admission
    end_ns: int
    last_request_id: str
    retry_after_ns: int | None = None
    """The longest in its records, if the server turned any of its requests away."""


class PlaySource:
    """Where an engine gets its plays. This one has a share of the opening plays, and no queue behind it."""

    window: Window | None = None
    """None unless the run is steady."""

    def __init__(self, opening: Sequence[Admission]) -> None:
        self.opening = opening
        """The plays whose deadlines are known at the origin."""

    def refill(self, drained: Drained) -> Sequence[Admission]:
        """The plays that were waiting for this one."""
        return ()

    def next_arrival(self) -> Sequence[Admission]:
        """Asked when a play without a lane opens, so that only one arrival of an endless series is known ahead."""
        return ()

    def stops_once_measured(self) -> bool:
        """Asked once, when all that the engine started in the window has ended."""
        return True

    def close(self) -> list[int]:
        """Admit no more. Returns the numbers of the plays of a finite run that were left waiting."""
        return []


class Lanes:
    """A lane that was turned away waits. Otherwise a one-second outage would fail every play in the queue."""

    def __init__(self) -> None:
        self._next_backoff_ns: dict[int | None, int] = {}

    def hand_over(self, drained: Drained, play_number: int, copy: int = 0) -> Admission:
        lane = drained.admission.lane
        backoff_ns = self._next_backoff_ns.pop(lane, _FIRST_BACKOFF_NS)
        if drained.retry_after_ns is None:
            return Admission(play_number, lane, drained.end_ns, drained.last_request_id, "admission", copy)
        self._next_backoff_ns[lane] = min(2 * backoff_ns, _LONGEST_BACKOFF_NS)
        due_ns = drained.end_ns + (drained.retry_after_ns or backoff_ns)
        return Admission(play_number, lane, due_ns, drained.last_request_id, "backoff", copy)


class PlayQueue(PlaySource):
    """Each play once, in play order: on lanes, at the given offsets from the origin, or at its recorded time."""

    def __init__(
        self, plays: Sequence[Play], origin_ns: int, lanes: int | None = None, offsets_ns: Iterator[int] | None = None
    ) -> None:
        self._waiting, self._lanes = iter(range(len(plays))), Lanes()
        if lanes is not None:
            first = zip(range(lanes), self._waiting, strict=False)
            super().__init__([Admission(number, lane, origin_ns) for lane, number in first])
            return
        if offsets_ns is None:
            first_ns = min(play.lead.not_before_ns for play in plays)
            offsets_ns = (play.lead.not_before_ns - first_ns for play in plays)
        arrivals = zip(self._waiting, offsets_ns, strict=False)
        super().__init__([Admission(number, None, origin_ns + offset_ns) for number, offset_ns in arrivals])

    def refill(self, drained: Drained) -> Sequence[Admission]:
        number = next(self._waiting, None)
        return () if number is None else (self._lanes.hand_over(drained, number),)

    def close(self) -> list[int]:
        return list(self._waiting)
