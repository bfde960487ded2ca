"""`calibrate`: measured runs, into a server file."""

import os
from collections.abc import Sequence
from pathlib import Path

import attrs

from dagreplay.calibration.calibrator import fit_runs
from dagreplay.calibration.result import Calibration
from dagreplay.runs.run import Run, RunLike, load_run
from dagreplay.server_files.loading import ServerOptions, named_keys
from dagreplay.server_files.writing import to_toml
from dagreplay.support.basics import PathLike
from dagreplay.support.keywords import with_keywords
from dagreplay.support.output import replacing
from dagreplay.support.ownership import require_replaceable
from graphcore.errors import InputError
from graphcore.wording import option
from sim.config import Batching


@with_keywords
def calibrate(
    run: RunLike | Sequence[RunLike],
    out: PathLike | None = None,
    *,
    overwrite: bool = False,
    base: ServerOptions,
) -> Calibration:
    """Fit a server's times to one run or several, and write the fitted file to `out` if it reproduces them.

    The switches that `server` leaves open are chosen too. A poor fit raises nothing: see `exit_code`.
    """
    scenario = base.scenario()
    if not isinstance(scenario.config, Batching) or scenario.router:
        raise InputError(
            "Only the batching model, with a built-in router, can be fitted and written. "
            f"Give {option('server')} a preset or a batching file."
        )
    if out is not None:
        base_file = [Path(base.server).expanduser()] if isinstance(base.server, str | os.PathLike) else []
        require_replaceable(Path(out), overwrite=overwrite, inputs=base_file)
    runs = [load_run(each) for each in ([run] if isinstance(run, Run | str | os.PathLike) else run)]
    calibration = fit_runs(runs, scenario.config, named_keys(base.server, base.settings))
    return calibration if out is None or calibration.exit_code else _written(calibration, Path(out))


def _written(calibration: Calibration, path: Path) -> Calibration:
    comments = [f"Fitted by dagreplay calibrate. Its largest error on the fitted runs is {calibration.error:.1%}."]
    if calibration.undetermined:
        comments.append(f"Not determined by them: {', '.join(calibration.undetermined)}.")
    with replacing(path) as file:
        file.write("".join([*(f"# {line}\n" for line in comments), to_toml(calibration.config)]).encode())
    return attrs.evolve(calibration, path=path)
