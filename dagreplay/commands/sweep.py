"""`sweep`: simulates or measures a grid of scenarios, and searches for the capacity at each."""

import math
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import attrs

from dagreplay.capacity.finding import finding, measuring
from dagreplay.capacity.grid import LOAD_KEYS, TRACE_KEYS, Axes, BasePoint, checked_axes, require_live
from dagreplay.capacity.options import CoreOptions, SweepOptions
from dagreplay.capacity.search import Searcher
from dagreplay.capacity.sweep_folder import (
    CSV,
    IDLE,
    PREDICTION,
    SweepManifest,
    Trial,
    Values,
    holds_live_sweep,
    point_key,
    prepare_folder,
    read_points,
    write_manifest,
)
from dagreplay.capacity.sweep_result import Sweep
from dagreplay.capacity.sweeping import Asker, Runner, open_pool
from dagreplay.runs.targets import Targets
from dagreplay.runs.writer import new_folder
from dagreplay.server_files.loading import ServerOptions
from dagreplay.server_files.writing import describe
from dagreplay.support.basics import PathLike, as_stored, log
from dagreplay.support.display import format_duration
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
from graphcore.pace import Pace, Timelines
from graphcore.transforms import TraceOptions, apply_options
from graphcore.units import NS_PER_S
from graphcore.wording import counted, option
from live.options import LiveOptions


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
    live: LiveOptions,
    replay: ReplayOptions,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Sweep:
    """Simulate every combination in `vary`, or with targets, search each for the capacity.

    A list in `vary` may mix the names of routers or queues with functions.
    With `url`, the points are measured on that server, and a `server` or `settings` is then their prediction.
    An `out` that holds part of the same sweep is resumed.
    """
    find = plan.find
    if find and not targets:
        raise InputError("--find needs a target. Add --ttft-ms, --itl-ms or --play-time-s.")
    axes = checked_axes(plan.vary or {}, find, _fixed(deployment, replay, shaping))
    if live.urls:
        require_live(axes, find)
    elif attrs.evolve(live, salt="") != LiveOptions(salt=""):
        raise InputError(f"The options for measuring a real server need {option('url')}. Add it, or leave them out.")
    now, later = _split(shaping, axes)
    loaded = loaded_trace(trace, now, read_options)
    options = loaded.replay_options(attrs.evolve(replay, steady=replay.steady or bool(find)))
    if {"lanes", "rate"} & {*axes, find}:  # A run folder's own load gives way.
        options = attrs.evolve(options, lanes=replay.lanes, rate=replay.rate)
    if find == "replicas" and not (options.lanes or options.rate or {"lanes", "rate"} & axes.keys()):
        raise InputError(f"{option('find', find)} needs a load. Add {option('lanes')} or {option('rate')}.")
    base = BasePoint(deployment, options, later, targets, axes)
    grid = base.grid()
    scenarios = [base.point(Trial({**values, **({find: 1} if find else {})})).scenario for values in grid]
    for scenario in scenarios:
        targets.require_measurable(scenario)
    loaded.warn_of_estimates()
    folder = OutputFolder(new_folder("sweep") if out is None else Path(out), "sweep", loaded.files)
    has_python = any(scenario.functions or scenario.latency for scenario in scenarios)
    sweeper = _Sweeper(loaded, base, plan, cores, has_python)
    return sweeper.measure(folder, live, overwrite) if live.urls else sweeper.simulate(folder, overwrite)


@attrs.frozen
class _Sweeper:
    loaded: Trace
    base: BasePoint
    plan: SweepOptions
    cores: CoreOptions
    has_python: bool

    def simulate(self, folder: OutputFolder, overwrite: bool) -> Sweep:
        base, find, manifest = self.base, self.plan.find, _manifest(self.loaded, self.base, self.plan)

        def search(given: Values) -> Asker:
            assert find
            searcher = Searcher(find, base.targets.attainment, self.plan.budget_requests)
            return finding(given, base.point(Trial(given, IDLE)), searcher)

        def work() -> None:
            with (
                closing(open_pool(self.loaded.graph, self.cores.jobs, self.cores.ray)) as pool,
                progress_bar("Sweeping", None if find else len(base.grid())) as show,
            ):
                self._evaluate(Runner(folder.path, base.point, pool, show, manifest.points), search)

        with folder.locked():
            prepare_folder(folder, manifest, overwrite=overwrite, has_python=self.has_python)
            return _concluded_after(work, folder.path, manifest, base.grid())

    def measure(self, folder: OutputFolder, live: LiveOptions, overwrite: bool) -> Sweep:
        # Imported only now, so that a simulated sweep need not wait for the HTTP client.
        from dagreplay.commands.live_points import LivePool, as_live

        base, plan, graph = self.base, self.plan, self.loaded.graph
        manifest = as_live(_manifest(self.loaded, base, plan), live, graph)
        manifest.has_prediction = base.deployment != ServerOptions()

        def work() -> None:
            predicted = self._predict(folder, owns_runs) if manifest.has_prediction else {}

            def search(given: Values) -> Asker:
                assert plan.find
                searcher = Searcher(plan.find, base.targets.attainment, math.inf, budget_windows=plan.budget_windows)
                point, guess = base.point(Trial(given, IDLE)), predicted.get(point_key(given))
                lengths_ns = Timelines(apply_options(graph, point.shaping)[0]).lengths_ns(Pace())
                return measuring(given, point, searcher, guess, fmean(lengths_ns) / NS_PER_S, len(live.urls))

            self._announce()
            has_run = any(point.row.status != "failed" for point in read_points(folder.path).values())
            pool = LivePool(self.loaded, live, folder.path, owns_runs, has_run)
            self._evaluate(Runner(folder.path, base.point, pool, lambda _: None, manifest.points), search)

        with folder.locked():
            owns_runs = overwrite or holds_live_sweep(folder.path)
            prepare_folder(folder, manifest, overwrite=overwrite, has_python=False)
            return _concluded_after(work, folder.path, manifest, base.grid())

    def _evaluate(self, runner: Runner, search: Callable[[Values], Asker]) -> None:
        if self.plan.find:
            runner.run_together(map(search, self.base.grid()))
        else:
            runner.rows([Trial(values) for values in self.base.grid()])

    def _predict(self, folder: OutputFolder, owns_runs: bool) -> dict[bytes, float | None]:
        """Simulates the same sweep, and returns its answers. A live prompt never repeats a reply, so nor do these."""
        log.info("Simulating the prediction.")
        shaping = self.base.shaping
        if self.loaded.graph.repeated_replies:
            shaping = attrs.evolve(shaping, cached_replies="never")
        twin = attrs.evolve(self, base=attrs.evolve(self.base, shaping=shaping))
        inner = attrs.evolve(folder, path=folder.path / PREDICTION)
        inner.require_free(overwrite=owns_runs)
        return {point_key(answer.given): answer.value for answer in twin.simulate(inner, overwrite=True).answers}

    def _announce(self) -> None:
        find, points = self.plan.find, self.base.grid()
        options = self.base.point(Trial({**points[0], **({find: 1} if find else {})})).options
        if options.steady:
            runs = len(points) * (self.plan.budget_windows if find else 1)
            each_s = (options.warmup_s or 0) + (options.duration_s or 0)
            log.info(
                f"Measuring {'up to ' * bool(find)}{counted(runs, 'window')}: {format_duration(runs * each_s)}, and "
                "the time to prime and drain each. Ctrl-C stops it, and the same command with this --out resumes."
            )


def _concluded_after(work: Callable[[], None], folder: Path, manifest: SweepManifest, grid: list[Values]) -> Sweep:
    try:
        with signals_raised():
            work()
    except Interrupted as interrupt:
        interrupt.result = _conclude(folder, manifest, grid)
        raise
    manifest.complete = True
    return _conclude(folder, manifest, grid)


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


def _manifest(loaded: Trace, base: BasePoint, plan: SweepOptions) -> SweepManifest:
    sets_load = bool({"lanes", "rate"} & {*base.axes, plan.find})
    later = {key: value for key, value in attrs.asdict(base.shaping).items() if value != getattr(TraceOptions(), key)}
    return SweepManifest(
        dagreplay_version=VERSION,
        started_at=datetime.now(UTC).isoformat(),
        sources=[attrs.asdict(source) for source in loaded.sources],
        trace_digest=write_graph(loaded.graph),
        plays=len(loaded.graph.plays),
        options=as_stored({**loaded.options(), **later, **attrs.asdict(base.options)}),
        server=as_stored(describe(base.deployment.scenario())),
        targets=as_stored(attrs.asdict(base.targets)),
        vary={key: list(values) for key, values in base.axes.items()},
        find=plan.find,
        cautions=loaded.cautions(
            sets_arrivals=sets_load or bool(base.options.lanes or base.options.rate), steady=base.options.steady
        ),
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
