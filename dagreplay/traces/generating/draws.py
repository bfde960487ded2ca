"""Seeded draws that cover their distribution evenly.

Capacity turns on a few very long prompts. Independent draws would put five of them in one trace of 100 plays and none
in the next. So N draws are the midpoints of N equal slices of the distribution, and the seed only deals them out.
"""

import zlib

import attrs
import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from dagreplay.traces.generating.distribution import Floats, distribution
from dagreplay.traces.generating.profile import Profile

Counts = NDArray[np.int64]
Mask = NDArray[np.bool_]

_GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples, less their whole parts, fill the range from 0 to 1 more evenly than those of any other number."""


def midpoints(keys: Floats | Counts) -> Floats:
    """For each key, the middle of its slice of 0 to 1, where the slices are in the keys' order."""
    shares = np.empty(len(keys))
    shares[np.argsort(keys)] = (np.arange(len(keys)) + 0.5) / max(1, len(keys))
    return shares


def tied(shares: Floats, correlation: float, offset: float) -> Floats:
    """A second set of midpoints, tied to `shares` by a Gaussian copula. Each `offset` gives another.

    Neighbours among `shares` get noise from far apart. So even a few draws have the correlation asked for, and no
    luck gives all the longest prompts to the longest plays.
    """
    noise = midpoints((shares * len(shares) * _GOLDEN_RATIO + offset) % 1)
    return midpoints(correlation * ndtri(shares) + (1 - correlation**2) ** 0.5 * ndtri(noise))


def standard_squares(lengths: Counts) -> Floats:
    """The squares, scaled to a mean of 0 and a standard deviation of 1. Only the few longest lie far from 0."""
    squares = lengths.astype(float) ** 2
    return np.asarray((squares - squares.mean()) / (squares.std() or 1))


def rounded(values: NDArray[np.floating], at_least: int = 0) -> Counts:
    return np.asarray(np.maximum(np.rint(values), at_least), np.int64)


@attrs.frozen
class Draws:
    """Each key of the profile has a random stream of its own, so a change to one leaves the others as they were."""

    profile: Profile
    _streams: dict[str, np.random.Generator] = attrs.Factory(dict)

    def uniform(self, key: str, count: int) -> Floats:
        if key not in self._streams:
            self._streams[key] = np.random.default_rng([self.profile.seed, zlib.crc32(key.encode())])
        return self._streams[key].random(count)

    def values(self, key: str, count: int) -> Floats:
        return self._at(key, midpoints(self.uniform(key, count)))

    def following(self, key: str, leader: Counts, correlation: float) -> Floats:
        """A value for each of `leader`, tied to it as closely as `correlation` says."""
        shares = midpoints(leader + self.uniform(key, len(leader)))
        return self._at(key, tied(shares, correlation, self.uniform(key, 1)[0]))

    def leaning(self, key: str, values: Counts, lengths: Counts) -> Counts:
        """Deals `values` out again, so that their normal scores have the key's correlation with `lengths` squared."""
        correlation = getattr(self.profile, key)
        scores = ndtri(midpoints(values + self.uniform(key, len(values))))
        order = np.argsort(correlation * standard_squares(lengths) + (1 - correlation**2) ** 0.5 * scores)
        dealt = np.empty_like(values)
        dealt[order] = np.sort(values)
        return dealt

    def above(self, key: str, floors: Counts, sizes: Counts) -> Floats:
        """For each floor, a value from the part of the distribution above it, or its top if there is none.

        Items of about the same size get values from far apart.
        """
        drawn, count = distribution(getattr(self.profile, key)), len(floors)
        if drawn.low == drawn.high:
            return np.full(count, drawn.high)
        passed = drawn.share_up_to(floors.astype(float))
        offset, shift = self.uniform(key, 2)
        shares = tied(midpoints(sizes + self.uniform(key, count)), 0, offset) + (shift - 0.5) / count
        return drawn.at(passed + (1 - passed) * shares)

    def chosen(self, key: str, sizes: Counts) -> Mask:
        """Picks the key's share of some items, from large and small alike."""
        count = len(sizes)
        wanted = round(count * getattr(self.profile, key))
        picked = np.zeros(count, bool)
        if wanted:
            starts = np.arange(wanted + 1) * count // wanted
            places = starts[:-1] + (self.uniform(key, wanted) * np.diff(starts)).astype(np.int64)
            picked[np.argsort(sizes + self.uniform(key, count))[places]] = True
        return picked

    def nearest(self, key: str, sizes: Counts, wanted: int) -> Mask:
        """Picks `wanted` items whose sizes follow the key's distribution, as far as there are such items."""
        order, steps = np.argsort(sizes + self.uniform(key, len(sizes))), np.arange(wanted)
        between = (sizes[order][1:] + sizes[order][:-1]) / 2
        places = np.searchsorted(between, np.sort(self.values(key, wanted)))
        # Two draws may be nearest to one item. The second then takes the next.
        places = np.minimum(np.maximum.accumulate(places - steps), len(sizes) - wanted) + steps
        picked = np.zeros(len(sizes), bool)
        picked[order[places]] = True
        return picked

    def _at(self, key: str, shares: Floats) -> Floats:
        return distribution(getattr(self.profile, key)).at(shares)
