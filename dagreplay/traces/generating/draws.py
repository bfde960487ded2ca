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

    def above(self, key: str, floors: Counts) -> Floats:
        """For each floor, a value from the part of the distribution above it, or its top if there is none."""
        drawn, count = distribution(getattr(self.profile, key)), len(floors)
        if drawn.low == drawn.high:
            return np.full(count, drawn.high)
        passed = drawn.share_up_to(floors.astype(float))
        shares = (midpoints(self.uniform(key, count)) + self.uniform(key, 1)) % 1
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

    def _at(self, key: str, shares: Floats) -> Floats:
        return distribution(getattr(self.profile, key)).at(shares)
