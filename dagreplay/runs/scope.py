"""The stretch of a run that a figure covers."""

import attrs
import numpy as np

from dagreplay.runs.request_metrics import Floats, Mask
from dagreplay.runs.tally import Tally
from graphcore.options import Ending
from graphcore.units import NS_PER_S


@attrs.frozen
class Scope:
    """Rates count what falls between the two times. Latencies cover what started there, however late it ended."""

    from_ns: float
    until_ns: float
    requests: Mask
    plays: Mask
    opens_the_run: bool = True

    @property
    def duration_s(self) -> float:
        return float(self.until_ns - self.from_ns) / NS_PER_S

    def holds(self, at_ns: Floats) -> Mask:
        return np.asarray((self.opens_the_run | (at_ns > self.from_ns)) & (at_ns <= self.until_ns))

    def overlap_ns(self, starts_ns: Floats, ends_ns: Floats) -> Floats:
        """How much of each span lies inside; 0 for one that is unknown."""
        inside_ns = np.minimum(ends_ns, self.until_ns) - np.maximum(starts_ns, self.from_ns)
        return np.asarray(np.fmax(inside_ns, 0))


def play_ends_ns(tally: Tally) -> Floats:
    return np.fmax.reduceat(tally.columns["end_perf_ns"], tally.first_index)


def any_in_play(tally: Tally, requests: Mask) -> Mask:
    return np.logical_or.reduceat(requests, tally.first_index)


def admitted_plays(tally: Tally) -> Mask:
    lead_events = np.fmax(tally.columns["due_perf_ns"], tally.columns["end_perf_ns"])[tally.lead_index]
    return np.asarray(tally.is_steady | ~np.isnan(lead_events))


def whole_scope(tally: Tally, origin_ns: int, ending: Ending) -> Scope:
    """All of a finite run, or the window of a steady one, as far as the run came."""
    column, window = tally.columns, ending.window
    end_ns = np.fmax.reduce(column["end_perf_ns"], initial=ending.cut_off.at_perf_ns if ending.cut_off else origin_ns)
    if not (tally.is_steady and window):
        return Scope(origin_ns, end_ns, tally.measured, tally.measured_plays)
    from_ns, until_ns = min(window.start_ns, end_ns), min(window.end_ns, end_ns)
    return Scope(from_ns, until_ns, tally.measured, tally.measured_plays, opens_the_run=False)


def busy_scope(tally: Tally, origin_ns: int, lanes: int | None, ending: Ending) -> Scope | None:
    """A finite run until its first lane ran out of plays. None if the lanes were never all busy."""
    admitted = admitted_plays(tally)
    if tally.is_steady or lanes is None or admitted.sum() < lanes:
        return None
    if ending.cut_off and not admitted.all():
        return _from_origin(tally, origin_ns, ending.cut_off.at_perf_ns)
    ends_ns = play_ends_ns(tally)
    if ending.cut_off:
        ends_ns[any_in_play(tally, tally.has_status("cancelled"))] = ending.cut_off.at_perf_ns
    lane_ends_ns = np.full(lanes, np.nan)
    np.fmax.at(lane_ends_ns, tally.columns["lane"][tally.lead_index][admitted].astype(int), ends_ns[admitted])
    return None if np.isnan(lane_ends_ns).any() else _from_origin(tally, origin_ns, float(lane_ends_ns.min()))


def judged_scope(tally: Tally, origin_ns: int, lanes: int | None, ending: Ending) -> Scope:
    """What targets and a sweep's row cover. The thin tail of a finite run's drain would flatter the server."""
    whole = whole_scope(tally, origin_ns, ending)
    if tally.is_steady:
        return whole
    return busy_scope(tally, origin_ns, lanes, ending) or _from_origin(tally, origin_ns, whole.until_ns)


def _from_origin(tally: Tally, origin_ns: int, until_ns: float) -> Scope:
    started = tally.columns["start_perf_ns"] <= until_ns
    plays = started[tally.lead_index]
    return Scope(origin_ns, until_ns, started | (tally.has_status("skipped") & plays[tally.play_number]), plays)
