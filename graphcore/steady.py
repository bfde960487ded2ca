"""The plays of a steady run. It primes the cache, resumes the plays that it caught, and then never runs out."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from graphcore.admission import Admission, AdmissionLog, Drained, Lanes, PlaySource
from graphcore.errors import InputError
from graphcore.midway import Caught
from graphcore.options import ReplayOptions
from graphcore.window import Window
from graphcore.wording import option

_PLAYS_PRIMED_AT_ONCE = 32
_MOST_PLAYS_IN_AN_INSTANT = 10_000


class InProgress(NamedTuple):
    """A play that is in progress at the origin."""

    play_number: int
    copy: int
    caught: Caught

    def priming(self, due_ns: int, gated_by: str | None = None) -> Admission:
        return Admission(self.play_number, None, due_ns, gated_by, "admission", self.copy, self.caught.primers)

    def resuming(self, lane: int | None, primed_ns: int, gated_by: str | None = None) -> Admission:
        due_ns = primed_ns + self.caught.wait_ns
        return Admission(self.play_number, lane, due_ns, gated_by, "admission", self.copy, self.caught.rest)


def priming_order(in_progress: Sequence[InProgress]) -> list[InProgress]:
    """The longest idle go first, so that a cache too small for all of them ends with the most recent."""
    return sorted((play for play in in_progress if play.caught.primers), key=lambda play: -play.caught.idle_ns)


class SteadyPlays(PlaySource):
    def __init__(
        self,
        options: ReplayOptions,
        origin_ns: int,
        in_progress: Sequence[InProgress],
        passes: Iterator[tuple[int, int]],
        arrivals_ns: Iterator[int] | None,
        log: AdmissionLog,
    ) -> None:
        """`passes` has the number and the copy of each new play. `arrivals_ns` count from when the load begins."""
        self.window = Window()
        self._options, self._in_progress, self._log = options, in_progress, log
        self._passes, self._arrivals_ns, self._lanes = passes, arrivals_ns, Lanes()
        to_prime = priming_order(in_progress)
        self._unprimed, self._priming = len(to_prime), iter(to_prime)
        self._primed_ns = origin_ns
        self._last_primer: str | None = None
        self._instant_plays = 0
        first = [play.priming(origin_ns) for play in islice(self._priming, _PLAYS_PRIMED_AT_ONCE)]
        super().__init__(self._logged(first) or self._begin_load())

    def refill(self, drained: Drained) -> Sequence[Admission]:
        if drained.admission.primes:
            return self._prime_on(drained)
        if drained.admission.lane is None:
            return ()
        admission = self._lanes.hand_over(drained, *next(self._passes))
        self._instant_plays = self._instant_plays + 1 if admission.due_ns == drained.admission.due_ns else 0
        if self._instant_plays > _MOST_PLAYS_IN_AN_INSTANT:
            raise InputError(
                "Every play ends at the instant that it starts, so a steady run would never reach its window. "
                f"Run it without {option('steady')} to see whether the server refuses the requests, or takes no time."
            )
        return self._logged([admission])

    def next_arrival(self) -> Sequence[Admission]:
        if self._arrivals_ns is None or self._unprimed:
            return ()
        number, copy = next(self._passes)
        return self._logged([Admission(number, None, self._primed_ns + next(self._arrivals_ns), copy=copy)])

    def _prime_on(self, drained: Drained) -> Sequence[Admission]:
        self._unprimed -= 1
        if drained.end_ns >= self._primed_ns:
            self._primed_ns, self._last_primer = drained.end_ns, drained.last_request_id
        if play := next(self._priming, None):
            return self._logged([play.priming(drained.end_ns, drained.last_request_id)])
        return () if self._unprimed else self._begin_load()

    def _begin_load(self) -> list[Admission]:
        options = self._options
        self.window = options.window_after(self._primed_ns)
        resumed = [
            play.resuming(lane if options.lanes else None, self._primed_ns, self._last_primer)
            for lane, play in enumerate(self._in_progress)
        ]
        return [*self._logged(resumed), *self.next_arrival()]

    def _logged(self, admissions: list[Admission]) -> list[Admission]:
        for admission in admissions:
            self._log(admission)
        return admissions
