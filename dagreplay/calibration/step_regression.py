"""A linear estimate of the step coefficients from request times alone.

Records do not show steps, but they show enough to count what the steps in an interval did. Each
request gives one equation for its decode, and each batch of first tokens one for its prefill: the
interval's length against the steps, tokens, attention and context of everything on that replica.
"""

import attrs
import numpy as np
import polars as pl
from numpy.typing import NDArray

from sim.config import Batching, Step

COEFFICIENTS = Step.__struct_fields__
Vector = NDArray[np.float64]

_SAME_STEP_MS = 1.0
_WEIGHT_DURING_PREFILL = 0.05  # Decode steps are few while a prefill is under way.


@attrs.frozen
class Equations:
    work: Vector
    """A row for each equation, and a column for each coefficient."""
    observed_ms: Vector


def equations(requests: pl.DataFrame, config: Batching) -> Equations:
    """`requests` has start, first and last (ms), prompt, cached, output, replica, and whether to `fit` it."""
    parts = [_replica_equations(frame.sort("first"), config) for frame in requests.partition_by("replica")]
    work, observed, used = (np.concatenate(column) for column in zip(*parts, strict=True))
    used &= observed > 0
    return Equations(work[used], observed[used])


def _replica_equations(frame: pl.DataFrame, config: Batching) -> tuple[Vector, Vector, NDArray[np.bool_]]:
    names = ("start", "first", "last", "prompt", "cached", "output")
    start, first, last, prompt, cached, output = (frame[name].to_numpy().astype(float) for name in names)
    fit, length, gaps = frame["fit"].to_numpy(), prompt + output / 2, output - 1
    by_last = np.argsort(last)

    def decoding(at: Vector, weights: Vector) -> Vector:
        """The sum of the weights of the requests that are decoding just after each time."""
        begun = np.concatenate([[0], np.cumsum(weights)])[np.searchsorted(first, at, "right")]
        ended = np.concatenate([[0], np.cumsum(weights[by_last])])[np.searchsorted(last[by_last], at, "right")]
        return np.asarray(np.maximum(begun - ended, 0))

    # Prefills are first come, first served, so each batch's work lies between the batch before and its own end.
    streaming = gaps > 0
    tolerance = (
        min(_SAME_STEP_MS, 0.2 * float(np.median((last - first)[streaming] / gaps[streaming])))
        if streaming.any()
        else 0
    )
    heads = np.flatnonzero(np.diff(first, prepend=-np.inf) > tolerance)
    ends, arrival = np.maximum.reduceat(first, heads), np.minimum.reduceat(start, heads)
    before = np.concatenate([[-np.inf], ends[:-1]])
    finished = np.concatenate([[-np.inf], last[by_last]])[np.searchsorted(last[by_last], first[heads] - tolerance)]
    ones = np.ones_like(first)
    was_full = (decoding(finished - 1e-6, ones) >= config.max_sequences) | (
        decoding(finished - 1e-6, length) + prompt[heads] > config.kv_blocks * config.block_tokens
    )
    begins = np.maximum.reduce([arrival, before, np.where(was_full, finished, -np.inf)])
    middle = (begins + ends) / 2
    batch, context = decoding(middle, ones), decoding(middle, length)
    fresh = np.maximum(prompt - cached, 1)
    budget = np.maximum(config.max_batched_tokens - decoding(first - tolerance - 1e-6, ones), 1)
    chunks, rest = np.divmod(fresh, budget)
    attention = np.add.reduceat(chunks * budget * (cached + budget * (chunks + 1) / 2) + rest * prompt, heads)
    tokens = np.add.reduceat(fresh, heads)
    prefill_steps = np.ceil(tokens / budget[heads])
    steps = prefill_steps + 0.5 * ((begins == arrival) & (decoding(arrival, ones) > 0))  # An arrival waits out a step.
    prefills = np.column_stack(
        [steps, prefill_steps, steps * (batch > 0), tokens + steps * batch, attention, steps * context]
    )

    def prefilled_during_decode(amounts: Vector) -> Vector:
        done = np.cumsum(amounts)
        knots, totals = np.column_stack([begins, ends]).ravel(), np.column_stack([done - amounts, done]).ravel()
        own_end = np.repeat(ends, np.diff(heads, append=len(first)))
        return np.asarray(np.interp(np.maximum(last, own_end), knots, totals) - np.interp(own_end, knots, totals))

    times = np.unique(np.concatenate([first, last, begins]))
    in_prefill = np.searchsorted(begins, times[:-1], "right") > np.searchsorted(ends, times[:-1], "right")
    spans = np.diff(times) * np.where(in_prefill, _WEIGHT_DURING_PREFILL, 1)

    def over_decode(values: Vector) -> Vector:
        area = np.concatenate([[0], np.cumsum(values * spans)])
        return np.asarray(area[np.searchsorted(times, last)] - area[np.searchsorted(times, first)])

    per_step = gaps / np.maximum(over_decode(np.ones_like(spans)), 1e-9)
    decodes = np.column_stack([
        gaps,
        prefilled_during_decode(prefill_steps),
        gaps,
        per_step * over_decode(decoding(times[:-1], ones)) + prefilled_during_decode(tokens),
        prefilled_during_decode(attention),
        per_step * over_decode(decoding(times[:-1], length)),
    ])  # fmt: skip
    used = np.concatenate([np.logical_and.reduceat(fit, heads), fit & streaming])
    return np.vstack([prefills, decodes]), np.concatenate([ends - begins, last - first]), used
