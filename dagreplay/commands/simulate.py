"""`simulate`: a trace on a server model, into a run folder."""

import attrs

from dagreplay.runs.layout import REPLICAS
from dagreplay.runs.load_range import outside_range
from dagreplay.runs.run import Run
from dagreplay.runs.tally import too_many_records
from dagreplay.runs.targets import Targets
from dagreplay.runs.writer import check_folder, writing_run
from dagreplay.server_files.loading import ServerOptions
from dagreplay.server_files.writing import describe
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.interrupts import deferred_signals
from dagreplay.support.keywords import with_keywords
from dagreplay.support.progress import progress_bar
from dagreplay.traces.reading import ReadOptions
from dagreplay.traces.trace import TraceLike, loaded_trace
from graphcore.load import Load
from graphcore.options import ReplayOptions
from graphcore.transforms import TraceOptions
from sim.config import Batching
from sim.driver import ORIGIN_NS, simulate_load
from sim.pilot import at_servers_pace


@with_keywords
def simulate(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    deployment: ServerOptions,
    replay: ReplayOptions,
    targets: Targets,
    shaping: TraceOptions,
    read_options: ReadOptions,
) -> Run:
    """Replay a trace on a simulated server, and write the run to `out` (by default, a new folder under runs/).

    `server` is a preset, a model's name, a TOML file, a mapping of its keys, or a function from a
    `Request` to a `Latency`. `settings` changes its keys, as in `{"replicas": 8, "step.base_ms": 5}`;
    `router` may be a function from an `Arrival` and the `ReplicaView`s to one of them, and `queue` one from
    an `Arrival` to its rank.
    """
    scenario = deployment.scenario()
    check_folder(out, overwrite=overwrite)
    with collector_paused():
        loaded = loaded_trace(trace, shaping, read_options)
        replay = loaded.replay_options(replay).settled(targets.play_time_s)
        targets.require_measurable(scenario)
        loaded.warn_of_estimates()
        warnings = scenario.check(loaded.graph)
        for warning in warnings:
            log.warning(warning)
        load = at_servers_pace(Load(loaded.graph, replay), scenario)
        load.check()
        with (
            deferred_signals() as stop,
            writing_run(loaded, "sim", out, overwrite=overwrite, steady=replay.steady) as writer,
            progress_bar("Simulating", None if replay.steady else len(loaded.graph.requests)) as show,
        ):
            writer.begin(ORIGIN_NS, replay, attrs.asdict(targets), describe(scenario), warnings)

            def poll() -> str | None:
                show(writer.tally.count)
                return stop.reason() or too_many_records(writer.tally)

            simulated = simulate_load(load, scenario, writer.add, poll, writer.admitted)
            writer.append(REPLICAS, simulated.samples)
            if isinstance(scenario.config, Batching) and (
                outside := outside_range(writer.settled(), scenario.config.fitted)
            ):
                writer.caution(outside)
            result = Run(writer.folder, writer.finish(simulated.ending, stop.signalled))
    stop.raise_if_signalled(result)
    return result
