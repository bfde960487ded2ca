"""How far a server's simulation of a run is from what was measured."""

import attrs
import numpy as np

from dagreplay.calibration.observed import Observed, Times
from dagreplay.calibration.trial import Trial
from dagreplay.runs.request_metrics import Floats, Mask

_DECILES = np.arange(10, 100, 10)
_RESOLUTION_MS = 1e-3


@attrs.frozen
class Miss:
    """Of one metric. Its figure is the median for TTFT, whose tail differs from run to run, and otherwise the mean."""

    measured_ms: float
    simulated_ms: float
    decile_error: float
    """The median relative error of the nine deciles. A right figure from a wrong distribution shows here."""

    @property
    def error(self) -> float:
        return _relative(self.simulated_ms, self.measured_ms)

    @property
    def worst(self) -> float:
        return max(abs(self.error), self.decile_error)


@attrs.frozen
class Check:
    run: str
    requests: int
    misses: dict[str, Miss]
    """Under ttft, itl and latency, as far as the run measured them."""
    cache_reuse: tuple[float, float] | None
    """Measured and simulated, if the server reported cached tokens."""


def check(run: Observed, trial: Trial) -> Check:
    judged = run.judged & ~np.isnan(trial.times.first_ms)
    misses = {}
    measured, simulated = (_metrics_ms(times, run, judged) for times in (run.times, trial.times))
    for name, theirs in measured.items():
        if theirs.size:
            figure, ours = np.median if name == "ttft" else np.mean, simulated[name]
            deciles = map(_relative, np.percentile(ours, _DECILES), np.percentile(theirs, _DECILES))
            misses[name] = Miss(float(figure(theirs)), float(figure(ours)), float(np.median(np.abs(list(deciles)))))
    reported = judged & ~np.isnan(run.times.cached_tokens)
    reuse = None
    if prompt_tokens := run.prompt_tokens[reported].sum():
        hits = run.times.cached_tokens[reported].sum(), trial.times.cached_tokens[reported].sum()
        reuse = float(hits[0] / prompt_tokens), float(hits[1] / prompt_tokens)
    return Check(run.name, int(judged.sum()), misses, reuse)


def _metrics_ms(times: Times, run: Observed, judged: Mask) -> dict[str, Floats]:
    decoded = judged & (run.gaps > 0)
    return {
        "ttft": (times.first_ms - times.start_ms)[judged],
        "itl": (times.last_ms - times.first_ms)[decoded] / run.gaps[decoded],
        "latency": (times.last_ms - times.start_ms)[judged],
    }


def _relative(simulated_ms: float, measured_ms: float) -> float:
    return float((simulated_ms - measured_ms) / max(measured_ms, _RESOLUTION_MS))
