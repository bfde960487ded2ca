"""`sweep`: simulates a grid of scenarios, and searches for the capacity at each."""

import itertools
import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Unpack

import attrs
import msgspec

from dagreplay.interrupts import Interrupted, signals_raised
from dagreplay.output import replacing
from dagreplay.ownership import OutputFolder
from dagreplay.planning.local_cores import LocalPool, Pool
from dagreplay.planning.point import PLAYS_PER_LANE, Point, Row, Targets
from dagreplay.planning.search import Search, find_edge
from dagreplay.planning.sweep_folder import (
    CSV,
    POINTS,
    Axis,
    StoredPoint,
    SweepManifest,
    Values,
    point_key,
    prepare_folder,
    read_points,
    write_manifest,
)
from dagreplay.planning.sweep_result import Sweep
from dagreplay.progress import progress_bar
from dagreplay.replay.server_file import ServerLike, Settings, describe, load_scenario
from dagreplay.runs.graph_file import write_graph
from dagreplay.runs.writer import as_stored, new_folder
from dagreplay.traces.trace import PathLike, TraceKeywords, TraceLike, load, log
from dagreplay.version import VERSION
from graphcore.errors import InputError, require_count
from graphcore.graph import Graph
from graphcore.options import OnError, ReplayOptions
from graphcore.transforms import TraceOptions
from sim.config import Recorded

_MOST_REPLICAS_SEARCHED = 1024
_MOST_POINTS = 100_000
_OWN_KEYS = ("lanes", "time_scale")


def sweep(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    find: Axis | None = None,
    ttft_ms: float | None = None,
    itl_ms: float | None = None,
    play_time_s: float | None = None,
    attainment: float = 0.9,
    server: ServerLike = None,
    settings: Settings | None = None,
    lanes: int | None = None,
    on_error: OnError = "stop-play",
    duration_s: float | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    **options: Unpack[TraceKeywords],
) -> Sweep:
    """Simulate every combination in `vary`, whose keys are `lanes`, `time_scale` or server keys.

    With targets, `find` searches each combination for the most `lanes` or fewest `replicas` that meet them.
    Points run on `jobs` cores (all by default), or on the Ray cluster at `ray`. An `out` that holds
    part of the same sweep is resumed.
    """
    targets = Targets(ttft_ms=ttft_ms, itl_ms=itl_ms, play_time_s=play_time_s, attainment=attainment)
    base = _Base(
        server, dict(settings or {}), ReplayOptions(lanes=lanes, on_error=on_error, duration_s=duration_s), targets
    )
    require_count("--jobs", jobs)
    axes = _checked_axes(vary or {}, find, base, options.get("time_scale"))
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for values in grid:
        base.point({**values, **({find: 1} if find else {})})
    loaded = load(trace, **options)
    loaded.warn_of_estimates()
    graph, scenario = loaded.graph, load_scenario(server, settings)
    if isinstance(scenario.config, Recorded) and "model" not in axes and (ttft_ms or itl_ms):
        raise InputError("The recorded model has no token times. Use --play-time-s, or another model.")
    if find == "lanes" and len(graph.plays) < PLAYS_PER_LANE:
        raise InputError("One play cannot keep even one lane busy. Make more with --repeat.")
    manifest = SweepManifest(
        dagreplay_version=VERSION,
        trace_digest=write_graph(graph),
        plays=len(graph.plays),
        options=as_stored({**loaded.options(), **attrs.asdict(base.options)}),
        server=as_stored(describe(scenario)),
        targets=as_stored(attrs.asdict(targets)),
        vary=axes,
        find=find,
        cautions=loaded.cautions(1 if find == "lanes" or "lanes" in axes else lanes),
    )
    folder = OutputFolder(new_folder("sweep") if out is None else Path(out), "sweep", loaded.files)
    with folder.locked():
        prepare_folder(folder, manifest, overwrite=overwrite, has_python=bool(scenario.router or scenario.latency))
        return _swept(folder.path, manifest, graph, base, grid, jobs, ray)


def _swept(
    folder: Path,
    manifest: SweepManifest,
    graph: Graph,
    base: "_Base",
    grid: list[Values],
    jobs: int | None,
    ray: str | None,
) -> Sweep:
    find = manifest.find
    try:
        with signals_raised(), closing(_open_pool(graph, jobs, ray)) as pool:
            runner = _Runner(folder, base, pool, manifest.points)
            if find:
                highest = len(graph.plays) // PLAYS_PER_LANE if find == "lanes" else _MOST_REPLICAS_SEARCHED
                runner.search(grid, find, highest)
            else:
                runner.rows(grid)
    except Interrupted as interrupt:
        interrupt.result = _conclude(folder, manifest, grid)
        raise
    manifest.complete = True
    return _conclude(folder, manifest, grid)


@attrs.frozen
class _Base:
    server: ServerLike
    settings: dict[str, Any]
    options: ReplayOptions
    targets: Targets

    def point(self, values: Values) -> Point:
        keys = dict(values)
        options = attrs.evolve(self.options, lanes=keys.pop("lanes", self.options.lanes))
        time_scale = keys.pop("time_scale", None)
        if not isinstance(time_scale, int | float | None):
            raise InputError(f"--vary time_scale takes numbers, not {time_scale!r}.")
        scenario = load_scenario(self.server, self.settings | keys, option="--set or --vary")
        return Point(scenario, options, TraceOptions(time_scale=time_scale).time_scale, self.targets)


def _finite(key: str, value: object) -> Any:
    stored = as_stored(value)
    if stored is None and value is not None:  # JSON has no other way to write them.
        raise InputError(f"--vary {key} takes finite numbers, not {value!r}.")
    return stored


def _checked_axes(
    vary: Mapping[str, Iterable[Any]], find: Axis | None, base: _Base, time_scale: float | None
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
    if find not in (None, "lanes", "replicas"):
        raise InputError(f"--find takes lanes or replicas, not {find!r}.")
    if not (axes or find) or not all(axes.values()):
        raise InputError("There is nothing to sweep. Add --vary KEY=A,B or --find lanes.")
    if find and not base.targets:
        raise InputError("--find needs a target. Add --ttft-ms, --itl-ms or --play-time-s.")
    fixed = {
        key
        for key, value in {"lanes": base.options.lanes, "time_scale": time_scale, **base.settings}.items()
        if value is not None
    }
    if twice := (fixed & {*axes, find}) | ({find} & axes.keys()):
        raise InputError(f"{twice.pop()} is given in two ways. Keep one of --vary, --find and the fixed value.")
    if math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise InputError(f"The grid has over {_MOST_POINTS:,} points. Vary fewer values.")
    return axes


def _open_pool(graph: Graph, jobs: int | None, ray: str | None) -> Pool:
    pickled = pickle.dumps(Graph(graph.plays, graph.prompts), pickle.HIGHEST_PROTOCOL)  # Without recorded text.
    if ray is None:
        return LocalPool(pickled, jobs)
    try:
        from dagreplay.planning.ray_cluster import RayPool
    except ModuleNotFoundError:
        raise InputError('--ray needs Ray. In the dagreplay checkout, run: pip install ".[ray]"') from None
    return RayPool(pickled, ray)


class _Runner:
    def __init__(self, folder: Path, base: _Base, pool: Pool, visited: list[Values]) -> None:
        self._folder, self._base, self._pool, self._visited = folder, base, pool, visited
        self._done = {key: point.row for key, point in read_points(folder).items() if point.row["status"] != "failed"}
        if self._done:
            log.info(f"Resuming: {folder} already holds {len(self._done):,} points.")

    def rows(self, wanted: Sequence[Values]) -> list[Row]:
        self._visited += wanted
        todo = [values for values in wanted if point_key(values) not in self._done]
        with progress_bar("Sweeping", len(todo)) as show, (self._folder / POINTS).open("ab", buffering=0) as file:
            for count, (position, row) in enumerate(self._pool.evaluate([self._base.point(v) for v in todo]), 1):
                file.write(msgspec.json.encode(StoredPoint(todo[position], row)) + b"\n")
                self._done[point_key(todo[position])] = row
                show(count)
        return [self._done[point_key(values)] for values in wanted]

    def search(self, grid: list[Values], axis: Axis, highest: int) -> None:
        """All searches advance together, so that each round fills the cores."""
        searches = [find_edge(highest, may_peak=axis == "replicas") for _ in grid]
        asking: list[tuple[Values, Search, list[int]]] = [
            (given, s, next(s)) for given, s in zip(grid, searches, strict=True)
        ]
        while asking:
            rows = iter(self.rows([{**given, axis: value} for given, _, values in asking for value in values]))
            asked, asking = asking, []
            for given, search, values in asked:
                found = list(itertools.islice(rows, len(values)))
                if any(row["status"] == "failed" or row["underloaded"] for row in found):
                    continue
                with suppress(StopIteration):
                    asking.append(
                        (
                            given,
                            search,
                            search.send(
                                [(row["meets_targets"] == (axis == "replicas"), row["attainment"]) for row in found]
                            ),
                        )
                    )


def _conclude(folder: Path, manifest: SweepManifest, grid: list[Values]) -> Sweep:
    from dagreplay.reporting.exports import write_csv
    from dagreplay.reporting.page import report

    order = {point_key(values): position for position, values in enumerate(grid)}
    manifest.points.sort(
        key=lambda v: (order[point_key({key: v[key] for key in manifest.vary})], v.get(manifest.find or "", 0))
    )
    write_manifest(folder, manifest)
    result = Sweep(folder, manifest)
    with replacing(folder / CSV) as file:
        write_csv(result.table, file)
    report(result)
    return result
