"""What else a server was doing during each request, worked out from the requests' times alone.

A real server does not show its steps. So a measured run and its simulation both go through these
same estimates, and whatever they get wrong, they get wrong on both sides.
"""

import attrs
import numpy as np

from dagreplay.calibration.observed import Observed, Times
from dagreplay.runs.load_range import in_flight_at
from dagreplay.runs.request_metrics import Floats


@attrs.frozen
class Neighbours:
    """A row for each request. The columns for prefills are their count, their tokens and their attention."""

    in_flight: Floats
    """When it arrived, itself included."""
    waiting: Floats
    """Those of them that had no token yet."""
    prefills_awaited: Floats
    """Those that ended between its start and its first token, its own included."""
    prefills_met: Floats
    """Those that ended while it was decoding, for each of its tokens."""
    decoders: Floats
    """How many requests were decoding, and their context, averaged over its own decode."""

    @classmethod
    def of(cls, times: Times, observed: Observed, uncached: Floats) -> "Neighbours":
        # Moving each replica to a time of its own lets one sum serve them all.
        shift_ms = np.nan_to_num(times.replica) * (observed.seen_replicas > 1) * (np.nanmax(times.end_ms) + 1)
        start_ms, first_ms, last_ms, end_ms = (
            at_ms + shift_ms for at_ms in (times.start_ms, times.first_ms, times.last_ms, times.end_ms)
        )
        prompts, ones = observed.prompt_tokens, np.ones_like(uncached)
        prefills = np.column_stack([ones, uncached, uncached * prompts])
        by_start, by_first, by_last = (_sum_by(at_ms, first_ms, prefills) for at_ms in (start_ms, first_ms, last_ms))
        return cls(
            in_flight_at(start_ms, start_ms, end_ms),
            in_flight_at(start_ms, start_ms, np.fmin(first_ms, end_ms)),
            by_first - by_start,
            (by_last - by_first) / np.maximum(observed.gaps, 1)[:, None],
            _mean_over_spans(first_ms, last_ms, np.column_stack([ones, prompts + observed.gaps / 2])),
        )


def _sum_by(at_ms: Floats, events_ms: Floats, amounts: Floats) -> Floats:
    """For each moment, the sum of the rows of `amounts` whose events have come by then."""
    order = np.argsort(events_ms)
    totals = np.vstack([np.zeros(amounts.shape[1]), np.cumsum(amounts[order], axis=0)])
    return np.asarray(totals[np.searchsorted(events_ms[order], at_ms, "right")])


def _mean_over_spans(from_ms: Floats, to_ms: Floats, amounts: Floats) -> Floats:
    """Each row of `amounts` counts during its span. For each span, the mean over time of all that count."""
    lasts = to_ms > from_ms
    edges_ms = np.concatenate([from_ms[lasts], to_ms[lasts]])
    order = np.argsort(edges_ms)
    levels = np.cumsum(np.vstack([amounts[lasts], -amounts[lasts]])[order], axis=0)
    areas = np.zeros_like(levels)
    areas[order[1:]] = np.cumsum(levels[:-1] * np.diff(edges_ms[order])[:, None], axis=0)
    at_starts, at_ends = np.split(areas, 2)
    means = amounts.copy()
    means[lasts] = (at_ends - at_starts) / (to_ms - from_ms)[lasts, None]
    return means
