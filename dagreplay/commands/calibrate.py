"""`calibrate`: measured runs, into a server file."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import attrs

from dagreplay.calibration.calibrator import fit_runs
from dagreplay.calibration.designed_load import DesignedLoad
from dagreplay.calibration.limits import read_limits
from dagreplay.calibration.options import MeasureOptions
from dagreplay.calibration.result import Calibration
from dagreplay.commands.run import run_loaded
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.server_files.loading import ServerOptions, named_keys
from dagreplay.server_files.writing import to_toml
from dagreplay.support.basics import PathLike, log
from dagreplay.support.display import format_duration
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from dagreplay.traces.detection import require_no_trace
from dagreplay.traces.trace import Trace
from graphcore.errors import InputError, RunError
from graphcore.options import ReplayOptions
from graphcore.wording import option
from live.options import LiveOptions
from live.runtime import run_loop
from sim.config import Batching


@with_keywords
def calibrate(
    run: RunLike | Sequence[RunLike] = (),
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    base: ServerOptions,
    measuring: MeasureOptions,
    live: LiveOptions,
) -> Calibration:
    """Fit a server's times to one run or several, and write the fitted file to `out` if it reproduces them.

    With `url` in place of runs, it reads that server's limits and measures it under a short load.
    The switches that `server` leaves open are chosen too. A poor fit raises nothing: see `exit_code`.
    """
    given = [run] if isinstance(run, Run | str | os.PathLike) else list(run)
    if bool(given) == bool(live.urls):
        raise InputError(f"Give either the run folders to fit to, or the {option('url')} of a server to measure.")
    config, runs = _batching(base), list(map(_loaded, given))
    if out is not None:
        base_file = [Path(base.server).expanduser()] if isinstance(base.server, str | os.PathLike) else []
        sources = [file for loaded in runs for file in loaded.source_files]
        require_replaceable(Path(out), overwrite=overwrite, inputs=[*base_file, *sources])
        require_no_trace(Path(out))
        _require_writable(Path(out))
    if given:
        calibration = fit_runs(runs, config, named_keys(base.server, base.settings))
    else:
        calibration = _measured(base, live, measuring.budget_s)
    return calibration if out is None or calibration.exit_code else _written(calibration, Path(out))


def _require_writable(path: Path) -> None:
    """Before the fit, since that can take minutes."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(
            f"{path} cannot be written: {folder} is no folder that you may write to. Choose another place."
        )


def _loaded(run: RunLike) -> Run:
    if Path(run).is_file():
        raise InputError(f"{run} is a file. To make a run folder of another tool's results, use dagreplay import.")
    return load_run(run)


def _batching(base: ServerOptions) -> Batching:
    scenario = base.scenario()
    if not isinstance(scenario.config, Batching) or scenario.functions:
        raise InputError(
            "Only the batching model, with a built-in router and queue, can be fitted and written. "
            f"Give {option('server')} a preset or a batching file."
        )
    if scenario.config.prefill or scenario.config.speculation.draft_tokens:
        raise InputError(
            "calibrate cannot fit separate pools or speculation. "
            "Fit a server that has neither, and add [prefill] or [speculation] to the file."
        )
    return scenario.config


def _measured(base: ServerOptions, live: LiveOptions, budget_s: float) -> Calibration:
    stages = count()

    def measure(trace: Trace, lanes: int, duration_s: float) -> Run:
        options = attrs.evolve(live, salt=f"{live.salt}-{next(stages)}", loose_lengths=True)
        replay = ReplayOptions(lanes=lanes, duration_s=duration_s, on_error="continue")
        return run_loaded(trace, None, options, replay, announce=False)

    def with_limits() -> ServerOptions:
        return attrs.evolve(base, settings={**limits, **(base.settings or {})})

    # What the server says of itself is more current than a file, but the user's settings have the last word.
    limits = {key: value for key, value in run_loop(read_limits(live)).items() if key not in (base.settings or {})}
    log.info(f"Measuring for at most {format_duration(budget_s)}. Nothing else should use the server meanwhile.")
    load = DesignedLoad(_batching(with_limits()), measure, budget_s)
    load.apply(context_is_known="context_tokens" in named_keys(base.server, with_limits().settings))
    if not load.runs:
        raise RunError(f"Too few requests ended in time to fit anything. Raise {option('budget_s')}.")
    if load.context_tokens and "context_tokens" not in (base.settings or {}):
        limits["context_tokens"] = load.context_tokens
    known = with_limits()
    fit = fit_runs(load.runs, _batching(known), named_keys(known.server, known.settings))
    origins = dict.fromkeys(limits, "read from the server") | fit.origins
    return attrs.evolve(fit, origins=origins, notes=[*load.notes, *fit.notes])


def _written(calibration: Calibration, path: Path) -> Calibration:
    comments = [f"Fitted by dagreplay calibrate. Its largest error on the fitted runs is {calibration.error:.1%}."]
    if calibration.undetermined:
        comments.append(f"Not determined by them: {', '.join(calibration.undetermined)}.")
    with replacing(path) as file:
        file.write(to_toml(calibration.config, comments).encode())
    return attrs.evolve(calibration, path=path)
