"""The share of requests that met the targets, corrected for coordinated omission.

A session that is stuck sends nothing, so on a collapsed server most of the requests that were sent still pass.
The time by which requests overran the targets therefore counts as the requests that would have been sent in it.
So does the time for which a lane backed off from a server that turned it away.
"""

import attrs
import numpy as np

from dagreplay.runs.request_metrics import Floats, Mask, RequestMetrics
from dagreplay.runs.results import Attainment
from dagreplay.runs.scope import Scope, admitted_plays, any_in_play, play_ends_ns
from dagreplay.runs.tally import Tally
from dagreplay.runs.targets import Targets
from graphcore.options import Ending
from graphcore.units import NS_PER_MS, NS_PER_S


@attrs.frozen
class Overruns:
    """For each request, in nanoseconds."""

    waiting: Floats
    """Past the target for its first token."""
    streaming: Floats
    in_scope: Floats
    """The part of both that fell in the scope, even for a request that started before it."""


def overruns(tally: Tally, targets: Targets, scope: Scope) -> Overruns:
    column, cut_short = tally.columns, tally.was_cut_short()
    timed = (tally.has_status("ok") | cut_short) & np.isnan(column["client_stall_ns"])
    start_ns = np.where(timed, column["start_perf_ns"] + np.nan_to_num(column["connect_ns"]), np.nan)
    first_ns = np.fmin(column["first_token_perf_ns"], np.where(cut_short, column["end_perf_ns"], np.nan))
    last_ns = np.where(cut_short, column["end_perf_ns"], column["last_token_perf_ns"])
    late_from_ns = start_ns + (targets.ttft_ms or np.nan) * NS_PER_MS
    allowed_ns = (column["streamed_tokens"] - ~cut_short) * (targets.itl_ms or np.nan) * NS_PER_MS
    streaming_ns = np.where(timed, np.fmax(last_ns - first_ns - allowed_ns, 0), 0)
    share_in_scope = scope.overlap_ns(first_ns, last_ns) / np.fmax(last_ns - first_ns, 1)
    in_scope_ns = scope.overlap_ns(late_from_ns, first_ns) + streaming_ns * share_in_scope
    return Overruns(np.fmax(first_ns - late_from_ns, 0), streaming_ns, in_scope_ns)


def attainment(
    tally: Tally,
    measured: RequestMetrics,
    play_ms: Floats,
    targets: Targets,
    scope: Scope,
    ending: Ending,
    *,
    overloaded: bool = False,
) -> Attainment:
    """A queue that grows without end would miss any target in the long run, so `overloaded` attains nothing."""
    met, judged, unknown = _verdicts(tally, measured, targets, scope, ending)
    requests_met, requests_judged = int((met & judged).sum()), int(judged.sum())
    omitted = _omitted(tally, overruns(tally, targets, scope), _backed_off_ns(tally, scope), judged)
    plays_met = plays_judged = None
    if targets.play_time_s:
        plays = scope.plays & ~_too_recent(tally, ending, targets.play_time_s * NS_PER_S)[tally.lead_index]
        plays_met, plays_judged = int((play_ms[plays] <= 1000 * targets.play_time_s).sum()), int(plays.sum())
    corrected = 0.0 if overloaded else share_met(requests_met, requests_judged + omitted, plays_met, plays_judged)
    good = _good(tally, measured, play_ms, targets) & scope.holds(tally.columns["end_perf_ns"])
    return Attainment(
        met=corrected >= targets.attainment,
        attainment=corrected,
        plain_attainment=share_met(requests_met, requests_judged, plays_met, plays_judged),
        goodput_per_s=int(good.sum()) / scope.duration_s if scope.duration_s else None,
        requests_met=requests_met,
        requests_judged=requests_judged,
        requests_omitted=omitted,
        requests_unknown=int((unknown & judged).sum()),
        plays_met=plays_met,
        plays_judged=plays_judged,
        overloaded=overloaded,
    )


def share_met(requests_met: float, requests: float, plays_met: float | None, plays: float | None) -> float:
    """With nothing to judge, nothing is shown to have met the targets."""
    of_requests = requests_met / requests if requests else 0.0
    return of_requests if plays_met is None else min(of_requests, plays_met / plays if plays else 0.0)


def _had_grace(tally: Tally, ending: Ending) -> bool:
    """Whether what is unfinished had its chance to end, which a finite run and an interrupted one do not give it."""
    return bool(tally.is_steady and ending.cut_off and ending.cut_off.planned)


def _too_recent(tally: Tally, ending: Ending, target_ns: float) -> Mask:
    """What a cut-off left no time to judge."""
    end_ns = ending.cut_off.at_perf_ns if ending.cut_off and not _had_grace(tally, ending) else np.inf
    return np.asarray(tally.columns["start_perf_ns"] > end_ns - target_ns)


def _verdicts(
    tally: Tally, measured: RequestMetrics, targets: Targets, scope: Scope, ending: Ending
) -> tuple[Mask, Mask, Mask]:
    """Which requests met the targets, which are judged, and which lack a figure. A short reply needs none."""
    ok, tokens = tally.has_status("ok"), tally.columns["usage_completion_tokens"]
    judged_so_far = tally.has_status("cancelled") & (not _had_grace(tally, ending))
    ttft_ms, itl_ms = measured.exact_ms["ttft_ms"], measured.exact_ms["itl_ms"]
    met, unknown = ok | judged_so_far, np.zeros_like(ok)
    if targets.ttft_ms:
        met &= (ttft_ms <= targets.ttft_ms) | (tokens == 0)
        unknown |= np.isnan(ttft_ms) & (tokens != 0)
    if targets.itl_ms:
        met &= (itl_ms <= targets.itl_ms) | (tokens < 2) | (judged_so_far & np.isnan(itl_ms))
        unknown |= np.isnan(itl_ms) & ~(tokens < 2)
    excused = _too_recent(tally, ending, targets.ttft_ms * NS_PER_MS) if targets.ttft_ms else judged_so_far
    return met, scope.requests & ~excused, unknown & ok


def _backed_off_ns(tally: Tally, scope: Scope) -> float:
    """How long lanes stood empty in the scope, between a play that failed and their next."""
    failed = any_in_play(tally, tally.has_status("error")) & ~any_in_play(tally, tally.has_status("cancelled"))
    if not failed.any():
        return 0.0
    lane, due_ns = tally.columns["lane"], tally.columns["due_perf_ns"]
    lanes = np.fmax.reduceat(lane, tally.first_index)
    dues_ns = np.fmin.reduceat(np.where(np.isnan(lane), np.nan, due_ns), tally.first_index)
    plays = np.flatnonzero(~np.isnan(lanes + dues_ns))
    plays = plays[np.lexsort((dues_ns[plays], lanes[plays]))]
    has_plays_left = tally.is_steady or not admitted_plays(tally).all()
    has_next = np.diff(lanes[plays], append=-1) == 0
    next_ns = np.where(has_next, np.roll(dues_ns[plays], -1), np.inf if has_plays_left else np.nan)
    return float(scope.overlap_ns(play_ends_ns(tally)[plays], next_ns)[failed[plays]].sum())


def _omitted(tally: Tally, over: Overruns, backed_off_ns: float, judged: Mask) -> float:
    """The lost time, over the mean time from one of a session's requests to its next had they kept the targets."""
    if not ((over.in_scope.any() or backed_off_ns) and tally.was_sent().any()):
        return 0.0
    column = tally.columns
    sent = np.flatnonzero(tally.was_sent())
    sent = sent[np.lexsort((column["start_perf_ns"][sent], tally.session_number[sent], tally.play_number[sent]))]
    start_ns, end_ns = column["start_perf_ns"][sent], column["end_perf_ns"][sent]
    follows = (np.diff(tally.play_number[sent]) == 0) & (np.diff(tally.session_number[sent]) == 0)
    pause_ns = np.concatenate([[0], np.where(follows, np.fmax(start_ns[1:] - end_ns[:-1], 0), 0)])
    cycle_ns = pause_ns + end_ns - start_ns - (over.waiting + over.streaming)[sent]
    # A play that arrived on its own and has no next turn holds nothing back.
    holds_back = ~np.isnan(column["lane"][sent]) | np.append(follows, False) | tally.was_cut_short()[sent]
    lost_ns = backed_off_ns + float(over.in_scope[sent][holds_back].sum())
    served = (judged & ~tally.has_status("error"))[sent]
    typical_ns = cycle_ns[served] if served.any() else cycle_ns
    return lost_ns / max(float(typical_ns.mean()), 1)


def _good(tally: Tally, measured: RequestMetrics, play_ms: Floats, targets: Targets) -> Mask:
    """Goodput is AIPerf's: a metric that a request lacks fails."""
    good = tally.has_status("ok")
    if targets.ttft_ms:
        good &= measured.exact_ms["ttft_ms"] <= targets.ttft_ms
    if targets.itl_ms:
        good &= measured.exact_ms["itl_ms"] <= targets.itl_ms
    if targets.play_time_s and not tally.is_steady:  # Most plays of a steady run have no time, having no start.
        good &= play_ms[tally.play_number] <= 1000 * targets.play_time_s
    return good
