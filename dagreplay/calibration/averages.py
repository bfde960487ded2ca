"""The averages in which a simulation should equal its measured run.

Single requests cannot be compared: after a few steps, each meets other neighbours in the simulation
than it really did. Averages over like requests can. Each side sorts its own requests into the same
groups, by prompt, by context and by how busy the server was.
"""

from collections.abc import Iterator

import attrs
import numpy as np

from dagreplay.calibration.coefficients import NAMES
from dagreplay.calibration.observed import Observed, Times
from dagreplay.calibration.trial import Trial
from dagreplay.runs.load_range import in_flight_at
from dagreplay.runs.request_metrics import Floats, Mask

_MOST_GROUPS, _REQUESTS_PER_GROUP = 8, 3
_SURE_FROM_REQUESTS = 30
_HEADLINE_WEIGHT = 3
_TTFT_WEIGHT = 0.2  # A TTFT is a few steps and a busy front end, so it is far noisier than a decode of many steps.
# Shares of the TTFTs to keep. Real servers have hiccups that no model has, mostly before a first token.
_TRIMMED, _MIDDLE = (0.1, 0.9), (0.35, 0.65)


@attrs.frozen
class Averages:
    """An entry, or a row, for each average."""

    measured_ms: Floats
    simulated_ms: Floats
    amounts: Floats
    """What the simulated average is made of: times the coefficients, it gives about `simulated_ms`."""
    weights: Floats

    @classmethod
    def joined(cls, parts: "list[Averages]") -> "Averages":
        return cls(*(np.concatenate(field) for field in zip(*map(attrs.astuple, parts), strict=True)))

    @property
    def log_errors(self) -> Floats:
        return np.asarray(np.log(self.simulated_ms / self.measured_ms))


@attrs.frozen
class _Side:
    ttft_ms: Floats
    decode_ms: Floats
    in_flight: Floats
    """When it arrived."""
    batch: Floats
    """The requests that were decoding, averaged over three moments of its own decode."""
    prefills_met: Floats
    """How many other requests got their first token during its decode, for each of its own tokens."""
    tokens_met: Floats
    """Likewise, their uncached prompt tokens."""
    context_met: Floats
    """Like `batch`, the prompt tokens of those requests."""

    @classmethod
    def of(cls, times: Times, observed: Observed, uncached: Floats) -> "_Side":
        began = ~np.isnan(times.first_ms)
        moments_ms = [times.first_ms + share * (times.last_ms - times.first_ms) for share in (1 / 6, 1 / 2, 5 / 6)]
        batches = [in_flight_at(at_ms, times.first_ms[began], times.end_ms[began]) for at_ms in moments_ms]
        in_flight = in_flight_at(times.start_ms, times.start_ms, times.end_ms)
        ones, gaps = np.ones_like(uncached), np.maximum(observed.gaps, 1)
        prefills, tokens = (
            _sum_by(times.last_ms, times.first_ms, amounts) - _sum_by(times.first_ms, times.first_ms, amounts)
            for amounts in (ones, uncached)
        )
        contexts = [
            _sum_by(at_ms, times.first_ms, observed.prompt_tokens)
            - _sum_by(at_ms, np.where(began, times.end_ms, np.nan), observed.prompt_tokens)
            for at_ms in moments_ms
        ]
        return cls(
            times.first_ms - times.start_ms,
            times.last_ms - times.first_ms,
            in_flight,
            np.mean(batches, axis=0),
            prefills / gaps,
            tokens / gaps,
            np.mean(contexts, axis=0),
        )


def _sum_by(at_ms: Floats, events_ms: Floats, amounts: Floats) -> Floats:
    """For each moment, the sum of the amounts whose events have come by then."""
    order = np.argsort(events_ms)
    return np.asarray(np.append(0, np.cumsum(amounts[order]))[np.searchsorted(events_ms[order], at_ms, "right")])


def averages(observed: Observed, trial: Trial) -> Averages:
    prompts = observed.prompt_tokens
    uncached = prompts - np.nan_to_num(trial.times.cached_tokens)
    real, model = _Side.of(observed.times, observed, uncached), _Side.of(trial.times, observed, uncached)
    judged, gaps = observed.judged & ~np.isnan(model.ttft_ms), observed.gaps
    decoded = judged & (gaps > 0)
    rows: list[tuple[float, float, Floats, float]] = []

    def add(theirs: Mask, ours: Mask, kind: str, per: Floats, weight: float) -> None:
        if not (theirs.any() and ours.any()):
            return
        with_ttft, with_decode = kind != "decode", kind != "ttft"
        measured_ms, simulated_ms = (
            np.sum(((with_ttft * side.ttft_ms + with_decode * side.decode_ms) * per)[group]) / group.sum()
            for side, group in ((real, theirs), (model, ours))
        )
        amounts = per[ours] @ (with_ttft * trial.before_first_token[ours] + with_decode * trial.while_decoding[ours])
        if measured_ms > 0 and simulated_ms > 0:
            sureness = min(1, min(theirs.sum(), ours.sum()) / _SURE_FROM_REQUESTS) ** 0.5
            rows.append((measured_ms, simulated_ms, amounts / ours.sum(), weight * sureness))

    def add_ttft(theirs: Mask, ours: Mask, kept: tuple[float, float], weight: float) -> None:
        add(
            _between(real.ttft_ms, theirs, kept),
            _between(model.ttft_ms, ours, kept),
            "ttft",
            ones,
            _TTFT_WEIGHT * weight,
        )

    ones, per_gap = np.ones_like(gaps), 1 / np.maximum(gaps, 1)
    add(judged, judged, "latency", ones, _HEADLINE_WEIGHT)
    add(decoded, decoded, "decode", per_gap, _HEADLINE_WEIGHT)
    add_ttft(judged, judged, _MIDDLE, _HEADLINE_WEIGHT)
    if (reported := judged & ~np.isnan(observed.times.cached_tokens)).any():
        # No coefficient changes this, but the router does.
        computed = [
            float(np.mean((prompts - times.cached_tokens)[reported])) for times in (observed.times, trial.times)
        ]
        rows.append((max(1, computed[0]), max(1, computed[1]), np.zeros(len(NAMES)), _HEADLINE_WEIGHT))
    for theirs, ours in ((uncached, uncached), (prompts, prompts), (real.in_flight, model.in_flight)):
        for groups in _groups(theirs, ours, judged):
            add_ttft(*groups, _TRIMMED, 1)
    for theirs, ours in (
        (real.batch, model.batch),
        (prompts, prompts),
        (real.prefills_met, model.prefills_met),
        (real.tokens_met, model.tokens_met),
        (real.context_met, model.context_met),
    ):
        for groups in _groups(theirs, ours, decoded):
            add(*groups, "decode", per_gap, 1)
    measured_ms, simulated_ms, amounts, weights = (np.array([row[field] for row in rows]) for field in range(4))
    return Averages(measured_ms, simulated_ms, amounts.reshape(-1, len(NAMES)), weights)


def _groups(theirs: Floats, ours: Floats, among: Mask) -> Iterator[tuple[Mask, Mask]]:
    """Splits both sides at the same values: quantiles of the measured side, with smaller groups at both ends."""
    count = min(_MOST_GROUPS, among.sum() // _REQUESTS_PER_GROUP)
    if count > 1:
        shares = (1 - np.cos(np.linspace(0, np.pi, count + 1)[1:-1])) / 2
        edges = np.unique(np.quantile(theirs[among], shares if among.sum() > 100 else np.arange(1, count) / count))
        their_group, our_group = np.searchsorted(edges, theirs), np.searchsorted(edges, ours)
        yield from ((among & (their_group == group), among & (our_group == group)) for group in range(len(edges) + 1))


def _between(values: Floats, among: Mask, shares: tuple[float, float]) -> Mask:
    if not among.any():
        return among
    low, high = (
        np.quantile(values[among], shares[0], method="lower"),
        np.quantile(values[among], shares[1], method="higher"),
    )
    return among & (values >= low) & (values <= high)
