"""Sizes a finalist under the whole load, and finds how far the estimate's error could move that size."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import partial

import attrs
from msgspec.structs import replace

from dagreplay.capacity.edge import Edge, find_edge
from dagreplay.capacity.finding import finding
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.search import Searcher
from dagreplay.capacity.sweep_folder import IDLE, Trial
from dagreplay.planning.designs import Design
from dagreplay.planning.screening import Screening
from dagreplay.planning.trials import SIZE, Asking, roughly_smallest

_FIRST_STRIDE = 1.12
_MOST_GROWTH_IF_SLOWER = 4
_CURVE_FACTORS = (1.5, 2.5, 4)


@attrs.define
class Confirmation:
    screening: Screening
    design: Design
    windows: defaultdict[float, list[PointRow]] = attrs.Factory(lambda: defaultdict(list))
    """By size."""
    edge: Edge | None = None
    size_if_faster: int | None = None
    size_if_slower: int | None = None
    """None if no size that was tried would do."""

    @property
    def size(self) -> int | None:
        return int(self.edge.value) if self.edge and self.edge.value else None

    @property
    def error(self) -> float:
        return self.screening.job.fleet.server(self.design, 1).basis.tpot_error_p90 or 0

    def run(self) -> Asking[None]:
        """The budget ends the narrowing, but not before one size has met the targets and a smaller one has missed."""
        screening, job, given = self.screening, self.screening.job, self.design.values()
        wanted, most = job.targets.attainment, screening.most_size(self.design)
        searcher = Searcher("replicas", wanted, math.inf, highest=most, first_stride=_FIRST_STRIDE)
        guess = math.prod(screening.scales[self.design])
        search = finding(given, job.point(Trial(given, IDLE)), searcher, guess)
        trials, left = next(search), screening.limits.budget_requests
        with suppress(StopIteration):
            while left > 0 or not self.size or 1 < self.size == min(self.windows):
                rows = yield trials
                for trial, row in zip(trials, rows, strict=True):
                    if trial.window != IDLE and row.status != "failed":
                        self.windows[trial.values[SIZE]].append(row)
                        left -= 1 + (row.records or 0)
                self.edge = find_edge(self.windows, wanted, more_is_lighter=True) if self.windows else None
                trials = search.send(rows)

    def if_faster(self) -> Asking[None]:
        assert self.size
        start = max(1, round(self.size / (1 + self.error)))
        self.size_if_faster = (yield from self._paced(1 / (1 + self.error), start, self.size)) or self.size

    def if_slower(self) -> Asking[None]:
        assert self.size
        found = yield from self._paced(
            1 + self.error, round(self.size * (1 + self.error)), _MOST_GROWTH_IF_SLOWER * self.size
        )
        self.size_if_slower = found and max(found, self.size)

    def curve(self) -> Asking[None]:
        """Other sizes, to show what speed for each user costs."""
        size, load_divisor = self.screening.scales[self.design]
        most = self.screening.most_size(self.design) // load_divisor
        sizes = sorted({min(most, math.ceil(factor * size)) for factor in _CURVE_FACTORS})
        yield [self.screening.trial(self.design, other, load_divisor) for other in sizes]

    def _paced(self, slowness: float, start: int, most: int) -> Asking[int | None]:
        design = replace(self.design, slowness=round(slowness, 3))
        return roughly_smallest(partial(self.screening.trial, design), start, most, _FIRST_STRIDE)
