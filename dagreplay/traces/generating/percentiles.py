"""Describes a sample by the few percentiles that give its shape, its mean and its tail."""

import numpy as np
from scipy.special import ndtr

from dagreplay.traces.generating.distribution import DistributionLike, Floats, through
from dagreplay.traces.generating.draws import Counts

_MOST_PERCENTILES = 10
_GOOD_ENOUGH, _NEGLIGIBLE = 0.04, 0.003
_CANDIDATES = (0.1, 1, 2, *range(5, 90, 5), 88, 90, *range(92, 100), 99.3, 99.5, 99.7, 99.8, 99.9, 99.95, 99.99, 99.999)
_EDGES = ndtr(np.linspace(-4, 5, 901))
_SHARES, _WEIGHTS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)
"""Where a description is checked: densely in the tails, with each point weighted by the share that it stands for."""


def short(value: float) -> float:
    """Three digits, which is as much as a reader wants and less than would identify a request."""
    number = float(f"{value:.3g}")
    return int(number) if number.is_integer() else number


def described(sample: Floats | Counts) -> DistributionLike:
    """Adds whichever percentile most reduces the error, until that is small."""
    low, high = short(sample.min()), short(sample.max())
    if low == high:
        return low
    truth = np.quantile(sample, _SHARES, method="hazen")
    tidy = round if sample.dtype.kind == "i" else float
    values = np.quantile(sample, np.array(_CANDIDATES) / 100, method="hazen")
    known = {percent: short(tidy(value)) for percent, value in zip(_CANDIDATES, values.tolist(), strict=True)}
    mean, mean_square, typical = _WEIGHTS @ truth, _WEIGHTS @ truth**2, np.median(sample[sample > 0])
    if not mean:  # All but one in millions are 0.
        return 0

    def error(percents: list[float]) -> float:
        """In the mean; in the squares, since attention costs the square of a length; and among the small values."""
        fitted = through({percent: known[percent] for percent in percents}, low, high).at(_SHARES)
        ratios = (fitted + typical / 4) / (truth + typical / 4)
        misses = abs(fitted - truth) / mean + abs(fitted**2 - truth**2) / mean_square / 4 + abs(np.log(ratios))
        return float(_WEIGHTS @ misses + 2 * abs(_WEIGHTS @ (fitted - truth)) / mean)

    chosen: list[float] = [50, 90]
    while len(chosen) < _MOST_PERCENTILES and (now := error(chosen)) > _GOOD_ENOUGH:
        least, best = min((error([*chosen, percent]), percent) for percent in known if percent not in chosen)
        if least > now - _NEGLIGIBLE:
            break
        chosen.append(best)
    for percent in chosen[1:]:  # Later ones may have made an earlier one needless. The median is for the reader.
        fewer = [other for other in chosen if other != percent]
        if len(fewer) > 1 and error(fewer) < error(chosen) + _NEGLIGIBLE:
            chosen = fewer
    terms = [("min", low), *((f"p{percent}", known[percent]) for percent in sorted(chosen)), ("max", high)]
    return " ".join(f"{name}={value}" for name, value in terms)
