"""From measured runs to a fitted server, and its errors."""

import tomllib
from collections.abc import Collection, Iterator, Sequence
from itertools import count

import msgspec
import numpy as np

from dagreplay.calibration.averages import Averages
from dagreplay.calibration.evaluating import evaluating
from dagreplay.calibration.fitting import Speed, fit_server
from dagreplay.calibration.observed import Observed
from dagreplay.calibration.result import Calibration
from dagreplay.calibration.switches import SWITCH_KEYS, starting_server, switches_to_try
from dagreplay.calibration.trial import simulate_trial
from dagreplay.calibration.validation import Check, check
from dagreplay.runs.load_range import fitted_range, most_at_once
from dagreplay.runs.run import Run
from dagreplay.server_files.loading import load_scenario
from dagreplay.server_files.writing import to_toml
from dagreplay.support.progress import progress_bar
from graphcore.errors import InputError
from sim.config import Basis, Batching

_REQUESTS_USED = 10_000
_MANY_AT_ONCE, _MANY_REQUESTS, _MANY_WAITING = 32, 3000, 2
_REUSE_DIFFERS_FROM = 0.1


def fit_runs(runs: Sequence[Run], base: Batching, named: Collection[str]) -> Calibration:
    """The keys that are `named` keep the base's values, unless they are times."""
    observed = [Observed.of(run, _REQUESTS_USED) for run in runs]
    start = starting_server(base, named, observed)
    switches, rounds = switches_to_try(start, named, observed), count(1)
    with progress_bar("Fitting", None) as show, evaluating(list(map(_to_fit, observed))) as evaluate:

        def evaluate_and_show(server: Batching) -> Averages:
            show(next(rounds))
            return evaluate(server)

        fit = fit_server(start, switches, evaluate_and_show, _typical_speed(observed))
    written = load_scenario(tomllib.loads(to_toml(fit.config))).config
    assert isinstance(written, Batching)
    trials = [simulate_trial(run, written) for run in observed]
    checks = list(map(check, observed, trials))
    origins = {
        key: "chosen by the fit" if getattr(written, key) != getattr(start, key) else "assumed; nothing fitted better"
        for key in SWITCH_KEYS
        if key not in named and (key != "router" or written.replicas > 1)
    } | {key: "assumed: give the real one" for key in ("kv_blocks",) if key not in named}
    return Calibration(
        msgspec.structs.replace(written, fitted=fitted_range(trial.tally for trial in trials), basis=Basis()),
        origins,
        fit.solver.undetermined(fit.found, fit.vector),
        checks,
        [*_cautions(runs), *_notes(checks)],
    )


def _to_fit(run: Observed) -> Observed:
    """Holds a run to its measured starts, unless that is needless or harmful.

    With many requests at once, or many in all, it averages out which ones meet. And where requests queue, starts that
    cannot give way would turn a server that is 1% too slow into a queue that is far too long.
    """
    times, replicas = run.times, run.seen_replicas
    at_once = most_at_once(times.start_ms, times.end_ms) / replicas
    waiting = np.nansum(times.first_ms - times.start_ms) / (np.nanmax(times.end_ms) - times.start_ms.min()) / replicas
    is_free = at_once >= _MANY_AT_ONCE or len(run.gaps) >= _MANY_REQUESTS or waiting >= _MANY_WAITING
    return run if is_free else run.in_step()


def _typical_speed(runs: Sequence[Observed]) -> Speed:
    """Milliseconds for a step and for a prompt token, from the requests that were least held up."""
    step_ms, token_ms = [], []
    for run in runs:
        times, decoded = run.times, run.judged & (run.gaps > 0)
        step_ms.append((times.last_ms - times.first_ms)[decoded] / run.gaps[decoded])
        token_ms.append(((times.first_ms - times.start_ms) / np.maximum(1, run.prompt_tokens))[run.judged])
    least_token_ms = min(float(np.percentile(values, 10)) for values in token_ms)
    least_step_ms = min((float(np.percentile(values, 10)) for values in step_ms if values.size), default=0)
    if not (least_step_ms > 0 and least_token_ms > 0):
        raise InputError(
            f"{runs[0].name}: its replies took no measurable time, so there is nothing to fit. "
            "Use a run with streamed replies of ten tokens or more."
        )
    context_tokens = max(
        most_at_once(run.times.start_ms, run.times.end_ms) * run.prompt_tokens.mean() / run.seen_replicas
        for run in runs
    )
    return Speed(least_step_ms, max(least_token_ms, 0.003 * least_step_ms), max(1, context_tokens))


def _cautions(runs: Sequence[Run]) -> Iterator[str]:
    """What makes a run's load or times differ from the server's real ones. A good fit would hide it."""
    for run in runs:
        if run.manifest.mode == "imported":
            yield from (f"{run.folder}: {caution}" for caution in run.manifest.cautions)
        if run.manifest.outcome in ("failed", "stalled", "incomplete"):
            yield f"{run.folder}: {run.manifest.verdict}. The fit is held only to the requests that ended well."


def _notes(checks: Sequence[Check]) -> Iterator[str]:
    for found in checks:
        if found.cache_reuse and abs(found.cache_reuse[0] - found.cache_reuse[1]) > _REUSE_DIFFERS_FROM:
            yield (
                f"In {found.run}, the server reused its cache differently from the simulation, so the cost of a prompt "
                "token is off. Check kv_blocks, the router, and that the cache was empty when the run began."
            )
    if not any(found.cache_reuse for found in checks):
        yield "The server did not report cached tokens, so the simulation's cache reuse is unchecked."
