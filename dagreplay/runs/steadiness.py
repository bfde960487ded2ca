"""What a steady run's window held, and the signs that it was not steady after all."""

from itertools import pairwise

import attrs
import numpy as np

from dagreplay.runs.request_metrics import Floats
from dagreplay.runs.results import Steadiness
from dagreplay.runs.scope import Scope, any_in_play, play_ends_ns
from dagreplay.runs.tally import Tally
from graphcore.options import Ending, ReplayOptions
from graphcore.units import NS_PER_MS, NS_PER_S, s_to_ns

# A difference counts when it is both large and more than chance would give.
_LARGE_SHARE, _LARGE_REUSE_CHANGE = 0.2, 0.05
_STANDARD_ERRORS = 3
_SLICES = 10
_GROWTH, _LEAST_GROWTH_REQUESTS = 1.5, 3
_LEFT_BEHIND_SHARE = 0.03


def steadiness(tally: Tally, scope: Scope, origin_ns: int, replay: ReplayOptions, ending: Ending) -> Steadiness:
    column, sent = tally.columns, tally.measured & tally.was_sent()
    primed_ns = scope.from_ns
    if ending.window:
        primed_ns = min(primed_ns, ending.window.start_ns - s_to_ns(replay.warmup_s or 0))
    prompts = column["usage_prompt_tokens"][tally.measured & tally.has_status("ok")]
    return Steadiness(
        priming_s=float(primed_ns - origin_ns) / NS_PER_S,
        window_start_s=float(scope.from_ns - origin_ns) / NS_PER_S,
        measured=int(sent.sum()),
        unfinished=int((sent & tally.has_status("cancelled")).sum()),
        mean_plays=_mean_at_once(scope, *_play_spans_ns(tally, scope)),
        mean_in_flight=_mean_at_once(scope, column["start_perf_ns"], column["end_perf_ns"]),
        mean_prompt_tokens=None if np.isnan(prompts).all() else float(np.nanmean(prompts)),
        halves_differ=_differences(tally, scope),
        growing_queue=_growing_queue(tally, scope, replay.rate),
        expected_requests_per_s=_other_load(tally, scope, replay.rate),
    )


def _mean_at_once(scope: Scope, starts_ns: Floats, ends_ns: Floats) -> float | None:
    return float(scope.overlap_ns(starts_ns, ends_ns).sum()) / NS_PER_S / scope.duration_s if scope.duration_s else None


def _play_spans_ns(tally: Tally, scope: Scope) -> tuple[Floats, Floats]:
    """A play that was caught after its lead began before the window, and one with a cancelled request outlasts it."""
    size = len(tally.graph.requests)
    leads = np.add(tally.graph.first_index[:-1], [play.lead_row for play in tally.graph.plays])
    has_lead = np.isin(tally.serials[tally.lead_index] % size, leads)
    starts_ns = np.where(has_lead, tally.columns["start_perf_ns"][tally.lead_index], scope.from_ns)
    return starts_ns, np.where(any_in_play(tally, tally.has_status("cancelled")), scope.until_ns, play_ends_ns(tally))


def _differences(tally: Tally, scope: Scope) -> dict[str, list[float]]:
    """Chance is judged by how slices of each half differ, since requests that run together are slow together."""
    if not scope.duration_s:
        return {}
    column, sent = tally.columns, tally.measured & tally.was_sent()
    start_ns, cached, prompt = (
        column[n][sent] for n in ("start_perf_ns", "usage_cached_tokens", "usage_prompt_tokens")
    )
    slices = np.minimum((start_ns - scope.from_ns) / (scope.until_ns - scope.from_ns) * _SLICES, _SLICES - 1)

    def totals(values: "Floats | None" = None) -> Floats:
        return np.bincount(slices.astype(int), values, _SLICES).reshape(2, -1).astype(float)

    reported = (cached <= prompt) & (prompt > 0)
    ratios = {
        "requests_per_s": (totals(), np.full_like(totals(), scope.duration_s / _SLICES)),
        "latency_ms": (totals((column["end_perf_ns"][sent] - start_ns) / NS_PER_MS), totals()),
        "cache_reuse": (totals(np.where(reported, cached, 0)), totals(np.where(reported, prompt, 0))),
    }
    found = {}
    for name, (amounts, bases) in ratios.items():
        if bases.sum(axis=1).all() and sent.sum() >= _SLICES:
            means = amounts.sum(axis=1) / bases.sum(axis=1)
            variance = ((amounts - means[:, None] * bases).var(axis=1, ddof=1) / bases.mean(axis=1) ** 2).sum()
            large = _LARGE_REUSE_CHANGE if name == "cache_reuse" else _LARGE_SHARE * means.mean()
            if abs(means[1] - means[0]) > max(large, _STANDARD_ERRORS * (2 * variance / _SLICES) ** 0.5):
                found[name] = means.tolist()
    return found


def _waiting_by_quarter(tally: Tally, scope: Scope) -> list[float]:
    column, edges_ns = tally.columns, np.linspace(scope.from_ns, scope.until_ns, 5)
    served_ns = np.fmin(column["first_token_perf_ns"], column["end_perf_ns"])
    return [
        _mean_at_once(attrs.evolve(scope, from_ns=from_ns, until_ns=until_ns), column["start_perf_ns"], served_ns) or 0
        for from_ns, until_ns in pairwise(edges_ns)
    ]


def _growing_queue(tally: Tally, scope: Scope, rate: float | None) -> list[float] | None:
    waiting = _waiting_by_quarter(tally, scope)
    has_grown = waiting[-1] > max(_GROWTH * waiting[0], waiting[0] + _LEAST_GROWTH_REQUESTS)
    return waiting if (has_grown and waiting == sorted(waiting)) or is_overloaded(tally, scope, rate) else None


def is_overloaded(tally: Tally, scope: Scope, rate: float | None) -> bool:
    """Whether a steady rate left a real share of its plays behind in the queue, and more than chance would."""
    if not (tally.is_steady and rate):
        return False
    waiting = _waiting_by_quarter(tally, scope)
    arrived = rate * scope.duration_s * 3 / 4  # From the middle of the first quarter to that of the last.
    chance = _STANDARD_ERRORS * max(waiting[0] + waiting[-1], 1) ** 0.5
    return waiting == sorted(waiting) and waiting[-1] - waiting[0] > max(_LEFT_BEHIND_SHARE * arrived, chance)


def _other_load(tally: Tally, scope: Scope, rate: float | None) -> float | None:
    """Long plays were caught at a guess of the server's pace, and a short window cannot outgrow a wrong guess."""
    if not (rate and scope.duration_s):
        return None
    expected = rate * len(tally.graph.requests) / len(tally.graph.plays) * scope.duration_s
    by_play = np.bincount(tally.play_number[tally.measured & tally.was_sent()])
    chance = _STANDARD_ERRORS * max(expected, float((by_play**2).sum())) ** 0.5
    return expected / scope.duration_s if abs(by_play.sum() - expected) > max(_LARGE_SHARE * expected, chance) else None
