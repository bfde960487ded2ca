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
_FEWEST_IN_A_HALF = 10
_GROWTH, _LEAST_GROWTH_REQUESTS = 1.5, 3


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
        growing_queue=_growing_queue(tally, scope),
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
    column, sent = tally.columns, tally.measured & tally.was_sent()
    is_early = column["start_perf_ns"] < (scope.from_ns + scope.until_ns) / 2
    halves = sent & is_early, sent & ~is_early
    sizes = np.array([half.sum() for half in halves])
    found: dict[str, list[float]] = {}

    def compare(name: str, means: Floats, variance: float, large: float) -> None:
        if abs(means[1] - means[0]) > max(large, _STANDARD_ERRORS * variance**0.5):
            found[name] = means.tolist()

    if half_s := scope.duration_s / 2:
        compare("requests_per_s", sizes / half_s, sizes.sum() / half_s**2, _LARGE_SHARE * sizes.mean() / half_s)
    if sizes.min() < _FEWEST_IN_A_HALF:
        return found
    latency_ms = [(column["end_perf_ns"] - column["start_perf_ns"])[half] / NS_PER_MS for half in halves]
    means_ms = np.array([values.mean() for values in latency_ms])
    variance = sum(values.var() / values.size for values in latency_ms)
    compare("latency_ms", means_ms, variance, _LARGE_SHARE * means_ms.mean())
    cached, prompt = column["usage_cached_tokens"], column["usage_prompt_tokens"]
    reported = [half & (cached <= prompt) & (prompt > 0) for half in halves]
    if all(half.any() for half in reported):
        reuse = np.array([cached[half].sum() / prompt[half].sum() for half in reported])
        variance = sum(
            ((cached[half] - share * prompt[half]) ** 2).sum() / prompt[half].sum() ** 2
            for half, share in zip(reported, reuse, strict=True)
        )
        compare("cache_reuse", reuse, variance, _LARGE_REUSE_CHANGE)
    return found


def _growing_queue(tally: Tally, scope: Scope) -> list[float] | None:
    column, edges_ns = tally.columns, np.linspace(scope.from_ns, scope.until_ns, 5)
    served_ns = np.fmin(column["first_token_perf_ns"], column["end_perf_ns"])
    waiting = [
        _mean_at_once(attrs.evolve(scope, from_ns=from_ns, until_ns=until_ns), column["start_perf_ns"], served_ns) or 0
        for from_ns, until_ns in pairwise(edges_ns)
    ]
    has_grown = waiting[-1] > max(_GROWTH * waiting[0], waiting[0] + _LEAST_GROWTH_REQUESTS)
    return waiting if has_grown and waiting == sorted(waiting) else None


def _other_load(tally: Tally, scope: Scope, rate: float | None) -> float | None:
    """Long plays were caught at a guess of the server's pace, and a short window cannot outgrow a wrong guess."""
    if not (rate and scope.duration_s):
        return None
    expected = rate * len(tally.graph.requests) / len(tally.graph.plays) * scope.duration_s
    by_play = np.bincount(tally.play_number[tally.measured & tally.was_sent()])
    chance = _STANDARD_ERRORS * max(expected, float((by_play**2).sum())) ** 0.5
    return expected / scope.duration_s if abs(by_play.sum() - expected) > max(_LARGE_SHARE * expected, chance) else None
