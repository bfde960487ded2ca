"""The regression behind the estimator's corrections.

In a closed loop, which requests share a step hardly depends on how long steps take. So one simulation of a row
tells how many milliseconds of its TPOT and TTFT each part of the step cost makes up, and the row's prediction is
the sum of those, each times its factor. The effects behind the factors have normal priors, which shrink those
with little evidence, and the errors have heavy tails, since the table mixes engine versions and tunings.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from zlib import crc32

import attrs
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from benchmarks.deployments import ClosedLoop, Measurement, mean_times_ms, replay
from dagreplay.hardware.corrections import PARTS, Corrections, Subject, split_into_parts
from dagreplay.hardware.estimator import estimate_server, subject_of
from dagreplay.hardware.layouts import Layout
from dagreplay.hardware.options import Hardware
from dagreplay.hardware.profiles import Profile, profile
from dagreplay.hardware.sampling import Floats, step_amounts
from sim.batching.costs import Work

# Standard deviations of logarithms. A kind of effect has one for what moves all parts alike, and one for each part.
_EFFECT_SPREADS = {
    "all": (0.2, 0.08),
    "engine": (0.05, 0.1),
    "gpu": (0.05, 0.05),
    "model": (0.05, 0.1),
    "sparsity": (0.05, 0.05),
    "precision": (0.04, 0.05),
    "generation": (0.04, 0.06),
    "stack": (0.03, 0.05),
    "port": (0.05, 0.1),
    "build": (0.04, 0.06),
    "kernels": (0.03, 0.06),
    "family": (0.02, 0.02),
    "layout": (0.05, 0.08),
    "ep": (0.03, 0.05),
    "dp": (0.08, 0.1),
    "scale": (0.05, 0.05),
    "stack scale": (0.02, 0.04),
    "port scale": (0.02, 0.04),
    "family scale": (0.03, 0.05),
}
# The size of an overhead is a guess. The costs of length are held back, because users extrapolate them tenfold.
_PART_SCALES = {"step overhead": 4, "prefill overhead": 5, "request overhead": 3, "attention": 0.5, "context": 0.7}
_TPOT_SPREAD, _TTFT_SPREAD = 0.04, 0.5
_TAIL_DEGREES = 3
_ROUNDS = 8
_UNIT_FACTORS = Corrections(effects={"all": [0] * len(PARTS)})


@attrs.frozen
class Sample:
    subject: Subject
    row: Measurement
    load: ClosedLoop
    exposures_ms: Floats = attrs.field(eq=False)
    """For TPOT and for TTFT: what each part adds to it, and then what no part does."""

    def errors(self, corrections: Corrections) -> Floats:
        """Relative, in TPOT and TTFT, without simulating again."""
        return np.asarray(self.exposures_ms @ [*corrections.factors(self.subject), 1] / self.row.times_ms - 1)


def samples_of(table: Iterable[Measurement]) -> list[Sample]:
    """The rows of single pools that say their layout and load."""
    samples = []
    for row in table:
        if row.pool and row.load and not row.is_pooled:
            subject = subject_of(row.hardware, row.pool.layout)
            exposures_ms = _exposures_ms(attrs.evolve(row.hardware, model=subject.model), subject.layout, row.load)
            samples.append(Sample(subject, row, row.load, exposures_ms))
    return samples


def held_out(samples: Sequence[Sample], fold_of: Callable[[Sample], Hashable]) -> Iterator[tuple[Sample, Corrections]]:
    """Each sample, with corrections that were fitted without its fold. The fold None is only fitted to."""
    folds = list(map(fold_of, samples))
    for fold in dict.fromkeys(fold for fold in folds if fold is not None):
        corrections = fit([sample for sample, own in zip(samples, folds, strict=True) if own != fold])
        yield from ((sample, corrections) for sample, own in zip(samples, folds, strict=True) if own == fold)


def load_fold(sample: Sample) -> int:
    """Leaves out every fourth number of clients, at all lengths. Layouts take turns, so the rest stay covered."""
    return (sample.load.clients.bit_length() + crc32(sample.subject.name_at("layout").encode())) % 4


@cache
def _exposures_ms(hardware: Hardware, layout: Layout, load: ClosedLoop) -> Floats:
    stretches = defaultdict(list)

    def log(replica: int, start_ns: int, end_ns: int, steps: int, work: Work) -> None:
        attention = work.attention + work.attention_growth * (steps - 1) / 2
        context = work.context + work.context_growth * (steps - 1) / 2
        mean_work = work.tokens, work.prompt_tokens, work.decoding, attention, context
        stretches[replica].append((start_ns, end_ns, steps, *mean_work))

    records = replay(estimate_server(hardware, layout, corrections=_UNIT_FACTORS), load, log)
    found = profile(subject_of(hardware, layout))
    assert isinstance(found, Profile)
    totals_ms = np.zeros((2, len(PARTS)))
    for replica, rows in stretches.items():
        starts_ns, ends_ns, steps, *work = np.array(rows, float).T
        each_ms = steps[:, None] * step_amounts(*work) @ split_into_parts(found.costs).T
        times_ns, so_far_ms = np.column_stack([starts_ns, ends_ns]).ravel(), np.cumsum(each_ms, axis=0)
        so_far_ms = np.stack([so_far_ms - each_ms, so_far_ms], axis=1).reshape(-1, len(PARTS))
        own = [record for record in records if record.replica == replica]
        events_ns = np.array([(r.start_perf_ns, r.first_token_perf_ns, r.end_perf_ns) for r in own], float).T
        start, first, end = np.stack([np.interp(events_ns, times_ns, part) for part in so_far_ms.T], axis=-1)
        gaps = np.array([record.streamed_tokens for record in own], float) - 1
        totals_ms += ((end - first) / gaps[:, None]).sum(axis=0), (first - start).sum(axis=0)
    by_parts_ms = totals_ms / len(records)
    return np.column_stack([by_parts_ms, np.maximum(0, mean_times_ms(records) - by_parts_ms.sum(axis=1))])


def fit(samples: Sequence[Sample]) -> Corrections:
    """The most probable effects, by Gauss-Newton steps with the weights of Student's t."""
    # The table lists many runs twice or three times.
    samples = list({(s.subject, s.load.clients, round(s.row.times_ms[0], 2)): s for s in samples}.values())
    names, amounts = _design(samples)
    exposures_ms = np.array([sample.exposures_ms for sample in samples])
    least_factors = np.array([sample.subject.least_factors for sample in samples])
    measured = np.log([sample.row.times_ms for sample in samples])
    spreads, effects = np.array([_TPOT_SPREAD, _TTFT_SPREAD]), np.zeros((len(names), len(PARTS)))
    # NVIDIA's own TTFTs lack the wait of the clients' first, simultaneous requests, so their load was another one.
    is_used = np.array([(True, sample.row.by_inferencex) for sample in samples])
    spread_out = sparse.kron(amounts, np.ones((1, len(PARTS)))).tocoo()
    for round_number in range(_ROUNDS):
        factors = np.exp(amounts @ effects)
        parts_ms = exposures_ms[..., :-1] * np.maximum(factors, least_factors)[:, None]
        predicted_ms = parts_ms.sum(axis=-1) + exposures_ms[..., -1]
        errors = measured - np.log(predicted_ms)
        # At first every error is large, so the scale of an outlier starts wide and narrows.
        scales = spreads * max(1, 4 - round_number)
        weights = is_used * (_TAIL_DEGREES + 1) / (_TAIL_DEGREES * scales**2 + errors**2)
        curvature = _prior_precision(names, effects)
        slope = -curvature @ effects.ravel()
        for metric in range(2):
            shares = (factors > least_factors) * parts_ms[:, metric] / predicted_ms[:, metric, None]
            values = spread_out.data * shares[spread_out.row, spread_out.col % len(PARTS)]
            jacobian = sparse.csr_array((values, (spread_out.row, spread_out.col)), spread_out.shape)
            curvature += jacobian.T @ (jacobian * weights[:, metric, None])
            slope += jacobian.T @ (weights[:, metric] * errors[:, metric])
        solver = splu(curvature.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        change = solver.solve(slope).reshape(effects.shape)
        effects += change / max(1, np.abs(amounts @ change).max())
    return Corrections(
        kv_precisions=dict(sorted({s.subject.family: s.subject.kv_precision for s in samples}.items())),
        effects={name: [round(term, 3) for term in row] for name, row in zip(names, effects.tolist(), strict=True)},
    )


def _design(samples: Sequence[Sample]) -> tuple[list[str], sparse.csr_array]:
    """The effects' names, and how much of each a sample has."""
    effects = [sample.subject.effects() for sample in samples]
    column_of = {name: column for column, name in enumerate(sorted(set().union(*effects)))}
    cells = [(amount, row, column_of[name]) for row, own in enumerate(effects) for name, amount in own.items()]
    amounts, rows, columns = zip(*cells, strict=True)
    return list(column_of), sparse.csr_array((amounts, (rows, columns)))


def _prior_precision(names: Sequence[str], effects: Floats) -> sparse.csr_array:
    """A layout's own effect has heavy tails, so that one which was tuned unlike its neighbours does not move them."""
    kinds = np.array([name.partition(":")[0] for name in names])
    together, apart = np.array([_EFFECT_SPREADS[kind] for kind in kinds]).T
    of_kernels = effects[:, : PARTS.index("step overhead")].mean(axis=1)
    variances = np.where(kinds == "layout", (together**2 + of_kernels**2) / 2, together**2)
    by_part = np.outer(apart, [_PART_SCALES.get(part, 1) for part in PARTS]) ** 2
    blocks = np.linalg.inv(variances[:, None, None] + np.eye(len(PARTS)) * by_part[:, None])
    return sparse.bsr_array((blocks, np.arange(len(names)), np.arange(len(names) + 1))).tocsr()
