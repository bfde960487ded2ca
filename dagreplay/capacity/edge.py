"""Where noisy windows at several loads put the edge between meeting the targets and missing them."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from dagreplay.capacity.rows import PointRow
from dagreplay.runs.request_metrics import Floats

CONFIDENCE = 0.9
_RESAMPLINGS = 1000


@attrs.frozen
class Edge:
    """Each number counts the leading `values` that meet the targets, from none to all."""

    values: list[float]
    """From the lightest load to the heaviest."""
    best: int
    least: int
    most: int
    surely_missed: list[float]
    """Lighter loads than the best that miss by more than chance explains."""
    peak: float
    """The value with the highest attainment."""

    @property
    def value(self) -> float | None:
        return self.values[self.best - 1] if self.best else None

    @property
    def sure(self) -> float | None:
        """The heaviest load that surely meets the targets."""
        return self.values[self.least - 1] if self.least else None

    @property
    def beyond(self) -> float | None:
        """The lightest load past the edge that surely misses them."""
        return self.values[self.most] if self.most < len(self.values) else None


def find_edge(windows: Mapping[float, Sequence[PointRow]], wanted: float, *, more_is_lighter: bool) -> Edge:
    """The edge is where a curve that never rises, fitted to all windows, crosses the wanted attainment.

    That is the cut with the greatest sum of surplus attainment before it. The interval comes from resampling each
    load's windows. Loads lighter than the peak are set aside, since more replicas can spread a cache too thin.
    """
    values = sorted(windows, reverse=more_is_lighter)
    chance = np.random.default_rng(0)
    shares = np.column_stack([_resampled(windows[value], chance) for value in values])
    peak = int(shares[0].argmax())
    surplus = (shares - wanted + 1e-12) * [len(windows[value]) for value in values]
    totals = np.column_stack([np.zeros(len(shares)), surplus[:, peak:].cumsum(axis=1)])
    cuts = totals.argmax(axis=1)
    cuts = np.where(cuts > 0, cuts + peak, 0)
    tail = (1 - CONFIDENCE) / 2
    best = int(cuts[0])
    least, most = np.quantile(cuts, tail, method="lower"), np.quantile(cuts, 1 - tail, method="higher")
    # Two windows that happen to agree say little about chance, so this asks more of a load than the interval does.
    errors = shares.std(axis=0) * np.array([3 + 24 / len(windows[value]) for value in values])
    missed = [value for at, value in enumerate(values[:best]) if shares[0, at] + errors[at] < wanted]
    return Edge(values, best, min(best, int(least)), max(best, int(most), peak), missed, values[peak])


def _resampled(rows: Sequence[PointRow], chance: np.random.Generator) -> Floats:
    """The pooled attainment, and then that of each resampling."""
    tallies = np.array([row.tallies for row in rows], float)
    # Drawing one fewer than there are makes up for the spread that a small sample hides.
    counts = chance.multinomial(max(1, len(rows) - 1), np.full(len(rows), 1 / len(rows)), _RESAMPLINGS)
    requests_met, requests, plays_met, plays = (np.vstack([np.ones(len(rows)), counts]) @ tallies).T
    return np.asarray(np.fmin(requests_met / np.maximum(requests, 1e-9), plays_met / np.maximum(plays, 1e-9)))
