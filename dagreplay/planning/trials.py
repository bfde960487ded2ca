"""The simulations that a plan asks for: a design at a size, under the load or a share of it."""

import zlib
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import attrs
import msgspec
from msgspec.structs import replace

from dagreplay.capacity.point import Point
from dagreplay.capacity.rows import PointRow
from dagreplay.capacity.sweep_folder import IDLE, Trial
from dagreplay.planning.designs import Design, Fleet
from dagreplay.runs.targets import Targets
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from sim.scenario import Scenario

_Found = TypeVar("_Found")
Asking: TypeAlias = Generator[list[Trial], list[PointRow], _Found]
"""Yields the trials that it wants next, is sent their rows, and returns what it found."""

SIZE = "replicas"
"""A trial's key for the size. The capacity search knows that axis by this name."""
LOAD_DIVISOR = "load_divisor"
_IDLE_REPLICAS = 8
_ROUGH_WITHIN = 0.1


@attrs.frozen
class Job:
    """What all of a plan's trials have in common."""

    fleet: Fleet
    options: ReplayOptions
    targets: Targets

    def point(self, trial: Trial) -> Point:
        design, options = msgspec.convert(trial.values, Design), self.options
        server = self.fleet.server(design, trial.values.get(SIZE, 1))
        if trial.window == IDLE:
            # Its miss rules a layout out, so it gets the best case: room for subagents, and a router that sees all.
            roomy = replace(server, replicas=_IDLE_REPLICAS, router="prefix")
            return Point(Scenario(roomy), options, TraceOptions(), self.targets, idle=True)
        divisor = trial.values.get(LOAD_DIVISOR, 1)
        # Screening gives every design the same plays at the same moments. Confirming draws others, for each window,
        # so that a design which won by the luck of that one draw does not keep it.
        draw = "screening" if trial.window is None else f"{trial.values[SIZE]} {trial.window}"
        options = attrs.evolve(
            options,
            lanes=options.lanes and round(options.lanes / divisor),
            rate=options.rate and options.rate / divisor,
            seed=zlib.crc32(f"{options.seed or 0} {draw}".encode()) // 2,
            duration_s=trial.window_s,
        )
        return Point(Scenario(server), options.settled(self.targets.play_time_s), TraceOptions(), self.targets)


def roughly_smallest(trial_at: Callable[[int], Trial], size: int, most: int, stride: float) -> Asking[int | None]:
    """Bisects with one window for each size, starting from `size`. None if `most` misses the targets too."""
    misses, meets = 0, None
    while True:
        (row,) = yield [trial_at(size)]
        misses, meets = (misses, size) if row.meets_targets else (size, meets)
        if meets is None:
            if size >= most:
                return None
            size = min(most, max(size + 1, round(size * stride)))
        elif meets - misses <= max(1, _ROUGH_WITHIN * meets):
            return meets
        else:
            wanted = (misses * meets) ** 0.5 if misses else meets / stride
            size = min(max(misses + 1, round(wanted)), meets - 1)
        stride = min(2, stride**2)
