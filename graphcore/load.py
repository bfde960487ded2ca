"""The load that a graph and the replay options describe, before it has an origin."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, count, takewhile

import attrs

from graphcore.admission import Admission, AdmissionLog, PlayQueue, PlaySource
from graphcore.draws import poisson_times_ns, shuffled, uniforms
from graphcore.errors import InputError
from graphcore.graph import Graph
from graphcore.midway import caught_at
from graphcore.options import ReplayOptions
from graphcore.pace import Pace, Timelines
from graphcore.steady import InProgress, SteadyPlays, priming_order
from graphcore.units import NS_PER_S
from graphcore.wording import option

MOST_PLAYS_IN_PROGRESS = 100_000


@attrs.frozen(slots=False)
class Load:
    graph: Graph
    options: ReplayOptions
    pace: Pace = attrs.Factory(Pace)
    shared_timelines: Timelines | None = None

    @cached_property
    def timelines(self) -> Timelines:
        return self.shared_timelines or Timelines(self.graph)

    def source(self, origin_ns: int, log: AdmissionLog = lambda _: None) -> PlaySource:
        """`log` hears of each admission that the graph and the records do not determine."""
        options = self.options
        arrivals_ns = poisson_times_ns(options.rate, self._draws("arrivals")) if options.rate else None
        if options.steady:
            return SteadyPlays(options, origin_ns, self.in_progress, self._passes(), arrivals_ns, log)
        queue = PlayQueue(self.graph.plays, origin_ns, options.lanes, arrivals_ns and chain([0], arrivals_ns))
        for admission in queue.opening if arrivals_ns else ():
            log(admission)
        return queue

    def check(self) -> None:
        """Refuses a load that is too large, before anything is written."""
        if ((self.options.steady and self.options.lanes) or 0) > MOST_PLAYS_IN_PROGRESS:
            raise InputError(f"A steady run takes at most {MOST_PLAYS_IN_PROGRESS:,} lanes. Lower {option('lanes')}.")
        _ = self.in_progress

    def likely_order(self) -> Iterator[Admission]:
        """The admissions in about the order in which they will start. Only their plays and parts are known."""
        if not self.options.steady:
            opening = sorted(self.source(0).opening, key=lambda admission: admission.due_ns)
            return chain(opening, (Admission(n, None, 0) for n in range(len(opening), len(self.graph.plays))))
        by_wait = sorted(self.in_progress, key=lambda play: play.caught.wait_ns)
        return chain(
            (play.priming(0) for play in priming_order(self.in_progress)),
            (play.resuming(None, 0) for play in by_wait),
            (Admission(number, None, 0, copy=copy) for number, copy in self._passes()),
        )

    @cached_property
    def primers(self) -> frozenset[int]:
        """The serials of the requests that are sent for one token."""
        return frozenset(s for play in priming_order(self.in_progress) for s in play.priming(0).serials(self.graph))

    @cached_property
    def in_progress(self) -> Sequence[InProgress]:
        """Lays the plays end to end, and catches them at even steps along that line, from a random first point.

        So a play is caught in proportion to its length, at any point of it.
        """
        if not self.options.steady:
            return ()
        plays, draws = self.graph.plays, self._draws("in progress")
        lengths_ns = self.timelines.lengths_ns(self.pace)
        total_ns = sum(lengths_ns)
        wanted = self.options.lanes or self._count_at_rate(total_ns / len(plays), draws)
        first_ns = int(next(draws) * total_ns)
        points_ns = [(first_ns + step * total_ns) // wanted for step in reversed(range(wanted))]
        found, start_ns = [], 0
        copies: Counter[int] = Counter()
        for number in takewhile(lambda _: points_ns, shuffled(len(plays), draws)):
            end_ns, anchors = start_ns + lengths_ns[number], None
            while points_ns and points_ns[-1] < end_ns:
                anchors = anchors or self.timelines.of(number, self.pace)
                caught = caught_at(plays[number], anchors, points_ns.pop() - start_ns)
                found.append(InProgress(number, copies[number], caught))
                copies[number] += 1
            start_ns = end_ns
        return found

    def _count_at_rate(self, mean_length_ns: float, draws: Iterator[float]) -> int:
        """As many as would have arrived during one play of the mean length."""
        rate = self.options.rate or 0
        if (expected := rate * mean_length_ns / NS_PER_S) > MOST_PLAYS_IN_PROGRESS:
            raise InputError(
                f"{option('rate', rate)} keeps about {expected:,.0f} plays in progress, since one lasts "
                f"{mean_length_ns / NS_PER_S:,.0f} s. Lower it, or shorten the plays with {option('max_idle_s')}."
            )
        return sum(1 for _ in takewhile(lambda at_ns: at_ns < mean_length_ns, poisson_times_ns(rate, draws)))

    def _passes(self) -> Iterator[tuple[int, int]]:
        draws = self._draws("passes")
        for copy in count(max((play.copy + 1 for play in self.in_progress), default=0)):
            for number in shuffled(len(self.graph.plays), draws):
                yield number, copy

    def _draws(self, purpose: str) -> Iterator[float]:
        return uniforms(self.options.seed or 0, purpose)
