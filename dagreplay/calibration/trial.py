"""Simulates a measured run on a candidate server, and says what each request's times were made of."""

import attrs
import numpy as np

from dagreplay.calibration.coefficients import FRONTEND, step_amounts, vector_of
from dagreplay.calibration.observed import Observed, Times
from dagreplay.runs.request_metrics import Floats
from dagreplay.runs.tally import RecordBuffer, Tally
from dagreplay.support.collector import collector_paused
from graphcore.load import Load
from graphcore.units import NS_PER_MS
from sim.batching.costs import Work
from sim.config import Batching
from sim.driver import simulate_load
from sim.scenario import Scenario


@attrs.frozen
class Trial:
    tally: Tally
    times: Times
    before_first_token: Floats
    """A row for each request: the amounts of each coefficient that its TTFT is the sum of."""
    while_decoding: Floats


def simulate_trial(observed: Observed, config: Batching) -> Trial:
    stretches: list[tuple[float, ...]] = []

    def log(replica: int, start_ns: int, end_ns: int, steps: int, work: Work) -> None:
        middle = (steps - 1) / 2  # The middle step has the mean attention and context.
        means = work.attention + middle * work.attention_growth, work.context + middle * work.context_growth
        if work.prompt_tokens < config.step.short_prompt_tokens:
            means = 0, sum(means) - work.later_pairs
        stretches.append((replica, start_ns, end_ns, steps, work.tokens, work.prompt_tokens, work.decoding, *means))

    records = RecordBuffer(Tally(observed.graph))
    with collector_paused():
        simulate_load(Load(observed.graph, observed.replay), Scenario(config, log=log), records.add)
        records.flush()
    times = Times.of(records.tally)
    queued_ms = times.start_ms + config.frontend_ms + config.frontend_token_ms * observed.prompt_tokens
    by_queued, by_first, by_last = _amounts_by(
        np.array(stretches), vector_of(config), times.replica, [queued_ms, times.first_ms, times.last_ms]
    )
    before_first_token = by_first - by_queued
    before_first_token[:, FRONTEND] = np.column_stack([np.ones_like(queued_ms), observed.prompt_tokens])
    return Trial(records.tally, times, before_first_token, by_last - by_first)


def _amounts_by(stretches: Floats, vector: Floats, replica_of: Floats, moments_ms: list[Floats]) -> list[Floats]:
    """For each of these moments in each request's life, all that its replica had done by then."""
    replicas, starts_ns, ends_ns, steps = stretches.T[:4]
    amounts = step_amounts(vector, stretches[:, 4:]) * steps[:, None]
    totals = [np.zeros((len(replica_of), amounts.shape[1])) for _ in moments_ms]
    for replica in np.unique(replicas):
        own, served = replicas == replica, replica_of == replica
        edges_ms = np.column_stack([starts_ns[own], ends_ns[own]]).ravel() / NS_PER_MS
        for coefficient, column in enumerate(amounts[own].T):
            done = np.cumsum(column)
            at_edges = np.column_stack([done - column, done]).ravel()
            for total, at_ms in zip(totals, moments_ms, strict=True):
                total[served, coefficient] = np.interp(at_ms[served], edges_ms, at_edges)
    return totals
