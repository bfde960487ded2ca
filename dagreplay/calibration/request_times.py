"""One time of each request, such as its TTFT, as measured and as simulated, and its averages over groups."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np
from scipy.optimize import nnls

from dagreplay.runs.request_metrics import Floats, Mask

TRIMMED = (0.1, 0.9)
"""The shares to keep. A hiccup of a real server, or a preemption, is in no estimate of a request's neighbours."""
_SURE_FROM_REQUESTS = 30
_TRIMMINGS = 3
_LEAST_SCALE = 0.5


class Average(NamedTuple):
    measured_ms: float
    simulated_ms: float
    amounts: Floats
    weight: float


@attrs.frozen
class RequestTimes:
    measured_ms: Floats
    simulated_ms: Floats
    amounts: Floats
    """A row for each request: what its simulated time is made of."""
    counts: Floats = attrs.Factory(lambda self: np.ones_like(self.measured_ms), takes_self=True)
    """How much each request counts in an average."""
    explained_ms: Floats = attrs.Factory(lambda self: np.zeros((2, len(self.measured_ms))), takes_self=True)
    """The part of each time that the work around the request explains: a measured row and a simulated row."""

    def allowing_for(self, their_work: Floats, our_work: Floats, among: Mask) -> "RequestTimes":
        """Averages that do not depend on which side happened to meet more work.

        The work has a column for each kind. A regression on the simulation gives the cost of each.
        """
        work = np.column_stack([np.ones_like(self.counts), our_work])
        sizes = np.maximum(work[among].mean(axis=0), 1e-9)
        kept = among
        for _ in range(_TRIMMINGS):
            weights = np.sqrt(self.counts[kept])
            costs_ms = nnls(work[kept] / sizes * weights[:, None], self.simulated_ms[kept] * weights)[0] / sizes
            kept = _between(self.simulated_ms - work @ costs_ms, among, TRIMMED)
        return attrs.evolve(self, explained_ms=np.array([their_work, our_work]) @ costs_ms[1:])

    def average(self, theirs: Mask, ours: Mask, weight: float, kept: tuple[float, float] = (0, 1)) -> Iterator[Average]:
        """Of a measured and a simulated group, or nothing if one is empty. Each keeps a range of unexplained times."""
        if not (theirs.any() and ours.any()):
            return
        their_explained_ms, our_explained_ms = self.explained_ms
        theirs = _between(self.measured_ms - their_explained_ms, theirs, kept)
        ours = _between(self.simulated_ms - our_explained_ms, ours, kept)
        their_shares, our_shares = (self.counts[group] / self.counts[group].sum() for group in (theirs, ours))
        measured_ms, simulated_ms = their_shares @ self.measured_ms[theirs], our_shares @ self.simulated_ms[ours]
        if measured_ms > 0 and simulated_ms > 0:
            allowance_ms = their_shares @ their_explained_ms[theirs] - our_shares @ our_explained_ms[ours]
            scale = max(_LEAST_SCALE, 1 + allowance_ms / simulated_ms)
            sureness = min(1, min(theirs.sum(), ours.sum()) / _SURE_FROM_REQUESTS) ** 0.5
            yield Average(measured_ms, simulated_ms * scale, our_shares @ self.amounts[ours] * scale, weight * sureness)


def _between(values: Floats, among: Mask, shares: tuple[float, float]) -> Mask:
    low = np.quantile(values[among], shares[0], method="lower")
    high = np.quantile(values[among], shares[1], method="higher")
    return np.asarray(among & (values >= low) & (values <= high))
