"""`sweep`: simulates a grid of scenarios, and searches for the capacity at each."""

from contextlib import closing
from pathlib import Path
from typing import Any

import attrs

from dagreplay.capacity.finding import finding
from dagreplay.capacity.grid import LOAD_KEYS, TRACE_KEYS, Axes, BasePoint, checked_axes
from dagreplay.capacity.options import CoreOptions, SweepOptions
from dagreplay.capacity.search import Searcher
from dagreplay.capacity.sweep_folder import (
    CSV,
    IDLE,
    SweepManifest,
    Trial,
    Values,
    point_key,
    prepare_folder,
    write_manifest,
)
from dagreplay.capacity.sweep_result import Sweep
from dagreplay.capacity.sweeping import Runner, open_pool
from dagreplay.runs.targets import Targets
from dagreplay.runs.writer import new_folder
from dagreplay.server_files.loading import ServerOptions
from dagreplay.server_files.writing import describe
from dagreplay.support.basics import PathLike, as_stored
from dagreplay.support.interrupts import Interrupted, signals_raised
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import OutputFolder
from dagreplay.support.progress import progress_bar
from dagreplay.support.version import VERSION
from dagreplay.traces.graph_file import write_graph
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import Trace, TraceLike, loaded_trace
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions


@with_keywords
def sweep(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    plan: SweepOptions,
    cores: CoreOptions,
    targets: Targets,
    deployment: ServerOptions,
    replay: ReplayOptions,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Sweep:
    """Simulate every combination in `vary`, or with targets, search each for the capacity.

    A list in `vary` may mix the names of routers or queues with functions.
    An `out` that holds part of the same sweep is resumed.
    """
    find = plan.find
    if find and not targets:
        raise InputError("--find needs a target. Add --ttft-ms, --itl-ms or --play-time-s.")
    axes = checked_axes(plan.vary or {}, find, _fixed(deployment, replay, shaping))
    now, later = _split(shaping, axes)
    loaded = loaded_trace(trace, now, read_options)
    sets_load = bool({"lanes", "rate"} & {*axes, find})
    options = loaded.replay_options(attrs.evolve(replay, steady=replay.steady or bool(find)))
    if sets_load:  # A run folder's own load gives way.
        options = attrs.evolve(options, lanes=replay.lanes, rate=replay.rate)
    base = BasePoint(deployment, options, later, targets, axes)
    grid = base.grid()
    scenarios = [base.point(Trial({**values, **({find: 1} if find else {})})).scenario for values in grid]
    for scenario in scenarios:
        targets.require_measurable(scenario)
    loaded.warn_of_estimates()
    manifest = _manifest(loaded, base, plan, sets_load)
    folder = OutputFolder(new_folder("sweep") if out is None else Path(out), "sweep", loaded.files)
    with folder.locked():
        has_python = any(scenario.functions or scenario.latency for scenario in scenarios)
        prepare_folder(folder, manifest, overwrite=overwrite, has_python=has_python)
        try:
            with (
                signals_raised(),
                closing(open_pool(loaded.graph, cores.jobs, cores.ray)) as pool,
                progress_bar("Sweeping", None if find else len(grid)) as show,
            ):
                runner = Runner(folder.path, base.point, pool, show, manifest.points)
                if find:
                    runner.run_together(
                        finding(
                            given,
                            base.point(Trial(given, IDLE)),
                            Searcher(find, targets.attainment, plan.budget_requests),
                        )
                        for given in grid
                    )
                else:
                    runner.rows([Trial(values) for values in grid])
        except Interrupted as interrupt:
            interrupt.result = _conclude(folder.path, manifest, grid)
            raise
        manifest.complete = True
        return _conclude(folder.path, manifest, grid)


def _fixed(deployment: ServerOptions, replay: ReplayOptions, shaping: TraceOptions) -> dict[str, Any]:
    usual = attrs.asdict(TraceOptions())
    shaped = {key: value for key, value in attrs.asdict(shaping).items() if value != usual[key]}
    load = {key: value for key in LOAD_KEYS if (value := getattr(replay, key)) is not None}
    return {**shaped, **load, **(deployment.settings or {})}


def _split(shaping: TraceOptions, axes: Axes) -> tuple[TraceOptions, TraceOptions]:
    """What to do to the trace once, and what for each point. Options must keep their order, varied or not."""
    varied = axes.keys() & TRACE_KEYS
    if not varied:
        return shaping, TraceOptions()
    if varied & {"only", "plays"}:
        return TraceOptions(), shaping
    return TraceOptions(only=shaping.only, plays=shaping.plays), attrs.evolve(shaping, only=None, plays=None)


def _manifest(loaded: Trace, base: BasePoint, plan: SweepOptions, sets_load: bool) -> SweepManifest:
    later = {key: value for key, value in attrs.asdict(base.shaping).items() if value != getattr(TraceOptions(), key)}
    return SweepManifest(
        dagreplay_version=VERSION,
        trace_digest=write_graph(loaded.graph),
        plays=len(loaded.graph.plays),
        options=as_stored({**loaded.options(), **later, **attrs.asdict(base.options)}),
        server=as_stored(describe(base.deployment.scenario())),
        targets=as_stored(attrs.asdict(base.targets)),
        vary={key: list(values) for key, values in base.axes.items()},
        find=plan.find,
        cautions=loaded.cautions(sets_arrivals=sets_load or bool(base.options.lanes or base.options.rate)),
    )


def _conclude(folder: Path, manifest: SweepManifest, grid: list[Values]) -> Sweep:
    # Imported only now, so that the workers need not wait for the plotting libraries.
    from dagreplay.reporting.exports import write_csv
    from dagreplay.reporting.page import report

    order = {point_key(values): position for position, values in enumerate(grid)}
    manifest.points = list({point_key(values): values for values in manifest.points}.values())
    manifest.points.sort(
        key=lambda v: (order[point_key({key: v[key] for key in manifest.vary})], v.get(manifest.find or "", 0))
    )
    write_manifest(folder, manifest)
    result = Sweep(folder, manifest)
    with replacing(folder / CSV) as file:
        write_csv(result.table, file)
    report(result)
    return result
