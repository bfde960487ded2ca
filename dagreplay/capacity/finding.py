"""One search from start to end: an idle run, which sizes the windows and gives a first guess, and then the windows."""

import math
from collections.abc import Generator
from contextlib import suppress

from dagreplay.capacity.point import Point
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.search import MOST_REPLICAS, Searcher
from dagreplay.capacity.sweep_folder import IDLE, Trial, Values
from graphcore.options import DEFAULT_WINDOW_S
from sim.config import Batching

_PLAYS_FOR_A_REPLICA = 8
_TURNS_IN_A_WINDOW, _TARGETS_IN_A_WINDOW = 200, 50
_MOST_REPLICAS_FOR_A_PLAY = 4


def finding(given: Values, base: Point, searcher: Searcher) -> Generator[list[Trial], list[PointRow], None]:
    """`base` is the point that has the `given` values, before any window was chosen."""
    axis = searcher.axis
    (idle,) = yield [Trial(given, IDLE)]
    # More replicas may still help a play whose subagents crowd one.
    if idle.status == "failed" or not (idle.meets_targets or axis == "replicas"):
        return
    window_s = base.options.duration_s or _window_s(base, idle)
    replicas = base.scenario.config.replicas if isinstance(base.scenario.config, Batching) else 1
    play_s = idle.play_time_mean_s or idle.duration_s or 1
    if axis == "replicas":
        plays = base.options.lanes or (base.options.rate or 0) * play_s
        guess = plays / _PLAYS_FOR_A_REPLICA
        searcher.highest = min(MOST_REPLICAS, max(16, _MOST_REPLICAS_FOR_A_PLAY * plays))
    else:
        guess = replicas * _PLAYS_FOR_A_REPLICA / (play_s if axis == "rate" else 1)
    search = searcher.search(guess)
    asked = next(search)
    with suppress(StopIteration):
        while True:
            asked = search.send((yield [Trial({**given, axis: value}, window, window_s) for value, window in asked]))


def _window_s(base: Point, idle: PointRow) -> float:
    """The usual window, unless turns are so quick that far less time holds enough of them."""
    turn_s = 1 / idle.requests_per_s if idle.requests_per_s else DEFAULT_WINDOW_S
    targets = base.targets
    enough_s = max(_TURNS_IN_A_WINDOW * turn_s, _TARGETS_IN_A_WINDOW * (targets.ttft_ms or 0) / 1000)
    unit_s = 10.0 ** math.floor(math.log10(enough_s))
    rounded_s = next(round(step * unit_s, 9) for step in (1, 2, 5, 10) if step * unit_s >= enough_s)
    return max(min(DEFAULT_WINDOW_S, rounded_s), 2 * (targets.play_time_s or 0))
