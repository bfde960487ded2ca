"""The averages in which a simulation should equal its measured run.

Single requests cannot be compared: after a few steps, each meets other neighbours in the simulation
than it really did. Averages over like requests can. Each side sorts its own requests into the same
groups, by prompt, by context and by how busy the server was. What still differs between
the neighbours of two groups is allowed for, so that the gap that remains is the coefficients' doing.
"""

from collections.abc import Iterator

import attrs
import numpy as np
from scipy.special import huber

from dagreplay.calibration.coefficients import NAMES
from dagreplay.calibration.neighbours import Neighbours
from dagreplay.calibration.observed import Observed
from dagreplay.calibration.request_times import TRIMMED, Average, RequestTimes
from dagreplay.calibration.trial import Trial
from dagreplay.runs.request_metrics import Floats, Mask

OUTLIER_ERROR = 0.015
_SIGMA_PER_MEDIAN = 1.48  # Of the absolute values of normal errors.
_MOST_GROUPS, _REQUESTS_PER_GROUP = 8, 3
_HEADLINE_WEIGHT = 3
_TTFT_WEIGHT = 0.2  # A TTFT is a few steps and a busy front end, so it is far noisier than a decode of many steps.
_MIDDLE = (0.35, 0.65)


@attrs.frozen
class Averages:
    """An entry, or a row, for each average."""

    measured_ms: Floats
    simulated_ms: Floats
    amounts: Floats
    """What the simulated average is made of: times the coefficients, it gives about `simulated_ms`."""
    weights: Floats

    @classmethod
    def joined(cls, parts: "list[Averages]") -> "Averages":
        return cls(*(np.concatenate(field) for field in zip(*map(attrs.astuple, parts), strict=True)))

    def moved(self, change: Floats) -> "Averages":
        """What to expect from this change to the coefficients, if the batches stayed the same."""
        return attrs.evolve(self, simulated_ms=np.maximum(self.simulated_ms + self.amounts @ change, 1e-9))

    @property
    def log_errors(self) -> Floats:
        return np.asarray(np.log(self.simulated_ms / self.measured_ms))

    @property
    def misfit(self) -> float:
        """The sum of squared errors. Large ones count only in proportion (Huber's loss)."""
        return float(self.weights**2 @ (2 * huber(OUTLIER_ERROR, self.log_errors)))

    @property
    def noise(self) -> float:
        """The standard deviation of the errors, without the outliers."""
        return _SIGMA_PER_MEDIAN * float(np.median(np.abs(self.log_errors * self.weights)))


def averages(observed: Observed, trial: Trial) -> Averages:
    return Averages(*map(np.array, zip(*_Sides.of(observed, trial).averages(), strict=True)))


@attrs.frozen
class _Sides:
    """In each pair, the measured run comes first."""

    observed: Observed
    trial: Trial
    judged: Mask
    uncached: tuple[Floats, Floats]
    real: Neighbours
    model: Neighbours

    @classmethod
    def of(cls, observed: Observed, trial: Trial) -> "_Sides":
        ours = observed.prompt_tokens - np.nan_to_num(trial.times.cached_tokens)
        reported = observed.prompt_tokens - observed.times.cached_tokens
        theirs = np.where(np.isnan(reported), ours, reported)
        real, model = Neighbours.of(observed.times, observed, theirs), Neighbours.of(trial.times, observed, ours)
        return cls(observed, trial, observed.judged & ~np.isnan(trial.times.first_ms), (theirs, ours), real, model)

    def averages(self) -> Iterator[Average]:
        trial, judged = self.trial, self.judged
        theirs_ms, ours_ms = (times.last_ms - times.start_ms for times in (self.observed.times, trial.times))
        latency = RequestTimes(theirs_ms, ours_ms, trial.before_first_token + trial.while_decoding)
        yield from latency.average(judged, judged, _HEADLINE_WEIGHT)
        yield from self._of_ttft()
        if (decoded := judged & (self.observed.gaps > 0)).any():
            yield from self._of_itl(decoded)
        if (reported := judged & ~np.isnan(self.observed.times.cached_tokens)).any():
            # No coefficient changes the tokens computed, but the router does.
            their_tokens, our_tokens = (max(1, float(np.mean(tokens[reported]))) for tokens in self.uncached)
            yield Average(their_tokens, our_tokens, np.zeros(len(NAMES)), _HEADLINE_WEIGHT)

    def _of_ttft(self) -> Iterator[Average]:
        real, model, judged, prompts = self.real, self.model, self.judged, self.observed.prompt_tokens
        theirs_ms, ours_ms = (times.first_ms - times.start_ms for times in (self.observed.times, self.trial.times))
        ttft = RequestTimes(theirs_ms, ours_ms, self.trial.before_first_token)
        yield from ttft.average(judged, judged, _HEADLINE_WEIGHT * _TTFT_WEIGHT, _MIDDLE)
        ttft = ttft.allowing_for(real.prefills_awaited, model.prefills_awaited, judged)
        for theirs, ours in (self.uncached, (prompts, prompts), (real.in_flight, model.in_flight)):
            for groups in _groups(theirs, ours, judged):
                yield from ttft.average(*groups, _TTFT_WEIGHT, TRIMMED)
        # A queue hides the front end and the wait for a step. So those that found no queue, or no one, count more.
        for theirs, ours in ((real.waiting, model.waiting), (real.in_flight, model.in_flight)):
            groups = judged & (theirs == 1), judged & (ours == 1)
            yield from ttft.average(*groups, _HEADLINE_WEIGHT * _TTFT_WEIGHT, TRIMMED)

    def _of_itl(self, decoded: Mask) -> Iterator[Average]:
        prompts, gaps = self.observed.prompt_tokens, np.maximum(self.observed.gaps, 1)
        theirs_ms, ours_ms = ((t.last_ms - t.first_ms) / gaps for t in (self.observed.times, self.trial.times))
        itl = RequestTimes(theirs_ms, ours_ms, self.trial.while_decoding / gaps[:, None])
        yield from itl.average(decoded, decoded, _HEADLINE_WEIGHT)
        their_work, our_work = (np.hstack([side.decoders, side.prefills_met]) for side in (self.real, self.model))
        itl = attrs.evolve(itl, counts=gaps).allowing_for(their_work, our_work, decoded)
        # Attention, the last column, follows from the tokens and the prompts, so it needs no groups of its own.
        for theirs, ours in ((prompts, prompts), *zip(their_work.T[:-1], our_work.T[:-1], strict=True)):
            for groups in _groups(theirs, ours, decoded):
                yield from itl.average(*groups, 1, TRIMMED)


def _groups(theirs: Floats, ours: Floats, among: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Splits both sides at the same values: quantiles of the measured side, with smaller groups at both ends."""
    count = min(_MOST_GROUPS, among.sum() // _REQUESTS_PER_GROUP)
    if count > 1:
        shares = (1 - np.cos(np.linspace(0, np.pi, count + 1)[1:-1])) / 2
        edges = np.unique(np.quantile(theirs[among], shares if among.sum() > 100 else np.arange(1, count) / count))
        their_group, our_group = np.searchsorted(edges, theirs), np.searchsorted(edges, ours)
        yield from ((among & (their_group == group), among & (our_group == group)) for group in range(len(edges) + 1))
