"""From the values that a sweep varies to its points."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import attrs

from dagreplay.capacity.options import Axis, Targets
from dagreplay.capacity.point import Point
from dagreplay.capacity.sweep_folder import Values
from dagreplay.server_files.loading import ServerOptions, load_scenario
from dagreplay.support.basics import as_stored
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions

_MOST_POINTS = 100_000
_OWN_KEYS = ("lanes", "time_scale")


@attrs.frozen
class BasePoint:
    """What all points of a sweep have in common."""

    deployment: ServerOptions
    options: ReplayOptions
    targets: Targets

    def point(self, values: Values) -> Point:
        keys = dict(values)
        options = attrs.evolve(self.options, lanes=keys.pop("lanes", self.options.lanes))
        time_scale = keys.pop("time_scale", None)
        if not isinstance(time_scale, int | float | None):
            raise InputError(f"--vary time_scale takes numbers, not {time_scale!r}.")
        scenario = load_scenario(
            self.deployment.server, {**(self.deployment.settings or {}), **keys}, option="--set or --vary"
        )
        return Point(scenario, options, TraceOptions(time_scale=time_scale).time_scale, self.targets)


def _finite(key: str, value: object) -> Any:
    stored = as_stored(value)
    if stored is None and value is not None:  # JSON has no other way to write them.
        raise InputError(f"--vary {key} takes finite numbers, not {value!r}.")
    return stored


def checked_axes(
    vary: Mapping[str, Iterable[Any]], find: Axis | None, base: BasePoint, time_scale: float | None
) -> dict[str, list[Any]]:
    try:
        axes = {
            key.replace("time-scale", "time_scale"): list(
                dict.fromkeys(_finite(key, value) for value in ([values] if isinstance(values, str) else values))
            )
            for key, values in vary.items()
        }
    except (TypeError, AttributeError):
        raise InputError("vary takes a list of numbers or names for each key. Give a function in settings.") from None
    for key in axes.keys() - _OWN_KEYS:
        if near := get_close_matches(key, _OWN_KEYS, n=1, cutoff=0.75):
            raise InputError(f"--vary has no key {key!r}. Did you mean {near[0]!r}?")
    if not (axes or find) or not all(axes.values()):
        raise InputError("There is nothing to sweep. Add --vary KEY=A,B or --find lanes.")
    if find and not base.targets:
        raise InputError("--find needs a target. Add --ttft-ms, --itl-ms or --play-time-s.")
    fixed = {
        key
        for key, value in {
            "lanes": base.options.lanes,
            "time_scale": time_scale,
            **(base.deployment.settings or {}),
        }.items()
        if value is not None
    }
    if twice := (fixed & {*axes, find}) | ({find} & axes.keys()):
        raise InputError(f"{twice.pop()} is given in two ways. Keep one of --vary, --find and the fixed value.")
    if math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise InputError(f"The grid has over {_MOST_POINTS:,} points. Vary fewer values.")
    return axes
