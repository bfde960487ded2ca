"""One search from start to end: an idle run, which sizes the windows and gives a first guess, and then the windows."""

from collections.abc import Callable, Generator
from contextlib import suppress

from dagreplay.capacity.point import Point
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.search import IDLE_BELOW_PLAYS, Searcher
from dagreplay.capacity.sweep_folder import IDLE, Trial, Values
from graphcore.options import DEFAULT_WINDOW_S
from sim.config import Batching

_PLAYS_FOR_A_REPLICA = 8
_TURNS_IN_A_WINDOW, _TARGETS_IN_A_WINDOW = 200, 50
_PASSES_IN_A_WINDOW, _FEWEST_REQUESTS, _MOST_REQUESTS = 2, 2_000, 16_000
_MOST_REPLICAS_FOR_A_PLAY = 4
_STRIDE_FROM_A_PREDICTION = 1.15


def finding(
    given: Values, base: Point, searcher: Searcher, first_guess: float | None = None
) -> Generator[list[Trial], list[PointRow], None]:
    """`base` is the point that has the `given` values, before any window was chosen."""
    axis, options = searcher.axis, base.options
    (idle,) = yield [Trial(given, IDLE)]
    # More replicas may still help a play whose subagents crowd one.
    if idle.status == "failed" or not (idle.meets_targets or axis == "replicas"):
        return
    replicas = base.scenario.config.replicas if isinstance(base.scenario.config, Batching) else 1
    play_s = idle.play_time_mean_s or idle.duration_s or 1
    if axis == "rate":
        searcher.lowest = min(1, IDLE_BELOW_PLAYS / 2 / play_s)

    def plays_at(value: float) -> float:
        load = {"lanes": options.lanes, "rate": options.rate, axis: value}
        return load["lanes"] or (load["rate"] or 0) * play_s

    if axis == "replicas":
        guess = plays_at(1) / _PLAYS_FOR_A_REPLICA
        searcher.highest = min(searcher.highest, max(16, _MOST_REPLICAS_FOR_A_PLAY * plays_at(1)))
    else:
        guess = replicas * _PLAYS_FOR_A_REPLICA / plays_at(1)
    yield from _windows(
        given, searcher, first_guess or guess, lambda value: usual_window_s(base, idle, plays_at(value))
    )


def measuring(
    given: Values, base: Point, searcher: Searcher, predicted: float | None, play_s: float, servers: int
) -> Generator[list[Trial], list[PointRow], None]:
    """A search on a real server, where an idle run of the trace would take days. A play lasts about `play_s`."""
    if predicted:
        searcher.first_stride = _STRIDE_FROM_A_PREDICTION
    guess = predicted or servers * _PLAYS_FOR_A_REPLICA / (play_s if searcher.axis == "rate" else 1)
    yield from _windows(given, searcher, guess, lambda _: base.options.duration_s or DEFAULT_WINDOW_S)


def _windows(
    given: Values, searcher: Searcher, first_guess: float, window_s: Callable[[float], float]
) -> Generator[list[Trial], list[PointRow], None]:
    search = searcher.search(first_guess)
    asked = next(search)
    with suppress(StopIteration):
        while True:
            trials = [Trial({**given, searcher.axis: value}, number, window_s(value)) for value, number in asked]
            asked = search.send((yield trials))


def usual_window_s(base: Point, idle: PointRow, plays: float) -> float:
    """At a light load, long enough for whole passes of the trace.

    A few huge prompts cause most misses. A short window has them by luck, and a pass has each exactly once.
    """
    turn_s, targets = 1 / idle.requests_per_s if idle.requests_per_s else DEFAULT_WINDOW_S, base.targets
    usual_s = max(_TURNS_IN_A_WINDOW * turn_s, _TARGETS_IN_A_WINDOW * (targets.ttft_ms or 0) / 1000)
    shortest_s = base.options.duration_s or max(min(DEFAULT_WINDOW_S, usual_s), 2 * (targets.play_time_s or 0))
    requests = min(max(_PASSES_IN_A_WINDOW * (idle.records or 0), _FEWEST_REQUESTS), _MOST_REQUESTS)
    return max(base.options.duration_s or 0, float(f"{max(shortest_s, requests * turn_s / plays):.2g}"))
