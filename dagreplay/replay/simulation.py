"""`simulate`: a trace on a server model, into a run folder."""

from typing import Any, Unpack

import attrs
import msgspec

from dagreplay.display import Displayable, Table
from dagreplay.interrupts import deferred_signals
from dagreplay.progress import progress_bar
from dagreplay.replay.server_file import ServerLike, Settings, describe, load_scenario
from dagreplay.runs.layout import REPLICAS
from dagreplay.runs.run import Run
from dagreplay.runs.writer import check_folder, writing_run
from dagreplay.traces.trace import PathLike, TraceKeywords, TraceLike, load, log
from graphcore.bulk import collector_paused
from graphcore.options import OnError, ReplayOptions
from sim.driver import ORIGIN_NS, simulate_graph
from sim.presets import CAVEAT, DEFAULT_PRESET, PRESETS


def simulate(
    trace: TraceLike,
    out: PathLike | None = None,
    *,
    server: ServerLike = None,
    settings: Settings | None = None,
    lanes: int | None = None,
    on_error: OnError = "stop-play",
    duration_s: float | None = None,
    overwrite: bool = False,
    **options: Unpack[TraceKeywords],
) -> Run:
    """Replay a trace on a simulated server, and write the run to `out` (by default, a new folder under runs/).

    `server` is a preset, a model's name, a TOML file, a mapping of its keys, or a function from a
    `Request` to a `Latency`. `settings` changes its keys, as in `{"replicas": 8, "step.base_ms": 5}`;
    `router` may be a function from a `Request` and the `ReplicaView`s to one of them.
    """
    replay = ReplayOptions(lanes=lanes, on_error=on_error, duration_s=duration_s)
    scenario = load_scenario(server, settings)
    check_folder(out, overwrite=overwrite)
    with collector_paused():
        loaded = load(trace, **options)
        loaded.warn_of_estimates()
        warnings = scenario.check(loaded.graph)
        for warning in warnings:
            log.warning(warning)
        with (
            deferred_signals() as stop,
            writing_run(loaded, "sim", out, overwrite=overwrite) as writer,
            progress_bar("Simulating", len(loaded.graph.requests)) as show,
        ):
            writer.begin(ORIGIN_NS, attrs.asdict(replay), describe(scenario), warnings)

            def poll() -> str | None:
                show(writer.tally.count)
                return stop.reason()

            simulated = simulate_graph(loaded.graph, scenario, replay, writer.add, poll)
            writer.append(REPLICAS, simulated.samples)
            result = Run(writer.folder, writer.finish(simulated.ending, stop.signalled))
    stop.raise_if_signalled(result)
    return result


class Presets(Displayable):
    def to_dict(self) -> dict[str, Any]:
        return {name: msgspec.to_builtins(preset.config) for name, preset in PRESETS.items()}

    def tables(self) -> list[Table]:
        rows = [
            (name, preset.description, f"{preset.config.kv_blocks * preset.config.block_tokens:,}")
            for name, preset in PRESETS.items()
        ]
        notes = [f"The default is {DEFAULT_PRESET}. Each is one replica; change any key with --set.", CAVEAT]
        return [Table(header=("preset", "deployment", "KV tokens"), rows=rows, notes=notes)]


def presets() -> Presets:
    """The ready-made servers that `server` accepts by name."""
    return Presets()
