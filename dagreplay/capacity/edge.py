"""Where noisy windows at several loads put the edge between meeting the targets and missing them."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from dagreplay.capacity.rows import PointRow, pooled_share
from dagreplay.runs.request_metrics import Floats

CONFIDENCE = 0.9
# A search stops when the interval happens to be narrow, so that confidence takes thinner tails than 5%.
_TAIL = 0.025
_DRAWS = 1000
_SURELY = 4
_BORROWS_WITHIN, _BORROWED_WINDOWS = 1.5, 3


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

    That is the cut with the greatest sum of surplus attainment before it. The interval comes from moving each load's
    attainment by its error. Loads lighter than the peak are set aside, since more replicas can spread a cache too thin.
    """
    values = sorted(windows, reverse=more_is_lighter)
    counts = np.array([len(windows[value]) for value in values])
    shares = np.array([pooled_share(windows[value]) for value in values])
    errors = _standard_errors(values, [np.array([pooled_share([row]) for row in windows[v]]) for v in values])
    likely = np.vstack([shares, shares + errors * np.random.default_rng(0).standard_normal((_DRAWS, len(values)))])
    peak = int(shares.argmax())
    surplus = (likely - wanted + 1e-12) * counts
    cuts = np.column_stack([np.zeros(len(likely)), surplus[:, peak:].cumsum(axis=1)]).argmax(axis=1)
    cuts = np.where(cuts > 0, cuts + peak, 0)
    best = int(cuts[0])
    least, most = np.quantile(cuts, _TAIL, method="lower"), np.quantile(cuts, 1 - _TAIL, method="higher")
    missed = [value for at, value in enumerate(values[:best]) if shares[at] + _SURELY * errors[at] < wanted]
    return Edge(values, best, min(best, int(least)), max(best, int(most), peak), missed, values[peak])


def _standard_errors(values: Sequence[float], shares: Sequence[Floats]) -> Floats:
    """Two windows that happen to agree say little about chance, so a load borrows the spread of those near it."""
    counts = np.array([own.size for own in shares])
    squares = np.array([own.var() * own.size for own in shares])
    is_near = np.abs(np.subtract.outer(np.log(values), np.log(values))) <= np.log(_BORROWS_WITHIN)
    borrowed = is_near @ squares / np.maximum(is_near @ (counts - 1), 1)
    return np.asarray(np.sqrt((squares + _BORROWED_WINDOWS * borrowed) / (counts - 1 + _BORROWED_WINDOWS) / counts))
