"""`sweep`: simulates a grid of scenarios, and searches for the capacity at each."""

import itertools
from contextlib import closing
from pathlib import Path

import attrs

from dagreplay.capacity.grid import BasePoint, checked_axes
from dagreplay.capacity.options import SweepOptions, Targets
from dagreplay.capacity.point import PLAYS_PER_LANE
from dagreplay.capacity.sweep_folder import (
    CSV,
    SweepManifest,
    Values,
    point_key,
    prepare_folder,
    write_manifest,
)
from dagreplay.capacity.sweep_result import Sweep
from dagreplay.capacity.sweeping import Runner, open_pool
from dagreplay.runs.writer import new_folder
from dagreplay.server_files.loading import ServerOptions
from dagreplay.server_files.writing import describe
from dagreplay.support.basics import PathLike, as_stored
from dagreplay.support.interrupts import Interrupted, signals_raised
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import OutputFolder
from dagreplay.support.version import VERSION
from dagreplay.traces.graph_file import write_graph
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_trace
from graphcore.errors import InputError
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from sim.config import Recorded

_MOST_REPLICAS_SEARCHED = 1024


@with_keywords
def sweep(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    plan: SweepOptions,
    targets: Targets,
    deployment: ServerOptions,
    replay: ReplayOptions,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Sweep:
    """Simulate every combination in `vary`, or with targets, search each for the capacity.

    An `out` that holds part of the same sweep is resumed.
    """
    base, find = BasePoint(deployment, replay, targets), plan.find
    axes = checked_axes(plan.vary or {}, find, base, shaping.time_scale)
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for values in grid:
        base.point({**values, **({find: 1} if find else {})})
    loaded = loaded_trace(trace, shaping, read_options)
    base = attrs.evolve(base, options=(replay := loaded.replay_options(replay)))
    loaded.warn_of_estimates()
    graph, scenario = loaded.graph, deployment.scenario()
    if isinstance(scenario.config, Recorded) and "model" not in axes and (targets.ttft_ms or targets.itl_ms):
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
        cautions=loaded.cautions(1 if find == "lanes" or "lanes" in axes else replay.lanes),
    )
    folder = OutputFolder(new_folder("sweep") if out is None else Path(out), "sweep", loaded.files)
    with folder.locked():
        prepare_folder(folder, manifest, overwrite=overwrite, has_python=bool(scenario.functions or scenario.latency))
        try:
            with signals_raised(), closing(open_pool(graph, plan.jobs, plan.ray)) as pool:
                runner = Runner(folder.path, base, pool, manifest.points)
                if find:
                    highest = len(graph.plays) // PLAYS_PER_LANE if find == "lanes" else _MOST_REPLICAS_SEARCHED
                    runner.search(grid, find, highest)
                else:
                    runner.rows(grid)
        except Interrupted as interrupt:
            interrupt.result = _conclude(folder.path, manifest, grid)
            raise
        manifest.complete = True
        return _conclude(folder.path, manifest, grid)


def _conclude(folder: Path, manifest: SweepManifest, grid: list[Values]) -> Sweep:
    # Imported only now, so that the workers need not wait for the plotting libraries.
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
