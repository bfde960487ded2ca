"""A distribution of numbers from 0 up, as a user writes it: `200`, `100..300`, `mean=5 sd=2` or `p50=200 p90=800`."""

import math
import re
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from graphcore.errors import InputError

Floats = NDArray[np.float64]
DistributionLike: TypeAlias = float | str | Mapping[str, float]

FORMS = "200 or 100..300 or mean=200,sd=50 or p50=200,p90=800,max=4000"
_LARGEST = 1e15
_BOUND_SCORE = 3.0
"""Beside a single percentile, min and max lie this many standard deviations out."""
_PERCENTILE = re.compile(r"p(\d{1,2}(?:\.\d+)?)")
_SEARCH_STEPS = 40


@attrs.frozen
class Distribution:
    _unbounded: Callable[[Floats], Floats]
    low: float = 0
    high: float = _LARGEST

    def at(self, shares: Floats) -> Floats:
        """The quantile function: for each share between 0 and 1, the value that this share of draws lies under."""
        return np.clip(self._unbounded(shares), self.low, self.high)

    def share_up_to(self, values: Floats) -> Floats:
        """The inverse of `at`."""
        below, above = np.zeros(len(values)), np.ones(len(values))
        for _ in range(_SEARCH_STEPS):
            middle = (below + above) / 2
            reached = self.at(middle) > values
            below, above = np.where(reached, below, middle), np.where(reached, middle, above)
        return below


def distribution(given: DistributionLike, name: str = "A distribution") -> Distribution:
    """`name` is for the error."""
    try:
        return _of_terms(_terms(given))
    except ValueError as error:
        raise InputError(f"{name} cannot be {given!r}: {error}. Write it like {FORMS}.") from None


def through(percentiles: Mapping[float, float], low: float = 0, high: float = _LARGEST) -> Distribution:
    """Log-normal between each two of these percentiles, and on past the outer ones."""
    percents, values = np.array(sorted(percentiles.items()), float).T
    return Distribution(_log_normal_pieces(ndtri(percents / 100), values), low, high)


def _log_normal_pieces(scores: Floats, values: Floats) -> Callable[[Floats], Floats]:
    # arcsinh is a logarithm for all but the smallest values, and unlike one it takes 0.
    unit = values[values > 0].min(initial=_LARGEST) / 100
    logs = np.arcsinh(values / unit)
    slopes = np.diff(logs) / np.diff(scores)

    def at(shares: Floats) -> Floats:
        wanted = ndtri(shares)
        piece = np.clip(np.searchsorted(scores, wanted) - 1, 0, len(slopes) - 1)
        with np.errstate(over="ignore"):
            return np.asarray(unit * np.sinh(logs[piece] + slopes[piece] * (wanted - scores[piece])))

    return at


def _terms(given: object) -> dict[str, float]:
    pairs: list[tuple[object, object]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str) and "=" in given:
        words = re.sub(r"\s*=\s*", "=", given).replace(",", " ").split()
        if stray := [word for word in words if "=" not in word]:
            raise ValueError(f"{stray[0]!r} has no name, and a number may have no comma or space in it")
        pairs = [(word.partition("=")[0], word.partition("=")[2]) for word in words]
    else:
        low, dots, high = given.partition("..") if isinstance(given, str) else (given, "", "")
        pairs = [("min", low), ("max", high if dots else low)]
    terms = {str(key).lower().replace("median", "p50"): _number(value) for key, value in pairs}
    if len(terms) < len(pairs):
        raise ValueError("it names a term twice")
    return terms


def _number(given: object) -> float:
    try:
        number = float(given) if isinstance(given, str | Real) and not isinstance(given, bool) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number <= _LARGEST:
        raise ValueError(f"{given!r} is not a number from 0 to {_LARGEST:g}")
    return number


def _of_terms(terms: dict[str, float]) -> Distribution:
    bounds = {score: terms[key] for key, score in (("min", -_BOUND_SCORE), ("max", _BOUND_SCORE)) if key in terms}
    low, high = terms.pop("min", 0), terms.pop("max", _LARGEST)
    mean, sd = terms.pop("mean", None), terms.pop("sd", None)
    percentiles = {_percent(key): value for key, value in terms.items()}
    rising = [low, *(value for _, value in sorted(percentiles.items())), *([] if mean is None else [mean]), high]
    if percentiles and (mean, sd) != (None, None):
        raise ValueError("it mixes percentiles with mean or sd")
    if rising != sorted(rising):
        raise ValueError("its values must rise from min to max")
    if mean is not None:
        return Distribution(_of_moments(mean, sd), low, high)
    if len(percentiles) > 1:
        return through(percentiles, low, high)
    if percentiles and bounds:
        points = bounds | {float(ndtri(percent / 100)): value for percent, value in percentiles.items()}
        scores, values = np.array(sorted(points.items())).T
        return Distribution(_log_normal_pieces(scores, np.sort(values)), low, high)
    if len(bounds) == 2 and sd is None:
        return Distribution(lambda shares: low + shares * (high - low), low, high)
    raise ValueError("it needs a mean, or two of min, max and the percentiles")


def _percent(key: str) -> float:
    if not ((found := _PERCENTILE.fullmatch(key)) and 0 < float(found[1]) < 100):
        raise ValueError(f"{key!r} is none of min, max, mean, sd, or a percentile such as p50 or p99.9")
    return float(found[1])


def _of_moments(mean: float, sd: float | None) -> Callable[[Floats], Floats]:
    """Exponential if there is only a mean, and otherwise log-normal."""
    if sd is None or not mean:
        return lambda shares: -mean * np.log1p(-shares)
    sigma = math.sqrt(2 * math.log(math.hypot(1, sd / mean)))
    return lambda shares: mean * np.exp(sigma * ndtri(shares) - sigma**2 / 2)
