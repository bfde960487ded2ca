"""From the values that a sweep varies to its points."""

import itertools
import math
import zlib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import attrs
import msgspec

from dagreplay.capacity.options import Axis
from dagreplay.capacity.point import Point
from dagreplay.capacity.sweep_folder import IDLE, Trial, Values
from dagreplay.runs.targets import Targets
from dagreplay.server_files.loading import ServerOptions, load_scenario
from dagreplay.support.basics import as_stored
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from graphcore.wording import option

_MOST_POINTS = 100_000
LOAD_KEYS = ("lanes", "rate", "seed")
TRACE_KEYS = tuple(attrs.fields_dict(TraceOptions))
_OWN_KEYS = {*LOAD_KEYS, *TRACE_KEYS}

Axes = dict[str, dict[Any, Any]]
"""For each key that is varied, from a value as the table shows it to the value itself. They differ for a function."""


@attrs.frozen
class BasePoint:
    """What all points of a sweep have in common."""

    deployment: ServerOptions
    options: ReplayOptions
    shaping: TraceOptions
    targets: Targets
    axes: Axes

    def grid(self) -> list[Values]:
        return [dict(zip(self.axes, values, strict=True)) for values in itertools.product(*self.axes.values())]

    def point(self, trial: Trial) -> Point:
        keys = {key: self.axes.get(key, {}).get(value, value) for key, value in trial.values.items()}
        options = _with(self.options, {key: keys[key] for key in LOAD_KEYS if key in keys})
        shaping = _with(self.shaping, {key: keys[key] for key in TRACE_KEYS if key in keys})
        settings = {**(self.deployment.settings or {}), **{k: v for k, v in keys.items() if k not in _OWN_KEYS}}
        scenario = load_scenario(self.deployment.server, settings, option="--set or --vary")
        if trial.window == IDLE:
            return Point(scenario, options, shaping, self.targets, idle=True)
        if trial.window_s is not None:
            # Each window has a seed of its own. But two grid points share theirs, which makes them easier to compare.
            searched = [value for key, value in trial.values.items() if key not in self.axes]
            seed = zlib.crc32(f"{options.seed or 0} {searched} {trial.window}".encode()) // 2
            options = attrs.evolve(options, seed=seed, duration_s=trial.window_s)
        return Point(scenario, options.settled(self.targets.play_time_s), shaping, self.targets, name=trial.name())


def _with(options: Any, changes: Values) -> Any:
    for key, value in changes.items():
        try:
            msgspec.convert(value, attrs.fields_dict(type(options))[key].type)
        except msgspec.ValidationError as error:
            raise InputError(f"{option('vary')} {key} cannot be {value!r}. {str(error).replace('`', '')}.") from None
    return attrs.evolve(options, **changes)


def _labelled(key: str, values: Iterable[Any]) -> dict[Any, Any]:
    labelled: dict[Any, Any] = {}
    for value in [values] if isinstance(values, str) or callable(values) else values:
        if not callable(value):
            if (stored := as_stored(value)) is None and value is not None:  # JSON has no other way to write them.
                raise InputError(f"{option('vary')} {key} takes finite numbers, not {value!r}.")
            labelled[stored] = stored
        elif value not in labelled.values():
            name = f"{getattr(value, '__name__', type(value).__name__).strip('<>')}()"
            names = itertools.chain([name], (f"{name} {number}" for number in itertools.count(2)))
            labelled[next(label for label in names if label not in labelled)] = value
    return labelled


def require_live(axes: Axes, find: Axis | None) -> None:
    if key := next((key for key in (*axes, find) if key and key not in _OWN_KEYS), None):
        raise InputError(
            f"With {option('url')}, a sweep can vary the load and the trace, but not the server's {key}. "
            "Run a sweep for each server, or simulate."
        )


def checked_axes(vary: Mapping[str, Iterable[Any]], find: Axis | None, fixed: Mapping[str, Any]) -> Axes:
    """`fixed` has the options and settings that were given one value."""
    try:
        names = {key: own if (own := key.replace("-", "_")) in _OWN_KEYS else key for key in vary}
        axes = {names[key]: _labelled(key, values) for key, values in vary.items()}
    except (TypeError, AttributeError):
        raise InputError("vary takes a list of numbers, names or functions for each key.") from None
    for key in axes.keys() - _OWN_KEYS:
        if near := get_close_matches(key, _OWN_KEYS, n=1, cutoff=0.85):
            raise InputError(f"{option('vary')} has no key {key!r}. Did you mean {near[0]!r}?")
    if not (axes or find) or not all(axes.values()):
        raise InputError("There is nothing to sweep. Add --vary KEY=A,B or --find lanes.")
    if twice := (fixed.keys() & {*axes, find}) | ({find} & axes.keys()):
        raise InputError(f"{twice.pop()} is given in two ways. Keep one of --vary, --find and the fixed value.")
    if math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise InputError(f"The grid has over {_MOST_POINTS:,} points. Vary fewer values.")
    return axes
