"""Chooses which loads to try, and for how many windows, until the edge is known well enough.

It asks for the same windows on any number of cores, so a sweep's table is the same everywhere.
"""

import math
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence

import attrs

from dagreplay.capacity.edge import Edge, find_edge
from dagreplay.capacity.options import Axis
from dagreplay.capacity.rows import PointRow, pooled_share

Search = Generator[list[tuple[float, int]], list[PointRow], None]
"""Yields the windows to run next, each as a value and its number among that value's windows. It is sent their rows."""

PRECISION = 0.1
"""How wide the interval may be, as a share of the answer."""
IDLE_BELOW_PLAYS = 0.05
"""With fewer plays in progress, a lower rate would change nothing."""
_MOST_REPLICAS = 1024
_STEPS_IN_A_DOUBLING = 24
_LANE_STEPS, _RATE_STEPS = 16 * _STEPS_IN_A_DOUBLING, 19 * _STEPS_IN_A_DOUBLING
_NEAR = 1.25
_COLLAPSED_BELOW = 0.5
_ENOUGH_WINDOWS_NEAR, _ENOUGH_RECORDS_NEAR = 12, 150_000
_FEWEST_WINDOWS_AT_AN_END = 3
_WINDOWS_IN_A_ROUND = 4
_VALUES_AROUND_A_PEAK = 12


def ladder(axis: Axis) -> list[float]:
    """The values that a search may try, about 3% apart."""
    if axis == "replicas":
        return list(range(1, _MOST_REPLICAS + 1))
    if axis == "lanes":
        return sorted({round(2 ** (step / _STEPS_IN_A_DOUBLING)) for step in range(_LANE_STEPS + 1)})
    return [float(f"{2 ** (step / _STEPS_IN_A_DOUBLING):.3g}") for step in range(-_RATE_STEPS, _RATE_STEPS)]


def interval(edge: Edge, axis: Axis) -> tuple[float | None, float | None]:
    """The lowest and highest that the true answer is likely to be. None is an end that is not known."""
    if axis == "replicas":
        is_least = edge.beyond is None and edge.values[-1] == 1
        return 1 if is_least else edge.beyond and edge.beyond + 1, edge.sure
    return edge.sure, edge.beyond and edge.beyond - (axis == "lanes")


def is_precise(edge: Edge, axis: Axis, precision: float = PRECISION) -> bool:
    low, high = interval(edge, axis)
    return bool(edge.value and low and high and high - low <= tolerance(edge.value, axis, precision))


def is_settled(edge: Edge, axis: Axis) -> bool:
    """A search aims at an interval of that width in all, and is content if neither end is further off."""
    low, high = interval(edge, axis)
    return bool(edge.value and low and high and max(edge.value - low, high - edge.value) <= tolerance(edge.value, axis))


def tolerance(value: float, axis: Axis, precision: float = PRECISION) -> float:
    """An edge that falls right on a whole lane can never be told from the one before."""
    return max(precision * value, axis == "lanes")


@attrs.define
class Searcher:
    axis: Axis
    wanted_attainment: float
    budget_requests: float
    highest: float = math.inf
    precision: float = PRECISION
    budget_windows: int = sys.maxsize
    first_stride: float = 2
    """How far the first step from the first guess goes. The steps grow until they double."""
    lowest: float = 0
    _windows: defaultdict[float, list[PointRow]] = attrs.field(init=False, factory=lambda: defaultdict(list))
    _ladder: list[float] = attrs.field(init=False)
    _has_looked_for_a_peak: bool = attrs.field(init=False, default=False)

    def search(self, first_guess: float) -> Search:
        self._ladder = [value for value in ladder(self.axis) if self.lowest <= value <= self.highest]
        values, spent = [self._nearest(first_guess)] * 2, 0
        while spent < self.budget_requests:
            if not (values := values[: self.budget_windows - sum(map(len, self._windows.values()))]):
                return
            asked = Counter({value: len(self._windows[value]) for value in values})
            trials = []
            for value in values:
                trials.append((value, asked[value]))
                asked[value] += 1
            for value, row in zip(values, (yield trials), strict=True):
                if row.status == "failed":
                    return
                self._windows[value].append(row)
                spent += 1 + (row.records or 0)
            edge = find_edge(self._windows, self.wanted_attainment, more_is_lighter=self.axis == "replicas")
            if 2 * spent > self.budget_requests and is_settled(edge, self.axis):
                return
            values = self._bracketing(edge) or self._narrowing(edge)

    def _bracketing(self, edge: Edge) -> list[float]:
        """Doubles or halves until both sides of the edge have been seen, and then halves the gap."""
        strides = min(2, self.first_stride ** len(edge.values)), 2  # A short one may not reach the next whole lane.
        factors = [1 / stride if self.axis == "replicas" else stride for stride in strides]
        if edge.best == len(edge.values):
            return self._first_untried(edge.values[-1] * factor for factor in factors)
        if edge.value is None:
            is_far = self.axis != "replicas" and pooled_share(self._windows[edge.values[0]]) < _COLLAPSED_BELOW
            lighter = (edge.values[0] / factor ** (1 + is_far) for factor in factors)
            return self._first_untried(lighter) or self._around_peak(edge)
        gap = edge.value, edge.values[edge.best]
        is_wide = max(gap) > min(gap) * (1 + self.precision / 2)
        return self._untried([math.sqrt(math.prod(gap))]) if is_wide else []

    def _around_peak(self, edge: Edge) -> list[float]:
        """Attainment may rise and fall again as replicas are added, and doubling could step over a narrow peak."""
        if self.axis != "replicas" or self._has_looked_for_a_peak:
            return []
        self._has_looked_for_a_peak = True
        return self._untried(
            edge.peak * 2 ** (2 * step / _VALUES_AROUND_A_PEAK - 1) for step in range(_VALUES_AROUND_A_PEAK)
        )

    def _narrowing(self, edge: Edge) -> list[float]:
        """More windows, spread evenly across the interval. A far end is ruled out from nearer by."""
        middle = edge.value or edge.peak
        if edge.most == 0 or edge.least == len(edge.values):  # The edge lies beyond what can be tried.
            return [middle] * 2 if len(self._windows[middle]) <= _FEWEST_WINDOWS_AT_AN_END else []
        heavier = 0.5 if self.axis == "replicas" else 2
        ends = [edge.sure or edge.values[0] / heavier, edge.beyond or edge.values[-1] * heavier]
        if is_precise(edge, self.axis, self.precision) and self._has_evidence(middle, list(map(self._nearest, ends))):
            return []
        sides = edge.values[max(0, edge.best - 1) : edge.best + 1]
        near_ends = [self._nearest(min(max(end, min(sides) / _NEAR), max(sides) * _NEAR)) for end in ends]
        between = [self._nearest(math.sqrt(near_ends[at] * sides[at])) for at in (0, -1)]
        planned = Counter({value: len(self._windows.get(value, ())) for value in (*sides, *between, *near_ends)})
        chosen = []
        for _ in range(_WINDOWS_IN_A_ROUND):
            chosen.append(value := min(planned, key=planned.__getitem__))
            planned[value] += 1
        return sorted(chosen)

    def _has_evidence(self, middle: float, ends: Sequence[float]) -> bool:
        """A few windows can all miss a rare collapse, and would then give a narrow interval in the wrong place."""
        near = [
            row for v, rows in self._windows.items() if v in ends or 1 / _NEAR <= v / middle <= _NEAR for row in rows
        ]
        is_enough = len(near) >= _ENOUGH_WINDOWS_NEAR or sum(row.records or 0 for row in near) >= _ENOUGH_RECORDS_NEAR
        near_ends = [end for end in ends if 1 / _NEAR <= end / middle <= _NEAR]
        return is_enough and all(len(self._windows.get(end, ())) >= _FEWEST_WINDOWS_AT_AN_END for end in near_ends)

    def _first_untried(self, wanted: Iterable[float]) -> list[float]:
        return next(filter(None, (self._untried([value]) for value in wanted)), [])

    def _untried(self, wanted: Iterable[float]) -> list[float]:
        return sorted([*({self._nearest(value) for value in wanted} - self._windows.keys())] * 2)

    def _nearest(self, value: float) -> float:
        at = bisect_left(self._ladder, value)
        return min(self._ladder[max(0, at - 1) : at + 1], key=lambda rung: abs(math.log(rung / value)))
