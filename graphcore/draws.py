"""Seeded draws. Each is a pure function of its seed, its purpose and its number, on any version of Python."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count

from graphcore.units import NS_PER_S


def uniforms(seed: int, purpose: str) -> Iterator[float]:
    """Above 0 and below 1."""
    stem = f"{seed}:{purpose}:".encode()
    for number in count():
        digest = blake2b(b"%b%d" % (stem, number), digest_size=6).digest()
        yield (int.from_bytes(digest) + 0.5) / 2**48


def shuffled(size: int, draws: Iterator[float]) -> Iterator[int]:
    """The numbers below `size`. One draw for each as it is asked for, so that a new pass never holds up a live run."""
    moved: dict[int, int] = {}
    for last in reversed(range(size)):
        chosen = int(next(draws) * (last + 1))
        yield moved.get(chosen, chosen)
        moved[chosen] = moved.get(last, last)
        moved.pop(last, None)


def poisson_times_ns(per_s: float, draws: Iterator[float]) -> Iterator[int]:
    at_ns = 0
    for draw in draws:
        at_ns += round(-math.log(draw) / per_s * NS_PER_S)
        yield at_ns
