"""Simulates all of the measured runs on one candidate server, on several cores if they are large."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat

import loky

from dagreplay.calibration.averages import Averages, averages
from dagreplay.calibration.fitting import Evaluate
from dagreplay.calibration.observed import Observed
from dagreplay.calibration.trial import simulate_trial
from dagreplay.support.cores import process_pool
from sim.config import Batching

_PARALLEL_FROM_REQUESTS = 1000  # Below this, starting the processes takes longer than they save.
_runs: Sequence[Observed]


def _keep(runs: Sequence[Observed]) -> None:
    global _runs
    _runs = runs


def _evaluate(run: Observed, server: Batching) -> Averages:
    return averages(run, simulate_trial(run, server))


def _evaluate_kept(number: int, server: Batching) -> Averages:
    return _evaluate(_runs[number], server)


@contextmanager
def evaluating(runs: Sequence[Observed]) -> Iterator[Evaluate]:
    jobs = min(loky.cpu_count(), sum(len(run.gaps) >= _PARALLEL_FROM_REQUESTS for run in runs))
    if jobs < 2:
        yield lambda server: Averages.joined([_evaluate(run, server) for run in runs])
        return
    pool = process_pool(jobs, _keep, runs)
    try:
        yield lambda server: Averages.joined(list(pool.map(_evaluate_kept, range(len(runs)), repeat(server))))
    finally:
        pool.shutdown(kill_workers=True)
